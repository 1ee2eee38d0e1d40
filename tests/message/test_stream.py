import random
import threading
import weakref
from contextlib import suppress

import pytest

import essessey_sync as es
from essessey_sync import (
    DoneEvent,
    ErrorEvent,
    EventQueue,
    ParsedStream,
    Publisher,
    Stream,
    TextDeltaEvent,
    ToolCall,
    Usage,
    pipe,
    reassemble,
)
from essessey_sync.message.accumulator import Accumulator
from tests.message.events import HELLO, block, ending, error, failing_after, start, stop, text
from tests.support.turns import published, rich_turn
from tests.support.waiting import in_thread, wait_until

RICH = published(rich_turn, stream_id="s", message_id="m", model="x")


def holding(events):
    stream = Stream()
    pipe(events, stream)
    return stream


def test_a_turn_comes_as_typed_events_with_interleaved_lifecycles():
    assert list(Stream.from_source(RICH)) == [
        es.StartEvent("m", "s", "x"),
        es.ThinkingStartEvent(0),
        es.ThinkingDeltaEvent(0, "Need the "),
        es.ThinkingDeltaEvent(0, "weather."),
        es.ThinkingEndEvent(0, "Need the weather."),
        es.TextStartEvent(1),
        es.TextDeltaEvent(1, "Checking "),
        es.TextDeltaEvent(1, "both 🌦\u2028\n"),
        es.TextEndEvent(1, "Checking both 🌦\u2028\n"),
        es.ToolCallStartEvent(2, "a", "weather"),
        es.ToolCallStartEvent(3, "b", "weather"),
        es.ToolCallDeltaEvent(2, '{"city": '),
        es.ToolCallDeltaEvent(3, '{"city": "Oslo"}'),
        es.ToolCallDeltaEvent(2, '"Paris"}'),
        es.ToolCallEndEvent(3, ToolCall("b", "weather", '{"city": "Oslo"}', {"city": "Oslo"})),
        es.ToolCallEndEvent(2, ToolCall("a", "weather", '{"city": "Paris"}', {"city": "Paris"})),
        es.CustomEvent("status", {"step": "searching"}),
        es.ToolResultEvent(4, "b", '{"temp_c":4}', False),
        es.ToolResultEvent(5, "a", "no station", True),
        es.TextStartEvent(6),
        es.TextDeltaEvent(6, "Oslo has 4 °C."),
        es.TextEndEvent(6, "Oslo has 4 °C."),
        es.DoneEvent(reassemble(RICH)),
    ]


def test_events_are_immutable_and_match_by_position():
    match list(holding([*HELLO, *ending()]))[2]:
        case TextDeltaEvent(0, "Hello") as delta:
            with pytest.raises(AttributeError):
                delta.delta = "Bye"
        case other:
            pytest.fail(repr(other))


def test_content_that_a_start_carries_is_a_delta_and_a_block_may_have_none():
    whole = start(content=[{"type": "text", "text": "a"}])
    others = block(1, "text"), stop(1), block(2, "image"), stop(2)
    assert list(holding([whole, *others, *ending()]))[1:-1] == [
        *(es.TextStartEvent(0), TextDeltaEvent(0, "a"), es.TextEndEvent(0, "a")),
        *(es.TextStartEvent(1), es.TextEndEvent(1, "")),
    ]


def test_a_partial_is_the_message_as_of_its_event_in_whatever_order_it_is_read():
    stream, seen = Stream(), []
    for number, raw in enumerate(RICH[:-1]):
        stream.emit(raw)
        with suppress(TimeoutError):  # Some events have no typed one.
            seen.append((stream.next(0), stream.snapshot()))
        stream.publish_partial(usage=Usage(output_tokens=number))
    stream.emit(RICH[-1])
    assert len(seen) == 22
    for typed, snapshot in [*seen, *random.Random(0).sample(seen, len(seen))]:
        assert typed.partial == snapshot


def test_partials_cost_nothing_until_read_and_one_replay_when_read_in_order(monkeypatch):
    fed, feed = [], Accumulator.feed
    mine = [start(), block(0, "text"), *[text(0, "counted")] * 200, *ending()]
    monkeypatch.setattr(Accumulator, "feed", lambda self, e: fed.append(e) or feed(self, e))
    events = list(holding(mine))
    assert fed.count(mine[2]) == 200
    assert [len(delta.partial.text) for delta in events[2:-1]] == list(range(7, 1401, 7))
    assert fed.count(mine[2]) == 400


def test_a_producer_never_waits_for_100_000_deltas_to_be_read():
    stream = Stream()
    with Publisher(stream) as pub:
        for _ in range(100_000):
            pub.text("a")
    *_, last_delta, _, done = events = list(stream)
    assert len(events) == 100_004
    assert last_delta.partial.text == done.message.text == "a" * 100_000


def test_an_event_is_given_live_to_a_reader_that_waits():
    stream = Stream()
    reader = in_thread(stream.next)
    wait_until(lambda: stream._waiting)
    stream.emit(start())
    assert isinstance(reader.result(20), es.StartEvent)


def test_after_result_first_iteration_is_empty():
    stream = holding(RICH)
    assert stream.result(20) == reassemble(RICH)
    assert list(stream) == [] and stream.next(0) is None


def test_a_waiting_result_lets_queued_events_go_and_keeps_no_later_ones():
    stream = holding(HELLO)
    history = weakref.ref(stream._replay)
    waiter = in_thread(stream.result)
    wait_until(lambda: history() is None)
    stream.emit(text(0, "!"))
    assert list(stream) == [] and not stream._unread and not stream._replay.steps
    pipe(ending(), stream)
    assert waiter.result(20).text == "Hello!"


def test_after_an_event_first_the_result_takes_nothing_from_the_reader():
    stream = holding(RICH)
    stream.next(20)
    message = stream.result()
    assert list(stream) == list(holding(RICH))[1:]
    assert message == reassemble(RICH)


def test_a_result_does_not_take_the_events_of_a_reader_that_was_waiting_first():
    stream = Stream()
    reader = in_thread(lambda: list(iter(lambda: stream.next(20), None)))
    wait_until(lambda: stream._waiting)
    waiter = in_thread(stream.result)
    wait_until(lambda: len(stream._waiting) == 2)
    pipe(RICH, stream)
    assert reader.result(20) == list(holding(RICH))
    assert waiter.result(20).status == "completed"


@pytest.mark.parametrize("timeout", [-1, 0, 0.01])
def test_a_call_that_times_out_claims_nothing(timeout):
    for_events, for_result = holding(HELLO), Stream()
    with pytest.raises(TimeoutError):
        for_events.result(timeout)
    with pytest.raises(TimeoutError):
        for_result.next(timeout)
    pipe(ending(), for_events)
    pipe(RICH, for_result)
    assert len(list(for_events)) == 4
    assert for_result.result().status == "completed" and list(for_result) == []


def test_a_poll_and_a_snapshot_claim_nothing():
    stream = holding(RICH)
    assert stream.result(0) == stream.snapshot() == reassemble(RICH)
    assert isinstance(stream.next(0), es.StartEvent)
    stream.result()
    assert list(stream) == []


def test_a_reader_that_stops_early_does_not_stop_the_result():
    queue = EventQueue(1)
    stream = Stream.from_source(queue)
    writer = in_thread(pipe, RICH, queue)
    for _ in stream:
        break
    assert stream.result(20) == reassemble(RICH)
    writer.result(20)
    wait_until(lambda: queue.closed)


def test_publish_partial_advances_the_snapshot_with_no_event():
    stream = Stream()
    assert stream.snapshot() == ParsedStream()
    stream.emit(start())
    first = stream.next()
    stream.publish_partial(usage={"input_tokens": 3}, stop_reason="end_turn", model="y")
    now = stream.snapshot()
    assert (now.usage, now.stop_reason, now.model) == (Usage(3), "end_turn", "y")
    assert (first.partial.usage, first.partial.model) == (None, "x")
    with pytest.raises(TimeoutError):
        stream.next(0)


@pytest.mark.parametrize(
    ("source", "raised", "error_type"),
    [
        (lambda: [*HELLO, error()], es.TurnFailed, "overloaded_error"),
        (lambda: [*HELLO, start(), *ending()], es.InvalidStreamEvent, "invalid_stream_event"),
        (lambda: [*HELLO, text(1, "a"), *ending()], es.InvalidStreamEvent, "invalid_stream_event"),
        (lambda: HELLO, es.StreamClosedBeforeTerminal, "truncated"),
        (lambda: failing_after(HELLO), es.StreamClosedBeforeTerminal, "source_error"),
    ],
)
def test_a_bad_ending_is_the_same_to_the_reader_and_to_the_result(source, raised, error_type):
    stream = Stream.from_source(source())
    *_, last = stream
    assert isinstance(last, ErrorEvent) and last.error.type == error_type
    for reader in stream, Stream.from_source(source()):
        with pytest.raises(raised) as caught:
            reader.result(20)
        assert caught.value.partial == last.message and last.message.text == "Hello"


def test_a_cancelled_turn_is_done_and_later_events_change_nothing():
    stream = holding([*HELLO, *ending("cancelled"), text(0, "late"), error()])
    *_, last = stream
    assert last == DoneEvent(stream.result())
    assert (last.message.status, last.message.text) == ("cancelled", "Hello")


def test_closing_settles_the_turn_frees_its_source_and_refuses_more():
    queue = EventQueue()
    with Stream.from_source(queue) as stream:
        waiter = in_thread(stream.result)
    assert isinstance(waiter.exception(20), es.StreamClosedBeforeTerminal) and queue.closed
    with pytest.raises(es.SinkClosed):
        stream.emit(start())


def test_a_source_that_cannot_be_woken_is_closed_when_it_next_gives_an_event():
    more, closed = threading.Event(), threading.Event()

    def source():
        try:
            yield start()
            more.wait(20)
            yield from HELLO[1:]
        finally:
            closed.set()

    with Stream.from_source(source()) as stream:
        stream.next()
    more.set()
    assert closed.wait(20) and stream.snapshot().blocks == []


def test_bytes_in_place_of_events_are_refused_with_advice():
    with pytest.raises(es.ReadError, match="SSESource"):
        Stream.from_source([b"data: {}\n\n"]).result(20)
