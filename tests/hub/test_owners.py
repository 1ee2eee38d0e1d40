"""Listing, limiting, watching and erasing an owner's turns. A second hub is another process."""

import gc
import threading
import time
from collections import defaultdict

import pytest

from essessey_sync import ANYONE, CannotResume, TooManyOwnerTurns, TurnCancelled, reassemble
from essessey_sync.hub import merging
from essessey_sync.hub.turn_log import TurnLog
from tests.support.turns import error_of, gated, in_memory, rich_turn
from tests.support.waiting import wait_until


def done(hub, **names):
    turn = hub.start(rich_turn, **{"owner": 1} | names)
    turn.result(30)
    return turn


def read_turns(source, count):
    """Read a watch until so many turns have ended. Returns their messages, and the last id."""
    events, messages = defaultdict(list), {}
    while len(messages) < count:
        event = source.get(20)
        turn_id = event.id.partition(".")[0]
        events[turn_id].append(event)
        if event.event in ("message_stop", "error"):
            messages[turn_id] = reassemble(events[turn_id])
    return messages, event.id


def test_turns_lists_the_newest_of_each_stream_newest_first(make_hub):
    hub = make_hub()
    done(hub, stream_id="a")
    second, third = done(hub, stream_id="b"), done(hub, stream_id="a")
    live, _ = gated(hub, stream_id="c")
    done(hub, owner=2), done(hub, owner=ANYONE)
    other = make_hub()
    assert [turn.id for turn in other.turns(owner=1)] == [live.id, third.id, second.id]
    assert [turn.id for turn in other.turns(owner=1, live=True)] == [live.id]
    assert (len(other.turns(owner=ANYONE)), other.turns(owner=3)) == (1, [])


def test_an_owners_live_turns_are_limited_across_processes(make_hub):
    hub, other = make_hub(max_turns_per_owner=2), make_hub(max_turns_per_owner=2)
    first, _ = gated(hub, stream_id="a")
    other.create(owner=1, stream_id="b")
    with pytest.raises(TooManyOwnerTurns, match="2 live turns"):
        other.start(rich_turn, owner=1, stream_id="c")
    done(other, owner=2)
    done(other, stream_id="a", replace=True)
    assert (first.status, done(other, stream_id="c").status) == ("cancelled", "completed")


class TestErasing:
    @pytest.mark.parametrize("elsewhere", [False, True])
    def test_it_stops_the_turn_ends_its_readers_and_calls_nothing(self, make_hub, elsewhere):
        called = []
        hub, other = (make_hub(on_end=called.append, on_lost=called.append, lease=1) for _ in "ab")
        turn, producer = gated(hub, on_finish=called.append)
        readers = [each.get("s", owner=1).events(f"{turn.id}.4") for each in (hub, other)]
        wait_until(lambda: other.get("s", owner=1).snapshot().text)
        eraser = other if elsewhere else hub
        assert (eraser.erase(owner=1), eraser.find("s", owner=1)) == (1, None)
        assert [reassemble(reader).error.type for reader in readers] == ["erased"] * 2
        producer.open()
        assert isinstance(producer.outcome.result(30), TurnCancelled)
        clock = other.create(owner=2, claim_timeout=0.5)
        error_of(clock)
        assert {given.id for given in called} <= {clock.id}
        assert hub.find("s", owner=1) is other.find("s", owner=1) is None
        assert done(hub, stream_id="s").part == 1

    def test_a_turn_that_finishes_just_after_it_is_not_saved(self, make_hub, monkeypatch):
        hub, saved = make_hub(), []
        turn, producer = gated(hub, on_finish=saved.append)
        reader = turn.events()
        monkeypatch.setattr(hub.runtime(), "forget_erased", lambda ids: None)  # No notice yet.
        make_hub().erase(owner=1)
        producer.open()
        assert (reassemble(reader).error.type, saved) == ("erased", [])

    def test_no_process_keeps_the_text_and_nobody_elses_is_touched(self, make_hub):
        hub, other = make_hub(), make_hub()
        watching = other.watch(owner=1).events()
        erased, kept, foreign = (
            done(hub, stream_id="a"),
            done(hub),
            done(hub, owner=2, stream_id="a"),
        )
        read_turns(watching, 2)
        handles = [erased, other.get("a", owner=1)]
        unread = [handle.events() for handle in handles]
        assert all(handle.snapshot().text for handle in handles)
        assert make_hub().erase(owner=1, stream_id="a") == 1

        def is_held():
            return any(type(o) is TurnLog and o.turn_id == erased.id for o in gc.get_objects())

        wait_until(lambda: not is_held(), interval=0.2)
        assert [list(source) for source in unread] == [[], []]
        assert not [event for event in watching if event.event != "ping"]
        for handle in handles:
            with pytest.raises(CannotResume):
                handle.snapshot()
        assert [turn.id for turn in other.turns(owner=1)] == [kept.id]
        assert other.get("a", owner=2).result(5) == foreign.result(5)


class TestWatching:
    def test_it_gives_the_live_turns_and_each_new_one_whole(self, make_hub):
        hub, other = make_hub(), make_hub()
        done(hub, stream_id="past")
        live, producer = gated(hub)
        everything, one = (
            other.watch(owner=1).events(),
            other.watch(owner=1, stream_id="b").events(),
        )
        done(hub, owner=2, stream_id="b")
        new = [done(hub, stream_id="a"), done(other, stream_id="b")]
        producer.open()
        assert read_turns(everything, 3)[0] == {t.id: t.result(30) for t in (live, *new)}
        assert read_turns(one, 1)[0].keys() == {new[1].id}

    def test_a_reconnect_from_any_id_misses_nothing(self, make_hub, monkeypatch):
        monkeypatch.setattr(merging, "_CLOCK_SECONDS", 0)
        hub, other = make_hub(), make_hub()
        with other.watch(owner=1).events() as source:
            ids = [source.get(20).id]
            live, producer = gated(hub)
            ids += [source.get(20).id for _ in range(4)]
        producer.open()
        missed = {live.id, done(hub).id}
        for after in ids:
            with other.watch(owner=1).events(after) as source:
                assert read_turns(source, 2)[0].keys() == missed

    @in_memory
    def test_it_closes_after_a_while_and_does_not_repeat_what_is_long_over(self, hub, monkeypatch):
        monkeypatch.setattr(merging, "_LIFETIME_SECONDS", (1.5, 1.5))
        for name in ("_CLOCK_SECONDS", "_OVERLAP_SECONDS"):
            monkeypatch.setattr(merging, name, 0)
        done(hub)
        time.sleep(1)  # An id's time is in whole seconds.
        *_, last = hub.watch(owner=1).events()
        monkeypatch.setattr(merging, "_LIFETIME_SECONDS", (0, 0))
        assert {event.event for event in hub.watch(owner=1).events(last.id)} == {"ping"}

    @in_memory
    def test_a_turn_that_is_already_long_does_not_close_it(self, hub, monkeypatch):
        monkeypatch.setattr(merging, "_MAX_NEW_EVENTS", 20)
        has_written, may_end = threading.Event(), threading.Event()

        def long_answer(pub):
            for _ in range(50):
                pub.text("word ")
            has_written.set()
            may_end.wait(20)

        turn = hub.start(long_answer, owner=1)
        assert has_written.wait(20)
        with hub.watch(owner=1).events() as source:
            hub.runtime().watches.close_finished()
            may_end.set()
            assert read_turns(source, 1)[0][turn.id].text == "word " * 50

    @in_memory
    def test_a_position_taken_earlier_brings_a_turn_that_has_ended_since(self, hub):
        position = hub.watch(owner=1).position()
        turn = done(hub)
        with hub.watch(owner=1).events(position) as source:
            assert read_turns(source, 1)[0].keys() == {turn.id}

    @in_memory
    def test_many_watches_share_one_look_at_the_store_and_leave_nothing(self, hub, monkeypatch):
        runtime, looks = hub.runtime(), []
        recent = runtime.store.recent
        monkeypatch.setattr(runtime.store, "recent", lambda s: (looks.append(s), recent(s))[1])
        began, sources = time.monotonic(), [hub.watch(owner=n).events() for n in range(500)]
        turn = done(hub, owner=7)
        assert read_turns(sources[7], 1)[0].keys() == {turn.id}
        assert len(looks) <= 2 + 10 * (time.monotonic() - began)
        for source in sources:
            source.close()
        wait_until(lambda: not runtime.watches)
