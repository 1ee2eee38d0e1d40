import json
import threading
import urllib.request

import pytest

from essessey_sync import (
    EventsLost,
    EventTooLarge,
    Hub,
    InMemorySink,
    MultiSink,
    Publisher,
    SlowConsumer,
    TransportError,
    pipe,
    reassemble,
)
from essessey_sync.nats import NatsSink, NatsSource, connect
from tests.support.servers import free_port, nats_server
from tests.support.turns import Gated, published, rich_turn, unavailable
from tests.support.waiting import in_thread, wait_until

pytestmark = pytest.mark.slow
TOO_LARGE = "x" * 2**20


def read(source, count):
    return [source.get(20) for _ in range(count)]


def test_a_source_is_subscribed_once_it_is_constructed(server, conn):
    events = published(lambda pub: pub.text("Hi"))
    with connect(server.url, timeout=20) as other:
        for attempt in range(30):
            with NatsSource(other, ("at", attempt)) as source:
                pipe(events, NatsSink(conn, ("at", attempt)))
                assert list(source) == events


def test_a_reader_learns_at_once_that_the_hub_dropped_its_sink(conn):
    hub, rest = Hub(), Gated()
    with NatsSource(conn, "dropped") as source:
        sinks = [NatsSink(conn, "dropped")]
        hub.start(lambda pub: (pub.event("big", TOO_LARGE), rest(pub)), owner=1, sinks=sinks)
        with pytest.raises(EventsLost, match="never came"):
            read(source, 3)
    hub.close(0)


def test_an_ending_with_no_id_ends_its_own_turn_and_no_other(conn, monkeypatch):
    healthy, cut_off, rest = Hub(), Hub(outage_limit=0.1, ttl=0.1), Gated()
    monkeypatch.setattr(cut_off.runtime().store, "write", unavailable)
    sinks = [NatsSink(conn, "mixed")]
    with NatsSource(conn, "mixed", many_turns=True) as source:
        healthy.start(rest, owner=1, sinks=sinks)
        assert rest.waiting.wait(30)
        *_, ending = cut_off.start(rich_turn, owner=1, sinks=sinks).events()
        assert ending.id is None
        rest.open()
        assert in_thread(reassemble, source).result(20).text == "onetwo"
        assert in_thread(reassemble, source).result(20).error.type == "store_unavailable"


def test_the_longest_name_under_the_longest_prefix_survives(conn):
    events = published(lambda pub: pub.event("🌦" * 128))
    with NatsSource(conn, "p" * 1024) as source:
        pipe(events, NatsSink(conn, "p" * 1024))
        assert list(source) == events


def test_a_source_hears_nothing_of_a_longer_prefix_or_of_a_lookalike(conn):
    ours = published(rich_turn)
    with NatsSource(conn, ("chat", "*")) as star, NatsSource(conn, "chat") as short:
        pipe(published(rich_turn), NatsSink(conn, "chat.other"))
        pipe(ours, NatsSink(conn, ("chat", "*")))
        pipe(ours, NatsSink(conn, "chat"))
        assert list(star) == list(short) == ours


def test_messages_with_no_headers_as_the_go_library_sends_them_are_read(conn):
    events = published(rich_turn)
    with NatsSource(conn, "go") as source:
        for event in events:
            conn.publish(f"go.{event.event}", event.data)
        assert reassemble(source) == reassemble(events)


def test_two_turns_at_once_on_one_prefix_never_mix(conn):
    sink = NatsSink(conn, "two")
    with NatsSource(conn, "two") as one, NatsSource(conn, "two", many_turns=True) as many:
        with Publisher(sink) as first, Publisher(sink) as second:
            for _ in range(3):
                first.text("a")
                second.text("b")
        assert reassemble(one).text == "aaa"
        assert one.get(20) is None
        assert [reassemble(many).text, reassemble(many).text] == ["aaa", "bbb"]
        with pytest.raises(TimeoutError):
            many.get(0)


def test_a_reader_that_joins_in_mid_turn_gets_a_truncated_message(conn):
    with Publisher(NatsSink(conn, "late")) as pub:
        pub.text("missed ")
        conn.flush()
        source = NatsSource(conn, "late")
        pub.text("seen")
    message = reassemble(source)
    assert (message.status, message.text) == ("truncated", "seen")


def test_events_that_the_producer_leaves_out_are_no_loss(conn):
    events = [event for event in published(rich_turn) if event.event not in ("ping", "status")]
    with NatsSource(conn, "filtered") as source:
        pipe(events, NatsSink(conn, "filtered"))
        assert list(source) == events


def test_an_oversized_event_fails_its_turn_and_the_reader_is_told(conn):
    with NatsSource(conn, "big") as source:
        with pytest.raises(EventTooLarge), Publisher(NatsSink(conn, "big")) as pub:
            pub.event("blob", TOO_LARGE)
        assert reassemble(source).status == "failed"


def test_an_event_that_only_nats_refused_shows_as_a_loss(conn):
    with NatsSource(conn, "hole") as source:
        with Publisher(MultiSink(InMemorySink(), NatsSink(conn, "hole"))) as pub:
            pub.event("blob", TOO_LARGE)
        message = reassemble(source)
    assert (message.status, message.error.type) == ("truncated", "events_lost")


def test_a_slow_reader_gets_what_was_queued_and_then_an_error(conn):
    events = published(rich_turn)
    with NatsSource(conn, "slow", maxsize=5) as slow, NatsSource(conn, "slow") as fast:
        pipe(events, NatsSink(conn, "slow"))
        assert list(fast) == events
        assert read(slow, 5) == events[:5]
        with pytest.raises(SlowConsumer):
            slow.get(20)


def test_a_lost_ending_does_not_hang_the_reader(conn):
    events = published(rich_turn)
    with NatsSource(conn, "tail", many_turns=True, idle_timeout=0.2) as source:
        pipe(events[:1], NatsSink(conn, "tail"))
        assert source.get(20) == events[0]
        with pytest.raises(EventsLost, match="idle_timeout"):
            source.get(20)


def test_silence_is_an_error_before_the_one_turn_but_not_between_many(conn):
    with (
        NatsSource(conn, "quiet", idle_timeout=0.01, many_turns=True) as many,
        NatsSource(conn, "quiet", idle_timeout=0.01) as one,
    ):
        with pytest.raises(EventsLost):
            one.get(20)
        with pytest.raises(TimeoutError):
            many.get(0)


def test_a_turn_goes_on_across_a_server_restart_that_lost_nothing(own_server):
    events = published(rich_turn)
    with connect(own_server.url, timeout=20, reconnect_time_wait=0.05) as conn:
        source, sink = NatsSource(conn, "p"), NatsSink(conn, "p")
        pipe(events[:5], sink)
        assert read(source, 5) == events[:5]
        own_server.stop()
        wait_until(lambda: not conn.connected)
        pipe(events[5:], sink)
        own_server.start()
        assert list(source) == events[5:]


def test_what_was_sent_while_the_reader_was_reconnecting_shows_as_a_loss():
    events, may_connect = published(rich_turn), threading.Event()
    options = {"timeout": 20, "reconnect_time_wait": 0.05}
    may_connect.set()
    with (
        nats_server("--auth", "t") as server,
        connect(server.url, token="t", **options) as writer,
        connect(server.url, token=lambda: may_connect.wait(60) and "t", **options) as reader,
    ):
        source, sink = NatsSource(reader, "p"), NatsSink(writer, "p")
        pipe(events[:5], sink)
        assert read(source, 5) == events[:5]
        may_connect.clear()
        server.stop()
        wait_until(lambda: not (writer.connected or reader.connected))
        server.start()
        pipe(events[5:8], sink)
        writer.flush()
        may_connect.set()
        reader.flush()
        pipe(events[8:], sink)
        with pytest.raises(EventsLost, match="3 of"):
            source.get(20)


def test_a_server_restart_among_messages_with_no_headers_is_a_loss(own_server):
    with connect(own_server.url, timeout=20) as conn:
        source = NatsSource(conn, "go")
        conn.publish("go.message_start", b"{}")
        conn.flush()
        source.get(20)
        own_server.stop()
        with pytest.raises(EventsLost):
            source.get(20)


def test_closing_wakes_a_reader_on_another_thread(conn):
    source = NatsSource(conn, "idle")
    reading = in_thread(list, source)
    source.close()
    assert reading.result(20) == []


def test_closing_the_connection_fails_its_readers(conn):
    source = NatsSource(conn, "idle")
    conn.close()
    with pytest.raises(TransportError, match="closed"):
        source.get(20)
    source.close()


def test_a_source_unsubscribes_when_it_is_closed_or_its_turn_ends():
    port = free_port()

    def subscriptions():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/connz") as answer:
            return json.load(answer)["connections"][0]["subscriptions"]

    with nats_server("--http_port", port) as server, connect(server.url, timeout=20) as conn:
        closed, _left_open = NatsSource(conn, "a"), NatsSource(conn, "b")
        assert subscriptions() == 2
        closed.close()
        pipe(published(rich_turn), NatsSink(conn, "b"))
        wait_until(lambda: subscriptions() == 0)


def test_another_client_is_refused():
    with pytest.raises(TypeError, match="connect"):
        NatsSource(object(), "p")
