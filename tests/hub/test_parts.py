"""Pausing, continuing and recovering, on every store. A second hub is another process."""

import pytest

from essessey_sync import (
    BadAnswer,
    Hub,
    PublicError,
    Recovering,
    TurnInProgress,
    TurnSuperseded,
    reassemble,
)
from tests.support.agent import Agent, text_of_rounds
from tests.support.turns import Gated, cut_off, error_of, gated, in_memory, rich_turn, unavailable
from tests.support.waiting import in_thread, wait_until


def refunding(**options):
    return Agent(["look", "refund"], needs_approval=["refund"], **options)


def paused(hub, agent=None, **options):
    turn = hub.start(agent, **{"owner": 1, "stream_id": "s"} | options)
    assert turn.result(30).pending
    return turn


def stuck_at(stuck, kind, round):
    """An agent of three rounds that stays in a tool or before a word, the first time only."""

    def pause(*where):
        if where == (kind, round) and not stuck.entered.is_set():
            stuck()

    return Agent(["look"], ["refund"], pause=pause)


def last_part(hub, part):
    wait_until(lambda: hub.get("s", owner=1).part == part)
    return hub.get("s", owner=1)


class TestProceeding:
    def test_an_approval_elsewhere_runs_the_stored_call_in_the_same_message(self, make_hub):
        agent, saves = refunding(), []
        options = {"producer": agent, "on_end": lambda t: saves.append((t.part, t.snapshot()))}
        first = paused(make_hub(**options), metadata={"tenant": "acme"}, model="m")
        second = make_hub(**options).get("s", owner=1).proceed(approvals={"refund0": True})
        message = second.result(30)
        assert (second.message_id, second.metadata) == (first.message_id, {"tenant": "acme"})
        assert (message.text, message.pending, message.model) == (text_of_rounds(2), [], "m")
        assert (agent.runs, message.usage.input_tokens) == ([("look0", 5), ("refund0", 5)], 20)
        assert saves == [(1, first.snapshot()), (2, message)]
        assert make_hub().get("s", owner=1).result(30) == message

    @in_memory
    @pytest.mark.parametrize("denial", [False, "", "Too much."])
    def test_a_denial_reaches_the_model_with_its_reason(self, hub, denial):
        agent = refunding()
        paused(hub, agent).proceed(agent, approvals={"refund0": denial}).result(30)
        told = agent.requests[-1][-1]["content"]
        assert ("denied" in told, "Too much." in told) == (True, bool(denial))
        assert agent.runs == [("look0", 5)]

    @in_memory
    def test_a_clients_tool_can_need_approval_first_and_can_fail(self, hub):
        agent = Agent(["locate", "copy"], needs_approval=["copy"], on_client=["locate", "copy"])
        answers = {"approvals": {"copy0": True}, "results": {"locate0": {"lat": 59}}}
        second = paused(hub, agent).proceed(agent, **answers)
        assert [(p.call.id, p.kind) for p in second.result(30).pending] == [("copy0", "result")]
        message = second.proceed(agent, results={"copy0": PublicError("No clipboard.")}).result(30)
        outcomes = [(done.result, done.is_error) for done in message.executions]
        assert outcomes == [('{"lat":59}', False), ("No clipboard.", True)]

    @in_memory
    @pytest.mark.parametrize(
        ("answers", "cause"),
        [
            ({}, "'refund0' waits for its approval, and got none"),
            ({"approvals": {"refund0": True, "other": True}}, "No call with the id 'other'"),
            ({"approvals": {"refund0": True, "look0": True}}, "No call with the id 'look0'"),
            ({"approvals": {"refund0": 1}}, "not int"),
            ({"approvals": {"refund0": None}}, "not NoneType"),
            ({"approvals": ["refund0"]}, "not list"),
            ({"approvals": {"refund0": True}, "results": {"refund0": "forged"}}, "its result"),
        ],
    )
    def test_answers_that_do_not_fit_are_refused_and_cost_nothing(self, hub, answers, cause):
        agent = refunding()
        turn = paused(hub, agent)
        with pytest.raises(BadAnswer, match=cause):
            turn.proceed(agent, **answers)
        assert turn.proceed(agent, approvals={"refund0": True}).result(30).status == "completed"

    def test_of_many_approvals_one_counts(self, make_hub):
        agent = refunding()
        hubs = [make_hub(producer=agent) for _ in range(2)]
        paused(hubs[0])
        turns = [hubs[n % 2].get("s", owner=1) for n in range(10)]
        racers = [in_thread(turn.proceed, approvals={"refund0": True}) for turn in turns]
        outcomes = [type(racer.exception(30)) for racer in racers]
        assert (outcomes.count(type(None)), outcomes.count(TurnSuperseded)) == (1, 9)
        hubs[0].get("s", owner=1).result(30)
        assert agent.runs.count(("refund0", 5)) == 1

    def test_a_pause_outlasts_ttl_until_a_new_question_abandons_it(self, make_hub):
        hub = make_hub(producer=refunding(), ttl=0.3)
        turn = paused(hub)
        hub.start(rich_turn, owner=1, stream_id="clock").result(30)
        wait_until(lambda: hub.find("clock", owner=1) is None)
        assert hub.get("s", owner=1).id == turn.id
        hub.start(rich_turn, owner=1, stream_id="s").result(30)
        for _ in range(2):
            with pytest.raises(TurnSuperseded):
                turn.proceed(approvals={"refund0": True})
            wait_until(lambda: hub.find("s", owner=1) is None)

    @in_memory
    def test_only_an_answer_that_is_unfinished_can_go_on(self, hub):
        turn, _ = gated(hub)
        with pytest.raises(TurnInProgress):
            turn.proceed(rich_turn)
        turn.cancel()
        second = turn.proceed(lambda pub: (pub.text("a"), pub.finish("max_tokens")))
        assert second.result(30).text == "a"  # The round that was stopped is gone.
        third = second.proceed(lambda pub: (pub.text("b"), 1 / 0))
        error_of(third)
        fourth = third.proceed(lambda pub: pub.text("c"))
        assert (fourth.result(30).text, fourth.part) == ("ac", 4)
        with pytest.raises(BadAnswer, match="complete"):
            fourth.proceed(rich_turn)

    def test_a_task_can_run_the_next_part(self, make_hub):
        agent, queued = refunding(), []
        turn = paused(make_hub(), agent).proceed(approvals={"refund0": True}, enqueue=queued.append)
        worker = make_hub(producer=agent)
        readers = [turn.events(), worker.get("s", owner=1).events()]
        assert worker.run(queued[0].id)
        assert [reassemble(reader).text for reader in readers] == [text_of_rounds(2)] * 2

    @in_memory
    def test_an_answer_that_could_not_be_queued_is_asked_for_again(self, make_hub):
        agent = refunding()
        hub = make_hub(producer=agent)
        first = paused(hub)
        with pytest.raises(ZeroDivisionError):
            first.proceed(approvals={"refund0": True}, enqueue=lambda turn: 1 / 0)
        again = hub.get("s", owner=1)
        assert again.snapshot() == first.snapshot()
        again.proceed(approvals={"refund0": False}).result(30)
        assert agent.runs == [("look0", 5)]

    @in_memory
    def test_on_end_can_go_on_with_the_turn(self, make_hub):
        def approve(turn):
            if turn.snapshot().pending:
                turn.proceed(approvals={"refund0": True})

        hub = make_hub(producer=refunding(), on_end=approve, lease=600)
        hub.start(owner=1, stream_id="s")
        assert last_part(hub, 2).result(30).text == text_of_rounds(2)

    @in_memory
    def test_the_limit_on_a_turns_bytes_counts_the_earlier_parts(self, make_hub):
        hub, agent = make_hub(max_turn_bytes=20_000), Agent(["locate"], on_client=["locate"])
        turn = paused(hub, agent)
        with pytest.raises(BadAnswer, match="limit of 20000 bytes"):
            turn.proceed(agent, results={"locate0": "x" * 20_000})
        second = turn.proceed(lambda pub: pub.text("y" * 9000), results={"locate0": "x" * 12_000})
        assert error_of(second).type == "turn_too_large"

    def test_a_hub_with_no_producer_says_so(self):
        with pytest.raises(TypeError, match="no producer"):
            Hub().start(owner=1)


class TestRecovery:
    @pytest.mark.parametrize("kind", ["word", "tool"])
    def test_one_process_continues_a_lost_turn_and_the_old_one_starts_nothing(
        self, make_hub, stuck, monkeypatch, kind
    ):
        agent = stuck_at(stuck, kind, 1)
        hub, *others = (make_hub(producer=agent, lease=1) for _ in range(3))
        first = hub.start(owner=1, stream_id="s")
        assert stuck.entered.wait(30)
        with monkeypatch.context() as patch:
            cut_off(hub, patch)
            *_, lost = others[0].get("s", owner=1).events(f"{first.id}.0")
            others[1].wake()
            second = last_part(others[0], 2)
            message = second.result(30)
            stuck.leave.set()
        assert lost.json()["error"]["recovering"] is True
        assert (message.text, message.usage.input_tokens) == (text_of_rounds(3), 30)
        assert list(second.events(lost.id)) == list(second.events())
        assert message.executions[1].is_error == (kind == "tool")
        assert list(first.events())[-1] == lost
        wait_until(lambda: hub.stats()["live_turns"] == 0)
        assert agent.runs == [("look0", 5), ("refund1", 5)]
        assert others[1].get("s", owner=1).id == second.id

    def test_a_rounds_calls_are_in_the_store_before_they_run(self, make_hub):
        other, seen = make_hub(), []
        look = lambda *_: seen.append(other.get("s", owner=1).snapshot().call_states)  # noqa: E731
        make_hub().start(Agent(["look"], ran=look), owner=1, stream_id="s").result(30)
        assert seen == [{"look0": "running"}]

    @in_memory
    def test_tools_still_run_while_the_store_is_out(self, make_hub, monkeypatch):
        agent = Agent(["look"])
        hub = make_hub(producer=agent)
        with monkeypatch.context() as patch:
            patch.setattr(hub.runtime().store, "write", unavailable)
            turn = hub.start(owner=1)
            wait_until(lambda: turn.snapshot().text == text_of_rounds(2))
        assert turn.result(30).executions[0].is_error is False

    def test_a_closing_hub_hands_over_once_its_tools_have_returned(self, make_hub, stuck):
        agent, saves = stuck_at(stuck, "tool", 0), []
        options = {"producer": agent, "on_end": lambda turn: saves.append((turn.part, turn.status))}
        hub, other = make_hub(**options), make_hub(**options)
        first = hub.start(owner=1, stream_id="s")
        assert stuck.entered.wait(30)
        closing = in_thread(hub.close, 0)
        wait_until(lambda: hub.runtime().runs[first.id]._gate._is_closed)
        stuck.leave.set()
        closing.result(30)
        assert (error_of(first).type, error_of(first).recovering) == ("shutdown", True)
        message = last_part(other, 2).result(30)
        assert (message.text, [done.is_error for done in message.executions]) == (
            text_of_rounds(3),
            [False, False],
        )
        assert (saves, len(agent.runs)) == ([(1, "failed"), (2, "completed")], 2)

    @in_memory
    def test_calls_that_come_too_late_to_start_are_run_by_the_next_part(self, make_hub, stuck):
        agent = stuck_at(stuck, "word", 1)
        hub = make_hub(producer=agent)
        first = hub.start(owner=1, stream_id="s")
        assert stuck.entered.wait(30)
        hub.runtime().prepare_to_close()
        hub.runtime().start_no_more_tools()
        stuck.leave.set()
        wait_until(lambda: hub.runtime().start_no_more_tools() or first.status == "failed")
        assert (first.snapshot().call_states, len(agent.runs)) == ({"refund1": "ready"}, 1)
        message = last_part(make_hub(producer=agent), 2).result(30)
        assert [done.is_error for done in message.executions] == [False, False]
        assert (len(agent.requests), len(agent.runs)) == (3, 2)

    @in_memory
    def test_it_is_given_up_after_max_recoveries(self, make_hub):
        producer = lambda pub, turn: Gated()(pub)  # noqa: E731
        hub = make_hub(producer=producer, max_recoveries=2)
        hub.start(owner=1, stream_id="s")
        for part in (1, 2, 3):
            turn = last_part(hub, part)
            wait_until(lambda turn=turn: turn.snapshot().text == "one")
            hub.close(0)
            assert error_of(turn).recovering is (part < 3)
            hub = make_hub(producer=producer, max_recoveries=2)

    @in_memory
    def test_a_turn_with_a_producer_of_its_own_is_not_recovered(self, make_hub):
        hub = make_hub(producer=Agent())
        turn, _ = gated(hub)
        hub.close(0)
        assert error_of(turn).recovering is False

    @pytest.mark.parametrize("winner", ["stop", "question", "erase"])
    def test_what_comes_in_the_gap_wins(self, make_hub, stuck, winner):
        agent = stuck_at(stuck, "word", 0)
        hub, without = make_hub(producer=agent), make_hub()
        hub.start(owner=1, stream_id="s")
        assert stuck.entered.wait(30)
        hub.close(0)
        lost = without.get("s", owner=1)
        *_, error = lost.events()
        with pytest.raises(Recovering):
            lost.events(error.id)
        if winner == "stop":
            lost.cancel()
            assert reassemble(lost.events(error.id)).status == "cancelled"
        elif winner == "question":
            without.start(rich_turn, owner=1, stream_id="s").result(30)
            assert list(lost.events(error.id)) == []
        else:
            without.erase(owner=1)
        recovering = make_hub(producer=agent, lease=1)
        error_of(recovering.create(owner=2, claim_timeout=0.3))
        assert len(agent.requests) == 1

    def test_a_stop_that_a_dead_producer_never_got_stays_a_stop(self, make_hub, stuck, monkeypatch):
        agent = stuck_at(stuck, "word", 0)
        hub, other = make_hub(producer=agent, lease=1), make_hub(producer=agent, lease=1)
        hub.start(owner=1, stream_id="s")
        assert stuck.entered.wait(30)
        with monkeypatch.context() as patch:
            cut_off(hub, patch)
            other.runtime().store.request_cancel(other.get("s", owner=1).id)
            assert last_part(other, 2).result(30).status == "cancelled"
        assert len(agent.requests) == 1

    @in_memory
    def test_a_question_that_waits_for_a_lost_turn_wins_over_its_recovery(
        self, make_hub, stuck, monkeypatch
    ):
        options = {"producer": lambda pub, turn: stuck(), "lease": 2}
        hub, other = make_hub(**options), make_hub(**options)
        lost = hub.start(owner=1, stream_id="s")
        assert stuck.entered.wait(30)
        with monkeypatch.context() as patch:
            cut_off(hub, patch)
            wait_until(lambda: other.runtime().store.lookup(lost.id).overdue)
            assert other.start(rich_turn, owner=1, stream_id="s").result(30).status == "completed"

    @in_memory
    def test_the_next_part_is_never_built_on_a_log_that_lags(self, make_hub, stuck, monkeypatch):
        agent, other = stuck_at(stuck, "word", 0), make_hub()
        turn = make_hub().create(owner=1, stream_id="s")
        lagging = other.get("s", owner=1).events()
        monkeypatch.setattr(other.runtime().follower, "_deliver", lambda found: None)
        stuck.entered.set()
        error_of(turn.start(lambda pub: (agent(pub), 1 / 0)))
        assert other.get("s", owner=1).proceed(agent).result(30).text == text_of_rounds(3)
        assert len(agent.runs) == 2
        lagging.close()

    @in_memory
    def test_a_producer_that_catches_everything_is_still_handed_over(self, make_hub):
        def forgiving(pub, turn):
            hub.runtime().start_no_more_tools()
            try:
                Agent(["look"])(pub)
            except Exception:
                pub.text("Sorry.")

        hub = make_hub(producer=forgiving)
        hub.runtime().prepare_to_close()
        for _ in range(20):
            turn = hub.start(owner=1)
            wait_until(
                lambda t=turn: hub.runtime().start_no_more_tools() or t.status != "streaming"
            )
            assert (error_of(turn).recovering, turn.snapshot().text) == (True, text_of_rounds(1))


class TestARetriedTask:
    def test_it_continues_a_failed_turn_and_leaves_a_finished_one(self, hub):
        failures = [ConnectionError]

        def pause(*where):
            if where == ("word", 1) and failures:
                raise failures.pop()

        agent, turn = Agent(["refund"], pause=pause), hub.create(owner=1, stream_id="s")
        with pytest.raises(Exception, match="ConnectionError"):
            hub.run(turn.id, agent, retry=True)
        outcomes = [hub.run(turn.id, agent, retry=retry) for retry in (False, True, True)]
        assert (outcomes, agent.runs) == ([False, True, False], [("refund0", 5)])
        assert last_part(hub, 2).result(0).text == text_of_rounds(2)

    @pytest.mark.parametrize("is_dead", [True, False])
    def test_it_waits_to_learn_whether_the_holder_lives(
        self, make_hub, stuck, monkeypatch, is_dead
    ):
        agent, hub = stuck_at(stuck, "word", 1), make_hub(lease=1.5)
        turn = hub.create(owner=1, stream_id="s")
        in_thread(hub.run, turn.id, agent, retry=True)
        assert stuck.entered.wait(30)
        with monkeypatch.context() as patch:
            if is_dead:
                cut_off(hub, patch)
            assert make_hub(lease=1.5).run(turn.id, agent, retry=True) is is_dead
        stuck.leave.set()
        assert last_part(hub, 1 + is_dead).result(30).text == text_of_rounds(3)
        assert len(agent.runs) == 2

    def test_a_stop_between_two_tries_counts(self, hub):
        turn = hub.create(owner=1, stream_id="s")
        with pytest.raises(ZeroDivisionError):
            hub.run(turn.id, lambda pub: 1 / 0, retry=True)
        hub.get("s", owner=1).cancel()
        assert hub.run(turn.id, rich_turn, retry=True) is False

    @in_memory
    def test_it_leaves_a_stopped_turn_and_one_that_a_new_question_followed(self, hub):
        stopped, failed = hub.create(owner=1), hub.create(owner=1, stream_id="s")
        stopped.cancel()
        with pytest.raises(ZeroDivisionError):
            hub.run(failed.id, lambda pub: 1 / 0)
        error_of(hub.start(lambda pub: 1 / 0, owner=1, stream_id="s"))
        assert [hub.run(t.id, rich_turn, retry=True) for t in (stopped, failed)] == [False] * 2
