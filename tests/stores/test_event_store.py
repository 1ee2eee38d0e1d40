"""The contract of `EventStore`, on every store."""

import pytest

from essessey_sync import (
    ConfigurationError,
    Event,
    InMemoryEventStore,
    InMemorySink,
    MultiSink,
    Publisher,
    SinkClosed,
    reassemble,
    stores,
)
from tests.support.records import start
from tests.support.turns import rich_turn
from tests.support.waiting import in_thread, wait_until


@pytest.fixture
def store(store_url):
    with stores.from_url(store_url) as store:
        yield store


def numbered(count):
    return [Event("e", b'{"n":%d}' % n, str(n)) for n in range(count)]


def fill(store, stream, events):
    for event in events:
        store.append(stream, event)


def test_since_gives_what_follows_an_id(store):
    events = numbered(4)
    fill(store, "s", events)
    assert store.since("s", None) == (events, True)
    assert store.since("s", "1") == (events[2:], True)
    assert store.since("s", "3") == ([], True)


def test_an_id_or_a_stream_that_is_not_retained_is_unknown(store):
    fill(store, "s", numbered(2))
    assert store.since("s", "count") == ([], False)
    assert store.since("other", "0") == ([], False)
    assert store.since("other", None) == ([], False)


def test_the_start_is_unknown_once_evicted(store):
    store.capacity = 3
    events = numbered(5)
    fill(store, "s", events)
    assert store.since("s", None) == ([], False)
    assert store.since("s", "1") == ([], False)
    assert store.since("s", "2") == (events[3:], True)


def test_events_come_back_exactly_whatever_they_hold(store):
    events = [Event("é", bytes(range(256))), Event("", b"", ""), Event("a\0", b"\n", "\0:*")]
    fill(store, "s", events)
    assert store.since("s", None) == (events, True)


def test_a_repeated_id_means_its_later_use_and_survives_the_eviction_of_the_earlier(store):
    store.capacity = 3
    events = [Event("e", b"%d" % n, id) for n, id in enumerate("abac")]
    fill(store, "s", events)
    assert store.since("s", "a") == (events[3:], True)


def test_any_text_is_a_stream_id_and_none_reaches_another(store):
    names = ["", "a", "a:b", "a*", "A", "a\0", "%", "' OR 1=1 --", "{a}", "\ud800", "x" * 100_000]
    for n, name in enumerate(names):
        store.append(name, Event("e", b"%d" % n))
    store.clear("a*")
    for n, name in enumerate(names):
        assert store.since(name, None)[0] == ([] if name == "a*" else [Event("e", b"%d" % n)])


def test_clearing_what_is_no_plain_stream_points_to_erase_and_leaves_a_hubs_turn(store):
    start(store, stream="chat")
    with pytest.warns(UserWarning, match=r"hub\.erase"):
        store.clear("chat")
    assert store.lookup("t1") is not None


def test_a_stream_expires(store):
    store.ttl = 0.05
    fill(store, "s", numbered(1))
    wait_until(lambda: store.since("s", "0") == ([], False))
    store.ttl = 600
    store.append("s", Event("anew", b"{}"))
    assert store.since("s", None) == ([Event("anew", b"{}")], True)


def test_appends_from_many_threads_all_arrive(store):
    events = numbered(200)
    for future in [in_thread(fill, store, "s", events[n::4]) for n in range(4)]:
        future.result(60)
    assert sorted(store.since("s", None)[0], key=lambda event: int(event.id)) == events


def test_after_a_failed_append_the_sink_refuses_the_rest(store, monkeypatch):
    first, second, third = numbered(3)
    sink = store.sink_for("s")
    sink.emit(first)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store, "append", lambda *_: 1 / 0)
        sink.emit(second)
    with pytest.raises(SinkClosed):
        sink.emit(third)
    assert store.since("s", None) == ([first], True)


def test_a_published_turn_replays(store):
    live = InMemorySink()
    with Publisher(MultiSink(live, store.sink_for(7))) as pub:
        rich_turn(pub)
    assert reassemble(store.since("7", None)[0]) == reassemble(live.events)


def test_the_memory_store_sheds_the_idlest_stream_and_remembers_that_its_start_is_gone():
    store = InMemoryEventStore(max_bytes=25_000)
    big = [Event("e", b"x" * 10_000, str(n)) for n in range(3)]
    store.append("idle", big[0])
    fill(store, "busy", big[:2])
    assert store.since("busy", None) == (big[:2], True)
    store.append("idle", Event("e", b"", "next"))
    assert store.since("idle", None) == ([], False)


@pytest.mark.parametrize("url", ["turns.db", "mysql://u:secret@h/db", "sqlite://x", "sqlite:///"])
def test_a_bad_url_is_refused_without_showing_its_password(url):
    with pytest.raises(ConfigurationError) as raised:
        stores.from_url(url)
    assert "secret" not in str(raised.value)


def test_a_url_may_have_another_letter_case_and_a_line_ending():
    assert isinstance(stores.from_url("Memory://\r\n"), InMemoryEventStore)
