import pytest

from essessey_sync import (
    Event,
    EventQueue,
    InMemorySink,
    Sink,
    SinkClosed,
    SliceSource,
    Source,
    pipe,
)
from tests.support.waiting import in_thread

EVENTS = [Event("e", b"%d" % number, str(number)) for number in range(200)]


def test_a_slice_source_pipes_into_a_memory_sink_unchanged():
    sink = InMemorySink()
    with SliceSource(EVENTS) as source:
        assert isinstance(source, Source) and isinstance(sink, Sink)
        pipe(source, sink)
    assert sink.events == EVENTS


def test_a_slice_source_keeps_its_own_copy_and_ends_when_closed():
    events = EVENTS[:3]
    source = SliceSource(events)
    events.clear()
    assert (next(source), source.get()) == (EVENTS[0], EVENTS[1])
    source.close()
    assert list(source) == []


def test_a_small_queue_carries_every_writers_events_in_order():
    queue = EventQueue(2)
    batches = {name: [Event(name, event.data) for event in EVENTS] for name in "abc"}
    reader = in_thread(list, queue)
    for writer in [in_thread(pipe, batch, queue) for batch in batches.values()]:
        writer.result(20)
    queue.close()
    for name, batch in batches.items():
        assert [event for event in reader.result(20) if event.event == name] == batch


def test_a_full_queue_refuses_an_offer_and_holds_a_writer_until_it_is_closed():
    queue = EventQueue(1)
    assert queue.offer(EVENTS[0]) and not queue.offer(EVENTS[1])
    writer = in_thread(queue.emit, EVENTS[1])
    queue.close()
    assert isinstance(writer.exception(20), SinkClosed)
    assert list(queue) == [EVENTS[0]]


def test_get_times_out_on_an_empty_queue_and_close_wakes_every_reader():
    queue = EventQueue()
    readers = [in_thread(queue.get) for _ in range(3)]
    with pytest.raises(TimeoutError):
        queue.get(0.02)
    queue.close()
    assert [reader.result(20) for reader in readers] == [None] * 3


def test_the_closing_error_comes_after_what_was_queued():
    queue = EventQueue()
    pipe(EVENTS[:3], queue)
    queue.close(KeyError())
    assert queue.get_batch(0) == EVENTS[:3]
    with pytest.raises(KeyError):
        queue.get()
