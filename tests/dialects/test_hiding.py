"""What is hidden is in no byte that a client gets."""

import json

import pytest
from flask import Flask

from essessey_sync import ConfigurationError, Event, reassemble, spawn
from essessey_sync.dialects import DIALECTS, Html, to_ui_message
from essessey_sync.flask import FlaskHub, sse_response
from essessey_sync.providers import relay
from essessey_sync.sse import SSESource
from tests.dialects.marked import HIDE, MARKER, pausing, secretive
from tests.support.corpus import provider_cases
from tests.support.dialects import Transcript, read_until
from tests.support.turns import published

SEEDS = range(6)
EVERY_DIALECT = [None, *DIALECTS, Transcript(), Html()]
every_dialect = pytest.mark.parametrize("dialect", EVERY_DIALECT, ids=lambda each: str(each)[:12])


@pytest.fixture
def app():
    return Flask(__name__)


def body(app, what, after=None, **options):
    with app.test_request_context(headers={"Last-Event-ID": after} if after else {}):
        return sse_response(what, **options).get_data().decode()


def both_parts(app, seed, **options):
    hub = FlaskHub(app, producer=pausing(seed), eager=True, **options)
    first = hub.start(stream_id="c", owner=1)
    return hub, first, first.proceed(approvals={"last": True})


@every_dialect
@pytest.mark.parametrize("seed", SEEDS)
def test_no_resume_point_of_a_turn_or_of_its_next_part_gives_the_marker(app, seed, dialect):
    _, *parts = both_parts(app, seed, hide=HIDE)
    for turn in parts:
        assert MARKER in body(app, turn, dialect=dialect, hide=())
        assert "shown" in body(app, turn, dialect=dialect)
        ids = [event.id for event in turn.events()]
        for after in [None, *(ids if dialect is None else ids[seed :: len(SEEDS)])]:
            assert MARKER not in body(app, turn, after, dialect=dialect)


@every_dialect
def test_a_source_that_is_no_hubs_is_hidden_too(app, dialect):
    for seed in SEEDS:
        events = published(secretive(seed))
        nameless = [Event("message", event.data) for event in events]
        for source in spawn(secretive(seed)), events, iter(events), nameless:
            sent = body(app, source, dialect=dialect, hide=HIDE)
            assert "shown" in sent and MARKER not in sent


def test_a_source_that_begins_in_a_hidden_block_or_is_damaged_gives_nothing_away(app):
    events = published(lambda pub: pub.thinking(MARKER))
    damaged = [Event(event.event, event.data[:-1]) for event in events]
    for source in events[3:], damaged:
        assert MARKER in body(app, source)
        assert MARKER not in body(app, source, hide=HIDE)


def test_a_turns_own_cursor_has_the_hubs_hide_wherever_it_begins(app):
    _, turn, _ = both_parts(app, 0, hide=HIDE)
    for event in list(turn.events())[:-1]:
        assert body(app, turn.events(event.id)).replace(": keep-alive\n", "") == body(
            app, turn, event.id
        ).replace(": keep-alive\n", "")


@pytest.mark.parametrize("dialect", [None, Transcript(), Html()])
def test_a_watch_of_mixed_turns_gives_no_marker(app, dialect):
    hub = FlaskHub(app, hide=HIDE)
    with app.test_request_context():
        response = sse_response(hub.watch(owner=1), dialect=dialect)
    turns = [hub.start(secretive(seed), owner=1) for seed in SEEDS]
    ends = [list(turn.events())[-1].id for turn in turns]
    sent = read_until(response, lambda text: all(f"id: {id}~" in text for id in ends))
    assert "shown" in sent and MARKER not in sent


@pytest.mark.parametrize("seed", SEEDS)
def test_a_live_reader_and_a_redacted_message_agree_and_the_hubs_own_stays_whole(app, seed):
    _, *parts = both_parts(app, seed, hide=HIDE)
    for turn in parts:
        whole, read = turn.snapshot(), reassemble(SSESource(body(app, turn).encode()))
        assert read == whole.redacted(HIDE)
        assert MARKER in json.dumps(whole.to_dict())
        assert MARKER not in json.dumps([read.to_dict(), to_ui_message(whole, hide=HIDE)])
        assert (read.text, len(read.blocks)) == (whole.text, len(whole.blocks))
        assert {"found"} < {each.result for each in read.executions}


@pytest.mark.parametrize("case", provider_cases()[::7])
def test_a_recording_keeps_its_text_and_loses_all_else(app, case):
    hide = "thinking,tool_input,tool_result"
    turn = FlaskHub(app, hide=hide, eager=True).start(
        lambda pub: relay(pub, [case.read_bytes()]), owner=1
    )
    read = reassemble(SSESource(body(app, turn).encode()))
    assert read.text == turn.snapshot().text
    assert not read.thinking and not any(call.input for call in read.tool_calls)
    assert not any(block.get("provider") or block.get("signature") for block in read.blocks)


def test_a_call_that_waits_is_pending_without_its_input_and_is_never_runnable(app):
    _, first, second = both_parts(app, 0, hide=HIDE)
    (pending,) = first.snapshot().redacted(HIDE).pending
    assert (pending.call.name, pending.call.input, pending.kind) == ("fraud", {}, "approval")
    assert second.snapshot().executions[-1].result == MARKER

    def asks(pub):
        pub.tool_call("a", "fraud", {"card": MARKER})
        pub.finish("tool_use")

    events = published(asks)
    assert reassemble(events).runnable_tool_calls
    assert not reassemble(events).redacted(HIDE).runnable_tool_calls
    assert not reassemble(SSESource(body(app, events, hide=HIDE).encode())).runnable_tool_calls


def test_a_tools_error_goes_with_its_hidden_input_and_its_result_does_not():
    def produce(pub):
        for id, is_error in ("a", True), ("b", False):
            pub.tool_call(id, "fraud", {"card": MARKER})
            pub.tool_result(id, f"{MARKER} is no card" if is_error else "fine", is_error=is_error)

    results = reassemble(published(produce)).redacted({"tool_input"}).executions
    assert [(each.result, each.is_error) for each in results] == [("", True), ("fine", False)]


def test_the_opening_of_a_continuing_turn_keeps_its_count_of_events(app):
    _, _, turn = both_parts(app, 0, hide=HIDE)
    events = list(SSESource(body(app, turn).encode()))
    count = events[0].json()["message"]["carried"]["events"]
    assert events[count - 1].id == f"{turn.id}.{count}"


@pytest.mark.parametrize(
    "hide", [{"thought"}, {"thinking:x"}, {"tool_input:"}, {"tool_result: f"}, [1], True, "tools"]
)
def test_an_unknown_word_is_an_error_wherever_it_is_given(app, hide):
    for give in (
        lambda: FlaskHub(Flask("other"), hide=hide),
        lambda: body(app, [], hide=hide),
        lambda: reassemble([]).redacted(hide),
    ):
        with pytest.raises(ConfigurationError, match="hide takes 'thinking'"):
            give()


def test_the_config_can_give_it_as_text(app):
    app.config["ESSESSEY_HIDE"] = "thinking, tool_result:Fraud"
    assert FlaskHub(app).runtime().settings.hide == {"thinking", "tool_result:Fraud"}
