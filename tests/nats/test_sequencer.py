import random

import pytest

from essessey_sync import Event, EventsLost, SlowConsumer
from essessey_sync.hub.failures import LOST_NUMBER
from essessey_sync.message.outbox import join_event_id, split_event_id
from essessey_sync.nats.sequencer import Sequencer
from tests.support.turns import published, rich_turn


def numbered(events):
    return [(event, number) for number, event in enumerate(events, 1)]


def sequenced(messages, many_turns=False, max_held=1000):
    events = []
    sequencer = Sequencer(events.append, many_turns, max_held)
    for message in messages:
        if message is None:
            sequencer.disconnected()
        else:
            sequencer.take(*message)
    return events


def test_turns_interleaved_in_any_way_come_out_whole_in_the_order_that_they_began():
    rng = random.Random(1)
    turns = [published(rich_turn) for _ in range(4)]
    for _ in range(100):
        order = [at for at, turn in enumerate(turns) for _ in turn]
        rng.shuffle(order)
        remaining = [iter(numbered(turn)) for turn in turns]
        events = sequenced([next(remaining[at]) for at in order], many_turns=True)
        assert events == [event for at in dict.fromkeys(order) for event in turns[at]]


def test_any_message_lost_in_mid_turn_is_noticed():
    messages = numbered(published(rich_turn))
    for lost in range(1, len(messages) - 1):
        with pytest.raises(EventsLost, match="1 of the turn's"):
            sequenced(messages[:lost] + messages[lost + 1 :])


def test_a_disconnect_that_lost_nothing_is_no_error():
    events = published(rich_turn)
    messages = numbered(events)
    assert sequenced([None, *messages[:5], None, *messages[5:]]) == events


def test_a_start_that_fell_in_a_disconnect_is_a_loss():
    with pytest.raises(EventsLost, match="start"):
        sequenced([None, *numbered(published(rich_turn))[3:]])


def test_a_disconnect_among_messages_with_no_numbers_is_a_loss():
    with pytest.raises(EventsLost, match="no message numbers"):
        sequenced([(Event("message_start", b"{}"), None), None])


def test_ids_of_the_applications_own_are_not_taken_for_different_turns():
    events = [Event("tick", b"1", f"{1700000000 + n}.5") for n in range(3)]
    assert sequenced(numbered(events)) == events


def test_an_ending_that_the_hub_wrote_belongs_to_its_turn():
    events = published(rich_turn)[:5]
    epoch, _ = split_event_id(events[0].id)
    events.append(Event("error", b"{}", join_event_id(epoch, LOST_NUMBER)))
    assert sequenced(numbered(events)) == events


def test_the_turns_that_wait_are_bounded():
    first, second = (numbered(published(rich_turn)) for _ in range(2))
    with pytest.raises(SlowConsumer):
        sequenced([first[0], *second], many_turns=True, max_held=5)
