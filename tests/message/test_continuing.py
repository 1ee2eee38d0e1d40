"""The opening of a continuing turn, and the parts of a recovered message as one turn."""

import random

import pytest

from essessey_sync import Event, InMemorySink, Publisher, Stream, reassemble
from essessey_sync.hub.failures import reaped_event
from essessey_sync.message.joining import joined
from essessey_sync.message.opening import Answers, Ids, opening_events
from essessey_sync.providers import to_messages
from tests.message.random_turns import random_turn
from tests.support.agent import Agent, text_of_rounds
from tests.support.turns import published

LOST = reaped_event("earlier", "recovering")


def continued(earlier, produce, part=2, answers=Answers()):  # noqa: B008
    """Return the events of the turn that continues `earlier`."""
    opening = opening_events(earlier, Ids(f"part{part}", "m", "s", "", part), answers)
    sink = InMemorySink()
    with Publisher(sink, epoch=f"part{part}", opening=opening) as pub:
        produce(pub)
    return opening + sink.events


def strictly(events):
    stream = Stream()
    for event in events:
        stream.emit(event)
    stream.close()
    return stream.result(0)


def test_wherever_an_agent_is_cut_off_twice_the_message_is_exact_and_no_call_starts_again():
    whole = published(Agent(["look", "refund"], ["look"]), message_id="m", stream_id="s")
    chance = random.Random(1)
    for cut in range(len(whole) - 1):  # The last two events are stored as one.
        started = reassemble(whole[:cut])
        started = {*started.call_states, *(done.call.id for done in started.executions)}
        agent = Agent(["look", "refund"], ["look"])
        second = continued([*whole[:cut], LOST], agent)
        assert not started & {id for id, _ in agent.runs}
        opening = len(opening_events([*whole[:cut], LOST], Ids("", "", "", "", 2), Answers()))
        third = continued([*second[: chance.randrange(opening, len(second) - 1)], LOST], agent, 3)
        for events in (second, third):
            message = strictly(events)
            assert (message.text, message.stop_reason) == (text_of_rounds(3), "end_turn"), cut
            assert (len(message.executions), len(message.rounds)) == (3, 3)
            assert message.usage.input_tokens == 30
            assert [int(event.id.partition(".")[2]) for event in events] == [
                *range(1, len(events) + 1)
            ]
        for done in strictly(second).executions:
            assert done.is_error == ("may or may not have taken effect" in done.result)


def test_a_reader_who_was_ahead_of_the_store_or_behind_it_gets_the_same_message():
    whole = published(Agent(["look", "refund"], ["look"]), message_id="m", stream_id="s")
    chance = random.Random(2)
    for stored in range(len(whole) - 2):
        second = continued([*whole[:stored], LOST], Agent(["look", "refund"], ["look"]))
        had = chance.randrange(stored, len(whole) - 2)
        opening = len(opening_events([*whole[:stored], LOST], Ids("", "", "", "", 2), Answers()))
        lost_again = [*second[: chance.randrange(opening, len(second) - 1)], LOST]
        third = continued(lost_again, Agent(["look", "refund"], ["look"]), 3)
        for parts in ([second], [lost_again, third], [third]):
            events = joined([*whole[:had], LOST, *(event for part in parts for event in part)])
            message, expected = strictly(events), reassemble(parts[-1])
            assert (message.blocks, message.usage) == (expected.blocks, expected.usage)


def test_a_joined_reader_is_sent_nothing_twice_and_an_error_with_no_next_part_stands():
    whole = published(Agent(["look"]), message_id="m")
    first = [*whole[:-6], LOST]
    events = list(joined([*first, *continued(first, Agent(["look"]))]))
    assert sum(b"r0w0" in event.data for event in events) == 1
    assert list(joined(first)) == first


@pytest.mark.parametrize("seed", range(40))
def test_a_turn_that_ran_out_of_tokens_is_carried_over_as_it_was(seed):
    *events, _ = [event for event in published(random_turn(seed)) if event.event != "message_delta"]
    open_blocks = reassemble(events).unfinished_blocks
    ending = b'{"delta":{"stop_reason":"max_tokens"}}'
    earlier = reassemble([*events, Event("message_delta", ending), Event("message_stop", b"{}")])
    opening = continued([*events, Event("message_delta", ending), Event("message_stop", b"{}")], id)
    carried = opening[: opening[0].json()["message"]["carried"]["events"]]
    message = reassemble(carried)
    assert message.blocks == [b for at, b in enumerate(earlier.blocks) if at not in open_blocks]
    assert (message.events, message.skipped) == (earlier.events, 0)


def test_signatures_and_provider_data_still_go_back_to_the_model():
    def first(pub):
        with pub.open_block({"type": "thinking"}) as thought:
            thought.write("x" * 12_000)
            thought.delta({"type": "signature_delta", "signature": "signed"})
        pub.tool_call("c", "refund", {"amount": 5})
        pub.end_round("tool_use")
        pub.mark_calls({"c": "result"})

    events = continued(published(first), id, answers=Answers(results={"c": [1]}))
    [asked, answered] = to_messages(reassemble(events[:-2]), "anthropic")
    assert asked["content"][0] == {
        "type": "thinking",
        "thinking": "x" * 12_000,
        "signature": "signed",
    }
    assert answered["content"][0]["content"] == "[1]"


def test_a_message_of_many_parts_grows_only_by_what_is_new():
    events, sizes = published(lambda pub: (pub.text("x"), pub.finish("max_tokens"))), []
    for part in range(2, 40):
        events = continued(events, lambda pub: (pub.text("x"), pub.finish("max_tokens")), part)
        sizes.append(len(events))
    assert sizes == [*range(sizes[0], sizes[0] + 3 * len(sizes), 3)]
    assert (reassemble(events).text, len(reassemble(events).rounds)) == ("x" * 39, 39)
