import time
from types import SimpleNamespace

import pytest

from essessey_sync import (
    Broadcast,
    Event,
    InMemorySink,
    MultiSink,
    PartialDelivery,
    SinkClosed,
    SlowConsumer,
    pipe,
)
from tests.support.waiting import in_thread

EVENTS = [Event("e", b"%d" % number) for number in range(200)]
BROKEN = SimpleNamespace(emit=lambda event: 1 / 0)


def test_a_multi_sink_emits_past_a_failure_and_then_reports_partial_delivery():
    sink = InMemorySink()
    with pytest.raises(PartialDelivery) as raised:
        MultiSink(BROKEN, sink, BROKEN).emit(EVENTS[0])
    assert sink.events == EVENTS[:1]
    assert [type(error) for error in raised.value.exceptions] == [ZeroDivisionError] * 2
    assert isinstance(raised.value.subgroup(ZeroDivisionError), PartialDelivery)


def test_delivery_is_partial_only_if_some_sink_at_any_depth_took_the_event():
    with pytest.raises(ExceptionGroup) as raised:
        MultiSink(BROKEN, MultiSink(BROKEN)).emit(EVENTS[0])
    assert not isinstance(raised.value, PartialDelivery)
    with pytest.raises(PartialDelivery):
        MultiSink(BROKEN, MultiSink(BROKEN, InMemorySink())).emit(EVENTS[0])


def test_the_sinks_of_a_multi_sink_see_one_order_from_many_threads():
    first, second = InMemorySink(), InMemorySink()
    sink = MultiSink(first, SimpleNamespace(emit=lambda event: time.sleep(0)), second)
    for writer in [in_thread(pipe, EVENTS, sink) for _ in range(4)]:
        writer.result(20)
    assert len(first.events) == 800 and first.events == second.events


def test_a_slow_subscriber_gets_what_was_queued_then_an_error_and_holds_nobody_up():
    with Broadcast() as broadcast:
        slow, quick = broadcast.subscribe(3), broadcast.subscribe()
        pipe(EVENTS, broadcast)
    assert list(quick) == EVENTS
    assert slow.get_batch() == EVENTS[:3]
    with pytest.raises(SlowConsumer):
        slow.get()


def test_a_subscriber_gets_the_events_between_joining_and_leaving():
    broadcast = Broadcast()
    broadcast.emit(EVENTS[0])
    with broadcast.subscribe() as subscriber:
        broadcast.emit(EVENTS[1])
    broadcast.emit(EVENTS[2])
    assert list(subscriber) == [EVENTS[1]]


def test_a_closed_broadcast_refuses_events_and_ends_late_subscribers():
    broadcast = Broadcast()
    broadcast.close()
    assert list(broadcast.subscribe()) == []
    with pytest.raises(SinkClosed):
        broadcast.emit(EVENTS[0])


def test_a_quiet_broadcast_forgets_the_subscribers_who_left():
    with Broadcast() as broadcast:
        staying = broadcast.subscribe()
        for _ in range(100):
            broadcast.subscribe().close()
        assert len(broadcast._queues) < 10
        broadcast.emit(EVENTS[0])
    assert list(staying) == EVENTS[:1]
