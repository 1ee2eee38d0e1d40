"""The `ag-ui` dialect with the real client, under gunicorn."""

import json

import pytest

from essessey_sync import ParsedStream
from tests.front_ends.agent import Tab
from tests.support.agent import text_of_rounds
from tests.support.corpus import bedrock_cases, provider_cases, totals
from tests.support.site import records, request, stats
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def tab(node, server, chat):
    return Tab(node, f"{server.url}/agent", chat)


@pytest.fixture
def saved(server, chat):
    def saved():
        with request(server, "GET", f"/message/{chat}") as response:
            return ParsedStream.from_dict(json.load(response))

    return saved


def calls(run):
    return [call for message in run["messages"] for call in message.get("toolCalls", ())]


def results(run):
    return [(m["toolCallId"], m["content"]) for m in run["messages"] if m["role"] == "tool"]


def check(tab, run, message):
    assert (tab.said(), tab.said("reasoning")) == (message.text, message.thinking)
    ours = {block["id"] for block in message.blocks if block["type"] == "tool_use"}
    others = {block["id"] for block in message.blocks if block["type"].endswith("_tool_use")}
    assert sorted(call["id"] for call in calls(run)) == sorted(ours | others)
    shown = {call["id"]: tuple(call["function"].values()) for call in calls(run)}
    assert [shown[c.id] for c in message.tool_calls] == [
        (call.name, call.arguments) for call in message.tool_calls
    ]
    runnable = [call.id for call in message.runnable_tool_calls]
    assert run.get("left", []) == runnable
    assert sorted(id for id, _ in results(run)) == sorted(shown.keys() - runnable)
    assert {(each.call.id, each.result) for each in message.executions} <= set(results(run))


@pytest.mark.parametrize("case", [*provider_cases(), *bedrock_cases()])
def test_every_recording_arrives_as_the_server_has_it(case, tab, saved):
    run, message = tab.ask(str(case)), saved()
    check(tab, run, message)
    end = run["events"][-1]
    assert end["type"] == ("RUN_ERROR" if message.status == "failed" else "RUN_FINISHED")
    assert end["metadata"].get("stopReason") == message.stop_reason
    counts = [
        {"input": u["inputTokens"], "output": u["outputTokens"]} for u in end.get("usage", ())
    ]
    assert counts == ([totals(message.usage)] if message.usage else [])


@pytest.mark.parametrize("question", ["retried", *map(str, range(40))])
def test_what_was_retracted_is_gone_and_no_call_of_it_is_left_to_run(question, tab, saved):
    check(tab, tab.ask(question), saved())


def test_a_round_is_one_message_with_its_calls_and_the_run_has_the_requests_id(tab, chat):
    question = {"id": "q", "role": "user", "content": "rich"}
    run = tab.run(add=[question], runId="mine")
    roles = ["user", "reasoning", "assistant", "tool", "tool", "assistant"]
    assert [message["role"] for message in run["messages"]] == roles
    assert [message.get("metadata") for message in run["messages"][3:5]] == [
        None,
        {"isError": True},
    ]
    assert {"type": "CUSTOM", "name": "status", "value": {"step": "searching"}} in run["events"]
    for event in run["events"][0], run["events"][-1]:
        assert (event["threadId"], event["runId"]) == (chat, "mine")


def test_an_event_with_a_key_is_one_activity(tab):
    shown = [m for m in tab.ask("retried")["messages"] if m.get("activityType") == "progress"]
    assert [message["content"] for message in shown] == [{"key": "dose", "data": "second try"}]


def test_what_is_hidden_makes_no_message(node, server, chat):
    run = Tab(node, f"{server.url}/agent?hide=thinking&hide=tool_input", chat).ask("rich")
    assert "reasoning" not in [message["role"] for message in run["messages"]]
    assert [call["function"]["arguments"] for call in calls(run)] == ["{}", "{}"]


def test_a_failure_keeps_the_text_and_says_why(tab):
    end = tab.ask("failing")["events"][-1]
    assert (end["type"], end["code"]) == ("RUN_ERROR", "application_error")
    assert (end["message"], tab.said()) == ("Out of <b>credit</b>.", "Half")


def test_a_stop_is_a_cancelled_run(tab, server, chat):
    tab.send("gated")
    wait_until(tab.said)
    assert stats(server)["taken_over"] >= 1
    request(server, "DELETE", f"/turn/{chat}").close()
    assert tab.ended()["events"][-1]["outcome"] == {"type": "cancelled"}


def test_a_run_after_a_dropped_connection_doubles_nothing(tab, node, server, chat, scratch):
    tab.ask("refund")
    tab.run(resume=[{"interruptId": "refund0", "status": "cancelled"}])
    tab.send("gated")
    wait_until(lambda: "One" in tab.said())
    tab.do("abort")
    tab.do("ended")
    (scratch / chat).touch()
    tab.run()
    assert (tab.said(), tab.said("reasoning")) == (text_of_rounds(2) + "**One** two", "Hm.")
    fresh = Tab(node, f"{server.url}/attach/{chat}", chat)
    fresh.run()
    assert fresh.said() == "**One** two"


def test_with_no_turn_the_run_is_empty(node, server, chat):
    assert Tab(node, f"{server.url}/attach/{chat}", chat).run()["messages"] == []


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        ({"status": "resolved", "payload": {"approved": True}}, "done"),
        ({"status": "resolved", "payload": {"approved": False, "reason": "Too much"}}, "Too much"),
        ({"status": "cancelled"}, "denied"),
    ],
)
def test_an_interrupt_is_answered_by_the_next_run(answer, result, tab, saved, scratch):
    before = len(records(scratch, "ran"))
    [interrupt] = tab.ask("refund")["events"][-1]["outcome"]["interrupts"]
    assert interrupt["toolCallId"] == "refund0"
    run = tab.run(resume=[{"interruptId": interrupt["id"], **answer}])
    check(tab, run, saved())
    assert tab.said() == text_of_rounds(2)
    assert result in tab.said("tool")
    assert len(records(scratch, "ran")) - before == (result == "done")
    assert run["events"][-1]["usage"][0]["inputTokens"] == 10  # The message's total is 20.


@pytest.mark.parametrize("question", ["client", "mixed"])
def test_a_front_end_tool_is_answered_by_a_tool_message(question, tab, saved):
    paused = tab.ask(question)
    assert paused.get("left") == (["look0"] if question == "client" else None)
    resume = [
        {"interruptId": each["id"], "status": "resolved", "payload": True}
        for each in paused["events"][-1]["outcome"].get("interrupts", ())
    ]
    result = {"id": "mine", "role": "tool", "toolCallId": "look0", "content": "Seen"}
    check(tab, tab.run(add=[result], resume=resume), saved())
    assert (tab.said(), saved().executions[0].result) == (text_of_rounds(2), "Seen")
