"""A turn's life, on every store. A second hub stands for another process."""

import random
import threading
import uuid
from datetime import UTC, datetime

import pytest

from essessey_sync import (
    ANYONE,
    CannotResume,
    ConfigurationError,
    Hub,
    HubClosed,
    InMemorySink,
    PublicError,
    TooLong,
    TooManyReaders,
    TooManyTurns,
    TurnCancelled,
    TurnInProgress,
    TurnNotFound,
    reassemble,
)
from essessey_sync.message.accumulator import Accumulator
from tests.support.turns import Gated, error_of, gated, published, rich_turn
from tests.support.waiting import in_thread, wait_until


class TestFinding:
    def test_a_turn_reads_the_same_here_and_elsewhere(self, make_hub):
        names = {"stream_id": "s", "message_id": "m", "model": "x"}
        turn = make_hub().start(rich_turn, owner=1, **names)
        expected = reassemble(published(rich_turn, **names))
        assert turn.result(30) == turn.snapshot() == expected
        assert list(make_hub().get("s", owner="1").events()) == list(turn.events())

    def test_the_owner_scopes_the_stream(self, hub):
        owners = [ANYONE, "anyone", "", "a:b", "a", "\ud800", uuid.UUID(int=1), "null"]
        turns = [hub.create(owner=owner, stream_id="s") for owner in owners]
        assert [hub.get("s", owner=owner).id for owner in owners] == [turn.id for turn in turns]
        assert hub.find("b:s", owner="a") is None
        with pytest.raises(TurnNotFound):
            hub.get("s", owner="stranger")

    @pytest.mark.parametrize("owner", [None, True, 1.5, object()])
    def test_an_owner_that_is_not_an_id_is_refused(self, owner):
        with pytest.raises(TypeError, match=r"owner.* id"):
            Hub().create(owner=owner)

    def test_find_live_passes_over_an_ended_turn(self, hub):
        turn, producer = gated(hub)
        assert hub.find("s", owner=1, live=True).id == turn.id
        producer.open()
        turn.result(30)
        assert hub.find("s", owner=1, live=True) is None

    def test_a_turn_expires_after_its_end_and_not_before(self, make_hub):
        hub = make_hub(ttl=0.05)
        turn, producer = gated(hub)
        hub.start(rich_turn, owner=1, stream_id="later")
        wait_until(lambda: hub.find("later", owner=1) is None)
        assert hub.get("s", owner=1).snapshot().text == "one"
        producer.open()
        wait_until(lambda: hub.find(turn.stream_id, owner=1) is None)


class TestFields:
    def test_every_process_sees_the_metadata_and_no_client_does(self, make_hub):
        metadata = {"tenant": "acme\0é", "ids": [1, 2]}
        turn = make_hub().start(rich_turn, owner=1, stream_id="s", metadata=metadata)
        assert turn.metadata == make_hub().get("s", owner=1).metadata == metadata
        assert not any(b"acme" in event.data for event in turn.events())
        assert make_hub().create(owner=1).metadata == {}

    def test_metadata_that_is_too_large_or_not_json_is_refused(self):
        hub = Hub()
        hub.create(owner=1, metadata="x" * (16 * 1024 - 2))
        with pytest.raises(TooLong, match="16384"):
            hub.create(owner=1, stream_id="s", metadata="x" * 16 * 1024)
        with pytest.raises(TypeError, match="JSON"):
            hub.create(owner=1, stream_id="s", metadata={"user": object()})
        assert hub.find("s", owner=1) is None

    @pytest.mark.parametrize("status", ["completed", "cancelled", "failed"])
    def test_a_handle_follows_its_turns_status_and_times(self, make_hub, status):
        before = datetime.now(UTC)
        turn, producer = gated(make_hub(), on_finish=lambda _: 1 / (status != "failed"))
        handles = [turn, make_hub().get("s", owner=1)]
        assert {(h.status, h.ended_at, h.part) for h in handles} == {("streaming", None, 1)}
        turn.cancel() if status == "cancelled" else producer.open()
        list(turn.events())
        [(found, started_at, ended_at)] = {(h.status, h.started_at, h.ended_at) for h in handles}
        assert found == turn.snapshot().status == status
        assert before <= started_at <= ended_at <= datetime.now(UTC)


class TestSnapshots:
    @pytest.mark.parametrize("elsewhere", [False, True])
    def test_each_reads_only_what_is_new(self, make_hub, monkeypatch, elsewhere):
        hub, fed, feed = make_hub(), [], Accumulator.feed
        looking = make_hub() if elsewhere else hub
        turn, producer = gated(hub)
        wait_until(lambda: looking.get("s", owner=1).snapshot().text == "one")
        producer.open()
        count = len(list(turn.events()))
        monkeypatch.setattr(Accumulator, "feed", lambda *both: (fed.append(1), feed(*both))[1])
        for _ in range(3):
            message = looking.get("s", owner=1).snapshot()
            assert (message.status, message.text) == ("completed", "onetwo")
        assert len(fed) == count - 4


class TestResuming:
    def test_every_id_resumes_with_the_rest(self, make_hub):
        turn = make_hub().start(rich_turn, owner=1, stream_id="s")
        events = list(turn.events())
        elsewhere = make_hub().get("s", owner=1)
        for cut, event in enumerate(events, 1):
            assert list(elsewhere.events(event.id)) == events[cut:]

    def test_an_id_from_an_earlier_turn_resumes_that_turn(self, hub):
        events = list(hub.start(rich_turn, owner=1, stream_id="s").events())
        turn, _ = gated(hub)
        assert list(turn.events(events[2].id)) == events[3:]

    def test_an_id_that_is_not_this_streams_cannot_resume(self, hub):
        foreign = next(hub.start(rich_turn, owner=2, stream_id="s").events()).id
        turn, producer = gated(hub)
        bad_numbers = [f"{turn.id}.{n}" for n in ("999", "-1", "١", "9" * 5000, "")]
        for _ in ("live", "ended"):
            for after in [foreign, "x", "x.1", *bad_numbers]:
                with pytest.raises(CannotResume):
                    turn.events(after)
            producer.open()
            turn.result(30)

    def test_a_reader_ahead_of_the_store_waits_for_it(self, make_hub):
        turn, producer = gated(make_hub())
        early = make_hub().get("s", owner=1).events(f"{turn.id}.5")
        producer.open()
        assert list(early) == list(turn.events())[5:]

    def test_readers_that_join_at_random_moments_all_get_it_exactly(self, make_hub):
        hubs, readers = [make_hub(), make_hub()], []
        moments = set(random.Random(1).sample(range(20_000), 20))

        def produce(pub):
            for n in range(20_000):
                pub.text(f"{n} ")
                if n in moments:
                    turn = hubs[n % 2].get("s", owner=1)
                    readers.append(in_thread(lambda turn=turn: list(turn.events())))

        events = list(hubs[0].start(produce, owner=1, stream_id="s").events())
        assert reassemble(events).text == "".join(f"{n} " for n in range(20_000))
        assert [reader.result(60) == events for reader in readers] == [True] * 20

    def test_a_busy_process_still_writes_the_turns_that_are_read_there(self, make_hub):
        hub, other = make_hub(lease=600), make_hub()
        steps = threading.Barrier(51)

        def produce(pub):
            for word in "abc":
                steps.wait(30)
                pub.text(word)
            steps.wait(30)

        readers = [hub.start(produce, owner=1, stream_id=n).events() for n in range(50)]
        for text in ("a", "ab", "abc"):
            steps.wait(30)
            for n in range(50):
                wait_until(lambda n=n, text=text: other.get(n, owner=1).snapshot().text == text)
        steps.wait(30)
        assert {reassemble(reader).status for reader in readers} == {"completed"}

    def test_a_wait_times_out_and_a_close_wakes_it(self, hub):
        turn, _ = gated(hub)
        source = turn.events(f"{turn.id}.4")
        with pytest.raises(TimeoutError):
            source.get(0.01)
        with pytest.raises(TimeoutError):
            turn.result(0)
        waiting = in_thread(source.get)
        source.close()
        assert waiting.result(30) is None
        assert turn.snapshot().status == "streaming"


class TestStopping:
    @pytest.mark.parametrize("elsewhere", [False, True])
    def test_a_cancel_does_not_wait_for_a_blocked_producer(self, make_hub, elsewhere):
        hub, saved = make_hub(), []
        turn, producer = gated(hub, on_finish=saved.append)
        canceller = make_hub() if elsewhere else hub
        canceller.get("s", owner=1).cancel()
        following = canceller.create(owner=1, stream_id="s")
        message = turn.result(30)
        assert (message.status, message.text, message.unfinished_blocks) == ("cancelled", "one", [])
        turn.cancel()
        assert hub.find("s", owner=1, live=True).id == following.id
        producer.open()
        assert isinstance(producer.outcome.result(30), TurnCancelled)
        assert saved == [message]

    def test_a_live_turn_blocks_the_next_unless_it_is_replaced(self, make_hub):
        turn, _ = gated(make_hub())
        other = make_hub()
        with pytest.raises(TurnInProgress):
            other.start(rich_turn, owner=1, stream_id="s")
        replacement = other.start(rich_turn, owner=1, stream_id="s", replace=True)
        assert (turn.result(30).status, replacement.result(30).status) == ("cancelled", "completed")

    def test_a_race_between_cancel_and_finish_has_one_outcome(self, make_hub):
        hub, other = make_hub(), make_hub()
        for n in range(20):
            saved = []
            turn, producer = gated(hub, stream_id=n, on_finish=saved.append)
            remote = other.get(n, owner=1)
            cancelling = in_thread((turn, remote)[n % 2].cancel)
            producer.open()
            cancelling.result(30)
            assert [turn.result(30)] == [remote.result(30)] == saved

    def test_close_lets_producers_finish_and_ends_the_rest(self, make_hub):
        hub = make_hub()
        gated(hub, stream_id="slow")
        _, quick = gated(hub, stream_id="quick")
        closing = in_thread(hub.close, 1)
        quick.open()
        closing.result(30)
        other = make_hub()
        assert other.get("quick", owner=1).result(30).text == "onetwo"
        assert error_of(other.get("slow", owner=1)).type == "shutdown"
        with pytest.raises(HubClosed):
            hub.start(rich_turn, owner=1)


class TestProducingElsewhere:
    def test_of_two_runs_one_wins_and_a_waiting_reader_gets_it(self, make_hub):
        hub, other, runs = make_hub(), make_hub(), []
        turn = hub.create(owner=1, model="m")
        reading = turn.events()

        def produce(pub):
            runs.append(pub.model)
            pub.text("hi")

        racers = [in_thread(each.run, turn.id, produce) for each in (hub, other, hub)]
        assert sorted(racer.result(30) for racer in racers) == [False, False, True]
        assert (reassemble(reading).text, runs) == ("hi", ["m"])

    def test_of_two_starts_one_wins(self, make_hub):
        hubs = [make_hub() for _ in range(4)]
        racers = [in_thread(hub.start, Gated(), owner=1, stream_id="s") for hub in hubs]
        outcomes = [type(racer.exception(30)) for racer in racers]
        assert outcomes.count(TurnInProgress) == 3
        assert outcomes.count(type(None)) == 1

    def test_a_turn_cancelled_before_its_claim_never_runs(self, hub, caplog):
        turn, runs = hub.create(owner=1), []
        turn.cancel()
        assert hub.run(turn.id, runs.append) is False
        assert "was not run: it has ended (cancelled)" in caplog.text
        turn.start(runs.append)
        assert (turn.result(30).status, runs) == ("cancelled", [])

    def test_a_turn_that_nobody_claims_fails_and_is_reported(self, make_hub):
        lost = []
        hub = make_hub(
            claim_timeout=0.05, lease=1, on_lost=lambda turn: lost.append(turn.snapshot())
        )
        assert error_of(hub.create(owner=1)).type == "never_claimed"
        assert [message.status for message in wait_until(lambda: lost)] == ["failed"]

    def test_an_exception_between_create_and_start_frees_the_stream(self, hub):
        with pytest.raises(KeyError), hub.create(owner=1, stream_id="s") as failed:
            raise KeyError
        assert error_of(failed).type == "internal_error"
        with pytest.raises(KeyError), hub.create(owner=1, stream_id="s") as started:
            started.start(rich_turn)
            raise KeyError
        assert started.result(30).status == "completed"

    def test_run_raises_what_the_producer_raised(self, hub):
        turn = hub.create(owner=1)
        with pytest.raises(ZeroDivisionError):
            hub.run(turn.id, lambda pub: 1 / 0)
        assert turn.snapshot().status == "failed"


class TestFinishing:
    def test_on_finish_runs_before_the_terminal_event_and_before_the_stream_is_free(self, hub):
        entered, leave, saved = threading.Event(), threading.Event(), []

        def save(message):
            saved.append(message)
            entered.set()
            leave.wait(30)

        turn = hub.start(rich_turn, owner=1, stream_id="s", on_finish=save)
        assert entered.wait(30)
        assert turn.snapshot().status == "streaming"
        with pytest.raises(TurnInProgress):
            hub.create(owner=1, stream_id="s")
        leave.set()
        assert [turn.result(30)] == saved

    def test_the_turn_fails_if_on_finish_raises(self, hub):
        def save(message):
            raise RuntimeError("secret")

        assert "secret" not in error_of(hub.start(rich_turn, owner=1, on_finish=save)).message

    def test_a_failed_turn_is_saved_and_shows_only_a_public_error(self, hub):
        def produce(pub):
            pub.text("so far")
            raise PublicError("Out of credit.")

        saved = []
        turn = hub.start(produce, owner=1, on_finish=saved.append)
        assert error_of(turn).message == "Out of credit."
        assert saved == [turn.snapshot()]
        assert saved[0].text == "so far"

    def test_sinks_get_every_event_and_a_broken_one_costs_nothing(self, hub):
        class Broken:
            def emit(self, event):
                raise OSError

        sink = InMemorySink()
        turn = hub.start(rich_turn, owner=1, sinks=[Broken(), sink])
        assert list(turn.events()) == sink.events
        assert turn.result(30).status == "completed"

    def test_eager_runs_inline_and_lets_exceptions_through(self, make_hub):
        hub, threads = make_hub(eager=True), []
        turn = hub.start(lambda pub: threads.append(threading.current_thread()), owner=1)
        assert (turn.snapshot().status, threads) == ("completed", [threading.current_thread()])
        with pytest.raises(ZeroDivisionError):
            hub.start(lambda pub: 1 / 0, owner=1)
        with pytest.raises(ZeroDivisionError):
            hub.start(rich_turn, owner=1, on_finish=lambda message: 1 / 0)


class TestLimits:
    def test_a_refused_start_leaves_the_stream_free(self, make_hub):
        hub = make_hub(max_turns=1)
        turn, producer = gated(hub)
        with pytest.raises(TooManyTurns):
            hub.start(rich_turn, owner=1, stream_id="t")
        with pytest.raises(TooManyTurns):
            hub.create(owner=1, stream_id="t").start(rich_turn)
        producer.open()
        turn.result(30)
        assert hub.start(rich_turn, owner=1, stream_id="t").result(30).status == "completed"

    def test_a_stopped_producer_counts_until_it_returns(self, make_hub, caplog):
        hub, producers = make_hub(max_turns=3), []
        for _ in range(3):
            turn, producer = gated(hub)
            producers.append(producer)
            turn.cancel()
        assert hub.stats()["live_turns"] == 3
        with pytest.raises(TooManyTurns):
            hub.start(rich_turn, owner=1)
        assert "3 ended turns count against max_turns" in caplog.text
        for producer in producers:
            producer.open()
        wait_until(lambda: hub.stats()["live_turns"] == 0)
        assert hub.start(rich_turn, owner=1).result(30).status == "completed"

    @pytest.mark.parametrize("name", ["owner", "stream_id", "message_id", "model"])
    def test_a_name_may_have_a_kilobyte_and_no_more(self, name):
        hub = Hub()
        hub.create(**{"owner": 1} | {name: "é" * 512})
        with pytest.raises(TooLong, match=f"{name} is over the limit of 1024 bytes"):
            hub.create(**{"owner": 1} | {name: "é" * 512 + "e"})

    def test_readers_are_counted_until_they_close_or_are_dropped(self, make_hub):
        hub = make_hub(max_readers=2)
        turn, _ = gated(hub)
        first, second = turn.events(), turn.events()
        with pytest.raises(TooManyReaders):
            turn.events()
        assert hub.stats().items() >= {"live_turns": 1, "readers": 2, "taken_over": 0}.items()
        first.close()
        del second
        assert hub.stats()["readers"] == 0

    def test_a_turn_over_its_size_fails_even_if_the_producer_swallows_the_error(self, make_hub):
        def produce(pub):
            with pytest.raises(PublicError):
                pub.text("x" * 100_000)

        turn = make_hub(max_turn_bytes=20_000).start(produce, owner=1)
        assert error_of(turn).type == "turn_too_large"

    def test_a_turn_over_its_duration_fails(self, hub):
        turn = hub.start(Gated(), owner=1, max_duration=0.05)
        assert error_of(turn).type == "max_duration"

    def test_a_large_turn_crosses_the_store_whole(self, make_hub):
        text = "0123456789" * 1_000_000
        make_hub().start(lambda pub: pub.text(text), owner=1, stream_id="s").result(60)
        assert make_hub().get("s", owner=1).result(60).text == text

    @pytest.mark.parametrize(
        "options", [{"tll": 1}, {"ttl": 0}, {"lease": "15s"}, {"eager": "no"}, {"on_lost": 1}]
    )
    def test_a_bad_setting_is_named(self, options):
        with pytest.raises(ConfigurationError, match=next(iter(options))):
            Hub(**options)
