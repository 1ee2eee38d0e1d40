"""The manual's recipes for agent frameworks, through pauses and recoveries."""

import subprocess
import sys
import threading
from functools import partial
from types import SimpleNamespace

import agents
import pydantic_ai
import pytest
from langchain_core.tools import tool
from langgraph.types import interrupt

from essessey_sync import Usage
from essessey_sync.hub.failures import HANDING_OVER
from essessey_sync.message.opening import MAY_HAVE_RUN
from essessey_sync.providers import take_answers
from tests.docs.run_page import EXAMPLE
from tests.support.corpus import ROOT
from tests.support.refunding import Script
from tests.support.waiting import wait_until

RECIPES = ["with_pydantic_ai", "with_the_agents_sdk", "with_langgraph"]
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@pytest.fixture
def store_url():
    return "memory://"


@pytest.fixture
def page(make_hub):
    """The page's names, after its examples have run. `start(recipe)` asks the question."""
    script = Script()
    names = {"__name__": "docs", **script.models()}
    for example in EXAMPLE.finditer((ROOT / "docs" / "frameworks.md").read_text()):
        exec(example[1].rpartition("\nassert ")[0] or example[1], names)

    def start(recipe):
        page.hub = make_hub(producer=names[recipe], lease=2)
        return page.hub.start(owner=1, stream_id="s", metadata={"question": "Hi"})

    page = SimpleNamespace(names=names, script=script, start=start, refunds=names["refunds"])
    return page


def answer_all(turn, decision=True):
    return turn.proceed(approvals={each.call.id: decision for each in turn.result(30).pending})


def results(message):
    return [done.result for done in message.executions]


def lose_process_and_recover(page, turn):
    page.hub.runtime().runs[turn.id].stop(HANDING_OVER)
    wait_until(lambda: page.hub.get("s", owner=1).part > turn.part)
    return page.hub.get("s", owner=1).result(30)


class Stall:
    """Blocks its first caller until the test is over."""

    def __init__(self):
        self.reached, self.over = threading.Event(), threading.Event()

    def __call__(self):
        if not self.reached.is_set():
            self.reached.set()
            self.over.wait(60)


@pytest.fixture
def stall():
    stall = Stall()
    yield stall
    stall.over.set()


def stall_in_refund(page, stall):
    class Refunds(list):
        def append(self, order):
            super().append(order)
            stall()

    page.refunds = page.names["refunds"] = Refunds()


@each_recipe
def test_two_approvals_go_on_in_one_message_that_repeats_nothing(page, recipe):
    page.script.plan.append(("refund", {"order": 8}))
    first = page.start(recipe)
    [waiting] = first.result(30).pending
    assert (waiting.kind, waiting.call.input, page.refunds) == ("approval", {"order": 7}, [])
    message = answer_all(answer_all(first)).result(30)
    assert (message.text, message.stop_reason) == ("Checking. Checking. Done.", "end_turn")
    assert (len(message.tool_calls), results(message)) == (2, ["Refunded."] * 2)
    assert (message.usage, message.call_states, page.refunds) == (Usage(9, 15), {}, [7, 8])


@pytest.mark.parametrize("recipe", ["with_pydantic_ai", "with_langgraph"])
def test_a_model_may_give_every_call_the_same_id(page, recipe):
    page.script.plan.append(("refund", {"order": 8}))
    page.script.call_id = lambda round: "same"
    message = answer_all(answer_all(page.start(recipe), False)).result(30)
    assert (len(message.tool_calls), results(message)[1], page.refunds) == (2, "Refunded.", [8])


@each_recipe
def test_a_denied_call_does_not_run_and_the_model_is_told(page, recipe):
    message = answer_all(page.start(recipe), "Too late").result(30)
    assert (message.text, len(message.tool_calls), page.refunds) == ("Checking. Done.", 1, [])
    assert results(message)[0].endswith("Too late")
    assert page.script.told[0].endswith("said no." if recipe == "with_langgraph" else "Too late")


@each_recipe
def test_a_recovery_does_not_start_an_approved_call_again(page, recipe, stall):
    stall_in_refund(page, stall)
    turn = answer_all(page.start(recipe))
    assert stall.reached.wait(30)
    message = lose_process_and_recover(page, turn)
    assert (message.text, results(message)) == ("Checking. Done.", [MAY_HAVE_RUN])
    assert MAY_HAVE_RUN in page.script.told[0]
    assert page.refunds == [7]


@each_recipe
def test_a_recovery_tells_the_model_the_result_of_an_approved_call(page, recipe):
    first = page.start(recipe)
    first.result(30)

    def lose_process():
        page.script.before_answer = lambda: None
        [run] = page.hub.runtime().runs.values()
        run.stop(HANDING_OVER)
        run.wait(30)  # Another thread carries out the stop, and the answer must not overtake it.

    page.script.before_answer = lose_process
    answer_all(first)
    wait_until(lambda: page.hub.get("s", owner=1).part == 3)
    message = page.hub.get("s", owner=1).result(30)
    assert (message.status, len(message.tool_calls), page.refunds) == ("completed", 1, [7])
    assert page.script.told[0].endswith(results(message)[0])


@each_recipe
def test_a_recovery_just_after_the_runs_end_completes_and_repeats_no_call(page, recipe, stall):
    def produce(pub, turn, run=page.names[recipe]):
        run(pub, turn)
        if turn.part == 2:
            stall()

    page.names[recipe] = produce
    turn = answer_all(page.start(recipe))
    assert stall.reached.wait(30)
    message = lose_process_and_recover(page, turn)
    assert (message.text, page.refunds) == ("Checking. Done.", [7])


def test_answers_outlast_a_recovery_and_keep_their_types(make_hub, stall):
    taken = []

    def produce(pub, turn):
        if turn.part == 1:
            for id in "abcd":
                pub.tool_call(id, "f")
            pub.mark_calls({"a": "approval", "b": "approval", "c": "result", "d": "result"})
        else:
            stall()
            taken.append(take_answers(pub))

    page = SimpleNamespace(hub=make_hub(producer=produce, lease=2))
    first = page.hub.start(owner=1, stream_id="s")
    first.result(30)
    turn = first.proceed(approvals={"a": True, "b": False}, results={"c": "1", "d": [1]})
    assert stall.reached.wait(30)
    lose_process_and_recover(page, turn)
    [(approved, denied, given)] = taken
    assert (approved, list(denied), given) == (["a"], ["b"], {"c": "1", "d": [1]})


DIES_AFTER_TAKING = """
import os, sys
from essessey_sync import Hub
from essessey_sync.providers import take_answers
def produce(pub, turn):
    os._exit(7 if take_answers(pub).approved == ['a'] else 1)
hub = Hub(sys.argv[1], producer=produce, lease=2)
hub.get("s", owner=1).proceed(approvals={"a": True}).result(30)
"""


@pytest.mark.parametrize("store_url", ["sqlite:///turns.db"])
def test_an_approval_is_spent_even_if_the_process_dies_at_once(
    make_hub, store_url, tmp_path, monkeypatch
):
    def pause(pub):
        pub.tool_call("a", "refund")
        pub.mark_calls({"a": "approval"})

    monkeypatch.chdir(tmp_path)
    taken = []
    hub = make_hub(producer=lambda pub, turn: taken.append(take_answers(pub)), lease=2)
    make_hub().start(pause, owner=1, stream_id="s").result(30)
    command, env = [sys.executable, "-c", DIES_AFTER_TAKING, store_url], {"PYTHONPATH": str(ROOT)}
    assert subprocess.run(command, env=env).returncode == 7
    hub.wake()
    assert wait_until(lambda: taken) == [([], {"a": MAY_HAVE_RUN}, {})]


def use_pydantic_tool(page, tool):
    outputs = [str, pydantic_ai.DeferredToolRequests]
    agent = pydantic_ai.Agent(page.names["pydantic_model"], tools=[tool], output_type=outputs)
    page.names["pydantic_agent"] = agent


def test_pydantic_ais_external_call_waits_for_its_result(page):
    def refund(order: int):
        raise pydantic_ai.CallDeferred

    use_pydantic_tool(page, refund)
    first = page.start("with_pydantic_ai")
    assert [each.kind for each in first.result(30).pending] == ["result"]
    message = first.proceed(results={"call_0": {"ok": 1}}).result(30)
    assert results(message) == page.script.told == ['{"ok":1}']


def test_pydantic_ais_private_call_pauses_and_keeps_its_result_private(page):
    options = {"requires_approval": True, "ui_visibility": "private"}
    use_pydantic_tool(page, pydantic_ai.Tool(page.names["refund"], **options))
    [done] = answer_all(page.start("with_pydantic_ai")).result(30).executions
    assert (done.result, page.refunds) == ("The result is not shown.", [7])


def test_usage_that_a_resumed_pydantic_run_is_given_is_not_counted_again(page):
    first = page.start("with_pydantic_ai")
    first.result(30)
    usage = pydantic_ai.RunUsage(input_tokens=3, output_tokens=5)
    run = partial(page.names["pydantic_agent"].run_stream_events, usage=usage)
    page.names["pydantic_agent"] = SimpleNamespace(run_stream_events=run)
    assert answer_all(first).result(30).usage == Usage(6, 10)


def test_a_nested_agents_approval_is_pending_and_the_outer_call_gets_its_result(page):
    outer = Script()
    outer.plan, outer.call_id = [("support", {"input": "Hi"})], lambda round: "outer"
    tools = [page.names["sdk_agent"].as_tool("support", "Helps.", on_stream=lambda event: None)]
    page.names["sdk_agent"] = agents.Agent("front", model=outer.models()["sdk_model"], tools=tools)
    first = page.start("with_the_agents_sdk")
    assert [each.call.input for each in first.result(30).pending] == [{"order": 7}]
    message = answer_all(first).result(30)
    assert (results(message)[0], message.stop_reason, page.refunds) == ("Done.", "end_turn", [7])


def use_graph(page, tool, review=None):
    names = page.names
    builder = names["StateGraph"](names["MessagesState"])
    builder.add_node(
        "model", lambda state: {"messages": [names["model"].invoke(state["messages"])]}
    )
    builder.add_node("review", review or (lambda state: None))
    builder.add_node("tools", names["ToolNode"]([tool], handle_tool_errors=names["PublicError"]))
    builder.set_entry_point("model").add_edge("review", "tools").add_edge("tools", "model")
    ways = {"tools": "review", "__end__": "__end__"}
    builder.add_conditional_edges("model", names["tools_condition"], ways)
    names["graph"] = builder.compile(names["InMemorySaver"]())


def test_a_nodes_own_interrupts_each_wait_for_a_result_and_keep_the_models_call_open(page):
    heard = []

    def review(state):
        heard[:] = interrupt("Sure?"), interrupt("Really?")

    use_graph(page, tool(page.names["refund"]), review)
    turn = page.start("with_langgraph")
    for question, answer in ("Sure?", {"yes": 1}), ("Really?", "2"):
        [waiting] = turn.result(30).pending
        assert (waiting.call.name, waiting.call.input) == ("interrupt", {"value": question})
        turn = turn.proceed(results={waiting.call.id: answer})
    assert results(turn.result(30)) == ["Refunded.", '{"yes":1}', "2"]
    assert (heard, page.refunds) == ([{"yes": 1}, "2"], [7])


def test_a_graphs_tool_can_ask_the_client_for_its_result(page):
    @tool
    def refund(order: int) -> str:
        """Ask the user."""
        return interrupt("Which card?")

    use_graph(page, refund)
    page.names["CallbackHandler"] = partial(page.names["CallbackHandler"], on_client={"refund"})
    first = page.start("with_langgraph")
    first.result(30)
    message = first.proceed(results={"call_0": "Visa"}).result(30)
    assert results(message) == page.script.told == ["Visa"]


def test_a_recovered_graph_does_not_start_an_ordinary_tool_again(page, stall):
    stall_in_refund(page, stall)
    use_graph(page, tool(page.names["refund"]))
    turn = page.start("with_langgraph")
    assert stall.reached.wait(30)
    message = lose_process_and_recover(page, turn)
    assert (message.text, results(message), page.refunds) == (
        "Checking. Done.",
        [MAY_HAVE_RUN],
        [7],
    )
