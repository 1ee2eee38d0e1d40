"""Races, interruptions and leaks, on every store. A second hub stands for another process."""

import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from essessey_sync import (
    Hub,
    HubClosed,
    TooManyTurns,
    reassemble,
)
from essessey_sync.hub import replica as replica_module
from tests.support.turns import error_of, gated, rich_turn, unavailable
from tests.support.waiting import in_thread, wait_until


def store_of(hub):
    return hub.runtime().store


def refuse_threads(monkeypatch, role):
    start = threading.Thread.start

    def start_or_refuse(thread):
        if thread.name == f"essessey-{role}":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)


class TestEndings:
    def test_an_exit_in_on_finish_fails_the_turn(self, hub):
        def save(message):
            raise SystemExit

        turn = hub.create(owner=1)
        running = in_thread(hub.run, turn.id, rich_turn, on_finish=save)
        assert error_of(turn).type == "internal_error"
        assert isinstance(running.exception(20), SystemExit)

    def test_an_interrupt_during_the_last_events_does_not_strand_readers(self, hub):
        class Interrupted:
            def emit(self, event):
                if event.event == "message_stop":
                    raise KeyboardInterrupt

        turn = hub.create(owner=1)
        running = in_thread(hub.run, turn.id, rich_turn, sinks=[Interrupted()])
        assert turn.result(20).status == "completed"
        assert isinstance(running.exception(20), KeyboardInterrupt)

    def test_a_last_id_from_elsewhere_resumes_here_before_this_process_has_sent_it(self, make_hub):
        leave = threading.Event()

        class Slow:
            def emit(self, event):
                if event.event == "message_delta":
                    leave.wait(30)

        turn = make_hub().start(rich_turn, owner=1, stream_id="s", sinks=[Slow()])
        *_, delta, stop = make_hub().get("s", owner=1).events()
        almost, done = turn.events(delta.id), turn.events(stop.id)
        leave.set()
        assert (list(almost), list(done)) == ([stop], [])


class TestAClosedHub:
    def test_it_still_cancels_a_turn_that_nobody_claimed(self, make_hub):
        hub = make_hub()
        turn = hub.create(owner=1, stream_id="s")
        hub.close(0)
        turn.cancel()
        assert make_hub().get("s", owner=1).result(5).status == "cancelled"

    def test_it_frees_the_stream_of_a_turn_that_it_refuses(self, make_hub):
        hub = make_hub()
        turn = hub.create(owner=1, stream_id="s")
        hub.close(0)
        with pytest.raises(HubClosed):
            turn.start(rich_turn)
        assert make_hub().start(rich_turn, owner=1, stream_id="s").result(20).status == "completed"

    def test_its_threads_end(self, make_hub):
        before = set(threading.enumerate())
        hub, other = make_hub(), make_hub()
        _, producer = gated(hub)
        reading = other.get("s", owner=1).events()
        producer.open()
        assert reassemble(reading).status == "completed"
        hub.close(0)
        other.close(0)
        wait_until(lambda: set(threading.enumerate()) <= before)

    def test_it_waits_for_on_lost(self, make_hub):
        entered, saved = threading.Event(), []

        def save(turn):
            entered.set()
            time.sleep(0.2)  # The work that an exit would cut off.
            saved.append(turn.id)

        hub = make_hub(lease=1, claim_timeout=0.01, on_lost=save)
        turn = hub.create(owner=1)
        assert entered.wait(20)
        hub.close(20)
        assert saved == [turn.id]


class TestWithNoThreadToBeHad:
    @pytest.mark.parametrize("role", ["keeper", "replicator", "timers"])
    def test_a_start_leaves_the_stream_free(self, hub, monkeypatch, role):
        with monkeypatch.context() as patch, pytest.raises(RuntimeError):
            refuse_threads(patch, role)
            hub.start(rich_turn, owner=1, stream_id="s")
        assert hub.start(rich_turn, owner=1, stream_id="s").result(20).status == "completed"

    def test_a_cancel_still_ends_the_turn(self, hub, monkeypatch):
        turn, _ = gated(hub)
        refuse_threads(monkeypatch, "ender")
        turn.cancel()
        assert turn.result(5).status == "cancelled"

    def test_a_turn_with_no_producer_fails(self, hub, monkeypatch):
        refuse_threads(monkeypatch, "producer")
        assert error_of(hub.start(rich_turn, owner=1)).type == "too_many_turns"


class TestLeases:
    def test_a_quiet_producer_keeps_its_lease_for_as_long_as_it_takes(self, make_hub):
        turn, producer = gated(make_hub(lease=2))
        other = make_hub(lease=2)
        doomed = make_hub(lease=2, claim_timeout=2).create(owner=1)
        remote = other.get("s", owner=1)
        assert error_of(doomed).type == "never_claimed"  # So more than a lease has passed.
        producer.open()
        assert turn.result(20).status == remote.result(20).status == "completed"

    def test_a_holder_renews_as_soon_as_it_is_suspected(self, make_hub):
        hub = make_hub(lease=600)  # Its next renewal is minutes away.
        turn, _ = gated(hub)
        wait_until(lambda: not hub.stats()["store_backlog"])
        replica = hub.runtime().runs[turn.id].replica
        renewed_at = replica.renewed_at
        renewal = replica.next_batch(renew=True, with_events=False)
        store_of(hub).write([renewal], 0.001)  # As when the store's clock jumps ahead.
        wait_until(lambda: replica.renewed_at > renewed_at, 10)
        assert not store_of(hub).lookup(turn.id).overdue

    def test_a_reader_does_not_wait_for_ever_on_a_turn_that_nobody_reaps(
        self, make_hub, monkeypatch
    ):
        hub = make_hub(lease=1, claim_timeout=0.01, outage_limit=0.3)
        monkeypatch.setattr(store_of(hub), "sweep", lambda grace, reap: 0)
        turn = hub.create(owner=1)
        with turn.events() as source:
            assert source.get(20).json()["error"]["type"] == "store_unavailable"
        assert store_of(hub).lookup(turn.id).state == "overdue"

    def test_on_lost_is_called_even_if_the_turn_cannot_be_read(self, make_hub, monkeypatch):
        lost = []
        hub = make_hub(lease=1, claim_timeout=0.01, on_lost=lost.append)
        monkeypatch.setattr(store_of(hub), "read", unavailable)
        turn = hub.create(owner=1)
        assert [turn.id for turn in wait_until(lambda: lost, 10)] == [turn.id]

    def test_an_exit_in_on_lost_does_not_cost_other_turns_their_call(self, make_hub):
        lost = []

        def leave(turn):
            lost.append(turn.id)
            raise SystemExit

        hub = make_hub(lease=1, claim_timeout=0.01, on_lost=leave)
        turn_ids = [hub.create(owner=1).id for _ in range(5)]
        wait_until(lambda: set(lost) == set(turn_ids), 10)


class TestAStoreThatTakesNoEvents:
    """It still creates turns, as a disk that is nearly full does."""

    def test_the_turns_that_it_owes_count_against_the_limit(self, make_hub, monkeypatch):
        hub = make_hub(max_turns=1, outage_limit=0.1)
        with monkeypatch.context() as patch:
            patch.setattr(store_of(hub), "write", unavailable)
            turn = hub.start(rich_turn, owner=1)
            assert error_of(turn).type == "store_unavailable"
            with pytest.raises(TooManyTurns):
                hub.start(rich_turn, owner=1)
        wait_until(lambda: hub.get(turn.stream_id, owner=1).snapshot().status == "completed")

    def test_they_are_forgotten_after_their_ttl(self, make_hub, monkeypatch):
        hub = make_hub(outage_limit=0.1, ttl=0.1)
        monkeypatch.setattr(store_of(hub), "write", unavailable)
        assert error_of(hub.start(rich_turn, owner=1)).type == "store_unavailable"
        wait_until(lambda: hub.stats()["store_backlog"] == 0)


class TestMemory:
    @pytest.fixture(autouse=True)
    def no_collector(self):
        gc.disable()
        yield
        gc.enable()

    @pytest.mark.parametrize("is_cancelled", [False, True])
    def test_an_ended_turn_is_freed_without_a_garbage_collection(self, make_hub, is_cancelled):
        hub, leave = make_hub(), threading.Event()
        turn = hub.start(lambda pub: (rich_turn(pub), leave.wait(30)), owner=1, on_finish=repr)
        source = turn.events()
        log = weakref.ref(source.log)
        if is_cancelled:
            turn.cancel()
        leave.set()
        assert reassemble(source).status == ("cancelled" if is_cancelled else "completed")
        wait_until(lambda: log() is None, 5)

    def test_a_backlog_of_large_events_is_packed_about_once(self, monkeypatch):
        hub, packed, pack = Hub(), [], replica_module.pack_events

        def counting_pack(events):
            packed.append(len(events))
            return pack(events)

        with monkeypatch.context() as patch:
            patch.setattr(store_of(hub), "write", unavailable)
            turn = hub.start(lambda pub: pub.text("x" * 20_000_000), owner=1)
            source = turn.events()
            wait_until(lambda: hub.stats()["store_backlog"] > 4000)
            monkeypatch.setattr(replica_module, "pack_events", counting_pack)
        count = len(list(source))
        hub.close(0)
        assert sum(packed) < 4 * count


def test_many_threads_that_start_stop_and_replace_leave_every_turn_with_one_ending(make_hub):
    hubs, saved = [make_hub(), make_hub()], {}

    def save(message):
        saved.setdefault(message.message_id, []).append(message)

    def use(n):
        hub, other = hubs[n % 2], hubs[1 - n % 2]
        turn = hub.start(rich_turn, owner=1, stream_id=n % 20, replace=True, on_finish=save)
        if n % 3 == 0:
            other.get(n % 20, owner=1).cancel()
        return turn, turn.result(30)

    with ThreadPoolExecutor(6) as pool:
        outcomes = list(pool.map(use, range(120)))
    for turn, message in outcomes:
        assert saved[turn.message_id] == [message]
    wait_until(lambda: not any(count for hub in hubs for count in hub.stats().values()))
