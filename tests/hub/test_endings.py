"""No ending goes unsaved, and nothing keeps a stream taken. A second hub is another process."""

import contextvars
import gc
import logging
import threading
import time
import weakref
from itertools import pairwise

import pytest

from essessey_sync import (
    ConfigurationError,
    ErrorInfo,
    EventQueue,
    Hub,
    InMemoryEventStore,
    InMemorySink,
    StoreUnavailable,
    TooManyTurns,
    TurnInProgress,
    reassemble,
)
from essessey_sync.hub.replicator import Replicator
from tests.support.agent import Agent
from tests.support.turns import Gated, cut_off, error_of, gated, in_memory, rich_turn, unavailable
from tests.support.waiting import in_thread, wait_until


class Saves(list):
    """An `on_end` that keeps each message."""

    def __call__(self, turn):
        self.append(turn.snapshot())


def let_sweeps_pass(hub):
    """Wait until the hub has had the time to call what it still owes."""
    assert error_of(hub.create(owner="clock", claim_timeout=0.8)).type == "never_claimed"


class TestOnEnd:
    def test_it_runs_once_before_any_reader_gets_the_ending_and_before_the_next_turn(
        self, make_hub, stuck
    ):
        hub, other = make_hub(on_end=stuck), make_hub(on_end=stuck)
        turn = hub.start(rich_turn, owner=1, stream_id="s", metadata={"a": 1})
        assert stuck.entered.wait(30)
        [(given,)] = stuck.calls
        remote = other.get("s", owner=1)
        assert [turn.snapshot().status, remote.snapshot().status] == ["streaming"] * 2
        with pytest.raises(TurnInProgress):
            other.create(owner=1, stream_id="s")
        assert (given.id, given.status, given.metadata) == (turn.id, "completed", {"a": 1})
        stuck.leave.set()
        assert given.snapshot() == given.result(0) == turn.result(30) == remote.result(30)
        assert list(given.events()) == list(remote.events())
        assert given.ended_at == remote.ended_at

    def test_it_gets_every_kind_of_ending_once(self, make_hub):
        saves = Saves()
        hub = make_hub(on_end=saves, lease=1)
        turns = [
            hub.start(rich_turn, owner=1),
            hub.start(lambda pub: 1 / 0, owner=1),
            hub.start(rich_turn, owner=1, on_finish=lambda message: 1 / 0),
            hub.start(Gated(), owner=1, max_duration=0.05),
            hub.create(owner=1, claim_timeout=0.01),
            stopped := gated(hub)[0],
            withdrawn := hub.create(owner=1),
        ]
        stopped.cancel()
        withdrawn.cancel()
        wait_until(lambda: len(saves) >= len(turns))
        let_sweeps_pass(hub)
        for turn in turns:
            list(turn.events())
            assert [save for save in saves if save.message_id == turn.message_id] == [
                turn.snapshot()
            ]
        causes = [turn.snapshot().error and turn.snapshot().error.type for turn in turns]
        assert causes[:5] == [None, *["internal_error"] * 2, "max_duration", "never_claimed"]

    def test_it_is_tried_again_with_a_growing_delay_and_the_turn_keeps_its_ending(self, make_hub):
        calls = []

        def save(turn):
            calls.append((time.monotonic(), turn.status))
            if len(calls) < 5:
                raise ConnectionError

        turn = make_hub(on_end=save, lease=1).start(rich_turn, owner=1)
        assert turn.result(30).status == "completed"
        wait_until(lambda: len(calls) == 5)
        times, statuses = zip(*calls, strict=True)
        delays = [later - earlier for earlier, later in pairwise(times)]
        assert all(delay > 0.09 * 2**n for n, delay in enumerate(delays))
        assert set(statuses) == {"completed"}

    def test_another_process_calls_it_if_this_one_dies_in_it(self, make_hub, stuck, monkeypatch):
        saves, hub = Saves(), make_hub(on_end=stuck, lease=1)
        hub.start(rich_turn, owner=1, stream_id="s")
        assert stuck.entered.wait(30)
        with monkeypatch.context() as patch:
            cut_off(hub, patch)
            remote = make_hub(on_end=saves, lease=1).get("s", owner=1)
            assert wait_until(lambda: saves) == [remote.result(30)]
        assert saves[0] == stuck.calls[0][0].snapshot()

    def test_a_slow_one_frees_the_stream_within_the_lease_and_is_not_called_again(
        self, make_hub, stuck
    ):
        hub, other = make_hub(on_end=stuck, lease=2), make_hub(on_end=Saves(), lease=2)
        turn = hub.start(rich_turn, owner=1, stream_id="s")
        assert other.get("s", owner=1).result(10) == turn.result(10)
        let_sweeps_pass(other)
        let_sweeps_pass(other)
        stuck.leave.set()
        calls = [given.id for (given,) in stuck.calls]
        calls += [turn.id for m in other.runtime().settings.on_end if m.stream_id == "s"]
        assert calls.count(turn.id) == 1

    def test_a_task_whose_hub_lacks_it_leaves_it_to_the_hub_that_created_the_turn(self, make_hub):
        saves = Saves()
        turn = make_hub(on_end=saves, lease=1).create(owner=1)
        make_hub().run(turn.id, rich_turn)
        assert wait_until(lambda: saves) == [turn.result(30)]

    @in_memory
    def test_it_gets_none_of_the_requests_variables(self, make_hub):
        tenant, seen = contextvars.ContextVar("tenant", default=None), []
        look = lambda _: seen.append(tenant.get())  # noqa: E731
        tenant.set("acme")
        make_hub(on_end=look).start(look, owner=1, on_finish=look).result(30)
        assert seen == ["acme", "acme", None]

    @in_memory
    def test_in_eager_mode_it_runs_inline_and_its_exception_comes_through(self, make_hub):
        threads = []
        hub = make_hub(eager=True, on_end=lambda turn: threads.append(threading.current_thread()))
        hub.start(rich_turn, owner=1)
        assert threads == [threading.current_thread()]
        with pytest.raises(ZeroDivisionError):
            make_hub(eager=True, on_end=lambda turn: 1 / 0).start(rich_turn, owner=1)

    def test_an_async_one_is_refused(self):
        async def save(turn):
            pass

        with pytest.raises(ConfigurationError, match=r"on_end.*async"):
            Hub(on_end=save)


class TestOnLost:
    def test_it_survives_a_raise_and_gets_the_messages_ids(self, make_hub):
        lost = []

        def save(turn):
            lost.append(turn.snapshot())
            1 / (len(lost) - 1)

        hub = make_hub(lease=1, claim_timeout=0.01, on_lost=save)
        turn = hub.create(owner=1, stream_id="s", model="m")
        wait_until(lambda: len(lost) == 2)
        assert {(m.stream_id, m.message_id, m.model) for m in lost} == {("s", turn.message_id, "m")}

    def test_it_is_left_for_a_process_that_has_it(self, make_hub):
        lost, without = Saves(), make_hub(lease=1)
        turns = [without.create(owner=1, claim_timeout=0.01) for _ in range(40)]
        assert {error_of(turn).type for turn in turns} == {"never_claimed"}
        make_hub(on_lost=lost).wake()
        wait_until(lambda: len(lost) >= 40)
        assert sorted(m.message_id for m in lost) == sorted(turn.message_id for turn in turns)


class TestAStop:
    def assert_stops(self, make_hub, turn, status):
        other, began = make_hub(), time.monotonic()
        other.get("s", owner=1).cancel()
        following = other.create(owner=1, stream_id="s")
        assert time.monotonic() - began < 5
        message = turn.result(10)
        assert (message.status, message.unfinished_blocks) == (status, [])
        assert list(turn.events()) == list(following.events(f"{turn.id}.0"))

    def test_it_passes_a_blocked_sink(self, make_hub):
        saved, full = [], EventQueue(5)
        chatter = lambda pub: [pub.text("x") for _ in range(99)]  # noqa: E731
        turn = make_hub().start(
            chatter, owner=1, stream_id="s", sinks=[full], on_finish=saved.append
        )
        wait_until(lambda: turn.snapshot().text == "xxx")
        self.assert_stops(make_hub, turn, "cancelled")
        assert saved == [turn.snapshot()]
        assert in_thread(reassemble, full).result(30) == turn.snapshot()  # It missed nothing.

    @in_memory
    def test_it_passes_a_sink_that_blocks_as_the_producer_finishes(self, make_hub):
        full = EventQueue(4)  # The block's stop is the fifth event.
        turn = make_hub().start(lambda pub: pub.text("x"), owner=1, stream_id="s", sinks=[full])
        wait_until(lambda: turn.snapshot().text and not turn.snapshot().unfinished_blocks)
        self.assert_stops(make_hub, turn, "cancelled")
        full.close()

    @in_memory
    def test_it_passes_a_blocked_cancel_callback(self, make_hub, stuck):
        def produce(pub):
            with pub.on_cancel(stuck):
                pub.text("x")
                stuck.leave.wait(60)

        turn = make_hub().start(produce, owner=1, stream_id="s")
        wait_until(lambda: turn.snapshot().text)
        self.assert_stops(make_hub, turn, "cancelled")

    def test_it_passes_blocked_callbacks_which_were_given_the_same_ending(self, make_hub, stuck):
        turn = make_hub(on_end=stuck).start(rich_turn, owner=1, stream_id="s", on_finish=stuck)
        assert stuck.entered.wait(30)
        self.assert_stops(make_hub, turn, "completed")
        [(message,), (given,)] = stuck.calls
        assert message == given.snapshot() == turn.snapshot()

    @in_memory
    def test_a_replacement_gets_in_while_on_finish_waits_for_its_row_lock(self, hub):
        row, saved = threading.Lock(), []

        def save(message):
            with row:
                saved.append(message.status)

        with row:
            gated(hub, on_finish=save)
            replacement = hub.start(rich_turn, owner=1, stream_id="s", replace=True)
        assert replacement.result(30).status == "completed"
        assert wait_until(lambda: saved) == ["cancelled"]

    @in_memory
    def test_one_that_comes_before_the_first_write_does_not_wait_for_a_renewal(
        self, make_hub, monkeypatch
    ):
        hub, add = make_hub(lease=600), Replicator.add
        hub.start(rich_turn, owner=1).result(30)  # The next renewal is now minutes away.

        def stop_first(replicator, replica, run):
            run.stop()
            wait_until(lambda: replica.seal)
            add(replicator, replica, run)

        monkeypatch.setattr(Replicator, "add", stop_first)
        assert hub.start(rich_turn, owner=1).result(10).status == "cancelled"

    @in_memory
    def test_a_thread_that_ends_a_turn_which_is_not_its_own_is_not_held_up(self, make_hub, stuck):
        def produce(pub):
            in_thread(pub.finish).result(10)

        turn = make_hub().create(owner=1)
        running = in_thread(make_hub(on_end=stuck).run, turn.id, produce)
        assert stuck.entered.wait(30)
        time.sleep(0.05)
        stuck.leave.set()
        assert running.result(30) is True


class TestWhatOutlastsAStop:
    @in_memory
    def test_a_tool_counts_until_it_returns_and_then_nothing_is_kept(self, make_hub, stuck):
        hub = make_hub(max_turns=1)
        turn = hub.start(
            Agent(["look"], ran=lambda *_: stuck()), owner=1, on_finish=lambda m: 1 / 0
        )
        assert stuck.entered.wait(30)
        run = weakref.ref(hub.runtime().runs[turn.id])
        logging.disable()  # A captured record would keep the callback's traceback.
        gc.disable()
        try:
            turn.cancel()
            wait_until(lambda: run()._in_user_code == ["tool"])
            with pytest.raises(TooManyTurns):
                hub.start(rich_turn, owner=1)
            stuck.leave.set()
            wait_until(lambda: run() is None, 10)
        finally:
            gc.enable()
            logging.disable(logging.NOTSET)

    @in_memory
    @pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
    @pytest.mark.parametrize("error", ["user left", ErrorInfo("odd", object())])
    def test_an_ending_that_cannot_be_sent_fails_the_turn(self, hub, error):
        assert error_of(hub.start(lambda pub: pub.cancel(error), owner=1)).type == "internal_error"

    @in_memory
    def test_a_chore_that_keeps_failing_does_not_stop_the_reaping(self, make_hub, monkeypatch):
        monkeypatch.setattr(InMemoryEventStore, "compact", unavailable)
        turn = make_hub(lease=2).create(owner=1, claim_timeout=0.01)
        assert error_of(turn).type == "never_claimed"


class TestSinks:
    @in_memory
    def test_one_that_fails_is_told_so_and_gets_no_more(self, hub):
        class Picky(InMemorySink):
            def emit(self, event):
                if event.event == "status":
                    raise OSError
                super().emit(event)

        sink = Picky()
        assert hub.start(rich_turn, owner=1, sinks=[sink]).result(30).status == "completed"
        assert reassemble(sink.events).error.type == "events_lost"
        assert sink.events[-1].event == "error"

    @in_memory
    def test_they_may_take_snapshots_and_all_get_the_events_in_order(self, hub):
        publishers, plain = [], InMemorySink()

        class Curious:
            def emit(self, event):
                [pub.snapshot() for pub in publishers]

        produce = lambda pub: (publishers.append(pub), rich_turn(pub))  # noqa: E731
        assert list(hub.start(produce, owner=1, sinks=[Curious(), plain]).events()) == plain.events


class TestAStartThatGoesWrong:
    @pytest.mark.parametrize("step", ["create", "claim"])
    @pytest.mark.parametrize("takes_effect", [False, True])
    def test_the_stream_is_free_once_the_store_is_back(self, make_hub, step, takes_effect):
        hub = make_hub(lease=600)
        store = hub.runtime().store
        real, is_out = getattr(store, step), threading.Event()

        def flaky(*arguments, **options):
            if takes_effect or not is_out.is_set():
                outcome = real(*arguments, **options)
            return unavailable() if is_out.is_set() else outcome

        setattr(store, step, flaky)
        is_out.set()
        with pytest.raises(StoreUnavailable), hub.create(owner=1, stream_id="s") as turn:
            turn.start(rich_turn)
        is_out.clear()
        wait_until(lambda: hub.find("s", owner=1, live=True) is None, 10)
        assert hub.start(rich_turn, owner=1, stream_id="s").result(30).status == "completed"

    def test_enqueue_is_given_the_turn_which_then_waits_for_its_whole_claim_timeout(self, make_hub):
        queued, hub = [], make_hub(lease=1)
        turn = hub.create(owner=1, enqueue=queued.append)
        hub.close(0)
        other = make_hub(lease=1)
        let_sweeps_pass(other)
        assert queued == [turn]
        assert other.run(turn.id, rich_turn) is True

    def test_an_exception_from_enqueue_fails_the_turn_at_once(self, make_hub):
        saves = Saves()
        hub = make_hub(on_end=saves)
        with pytest.raises(ZeroDivisionError):
            hub.create(owner=1, stream_id="s", enqueue=lambda turn: 1 / 0)
        assert [message.error.type for message in saves] == ["internal_error"]
        assert hub.find("s", owner=1, live=True) is None

    def test_a_slow_enqueue_keeps_its_turn_and_a_dead_one_only_for_the_lease(
        self, make_hub, stuck, monkeypatch
    ):
        hub, other = make_hub(lease=2), make_hub(lease=2)
        in_thread(hub.create, owner=1, stream_id="s", enqueue=stuck)
        assert stuck.entered.wait(30)
        assert error_of(other.create(owner=2, claim_timeout=2)).type == "never_claimed"
        turn = other.get("s", owner=1)
        assert turn.status == "streaming"
        monkeypatch.setattr(hub.runtime().reservations, "_open", {})
        assert error_of(turn).type == "never_claimed"


class TestAnExit:
    @in_memory
    def test_during_an_outage_the_callbacks_still_get_the_answer(self, make_hub, monkeypatch):
        saves, saved = Saves(), []
        hub = make_hub(on_end=saves, lease=1)
        turn, _ = gated(hub, on_finish=saved.append)
        reading = turn.events()
        for name in ("write", "sweep"):
            monkeypatch.setattr(hub.runtime().store, name, unavailable)
        replica = hub.runtime().runs[turn.id].replica
        wait_until(lambda: time.monotonic() - replica.renewed_at > 1)
        hub.close(0)
        assert saves == saved
        assert [(message.text, message.error.type) for message in saved] == [("one", "shutdown")]
        assert reassemble(reading).status == "failed"

    @in_memory
    def test_a_blocked_sink_does_not_cost_the_turn_its_save(self, make_hub):
        saves, full = Saves(), EventQueue(4)
        hub = make_hub(on_end=saves)
        turn = hub.start(rich_turn, owner=1, sinks=[full])
        wait_until(lambda: turn.snapshot().thinking == "Need the weather.")
        hub.close(0)
        full.close()
        assert [message.error.type for message in saves] == ["shutdown"]
        assert saves == [turn.snapshot()]
