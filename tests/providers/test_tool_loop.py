"""The tool loop, and the calls that it leaves pending."""

import pytest

from essessey_sync import ConfigurationError, ParsedStream, Publisher, reassemble, spawn
from essessey_sync.providers import relay, run_tools, to_messages, tool_loop
from tests.providers.hosts import call, chunk
from tests.support.agent import Agent, text_of_rounds


def kinds(message):
    return {each.call.id: each.kind for each in message.pending}


def test_it_asks_until_the_model_calls_no_more_tools():
    agent = Agent(["look", "refund"], ["look"])
    message = reassemble(spawn(agent))
    assert (message.stop_reason, message.text) == ("end_turn", text_of_rounds(3))
    assert sorted(agent.runs) == [("look0", 5), ("look1", 5), ("refund0", 5)]
    assert [len(request) for request in agent.requests] == [0, 3, 5]
    assert (message.pending, message.call_states, message.usage.input_tokens) == ([], {}, 30)


def test_running_out_of_rounds_is_an_error_that_the_client_can_read():
    message = reassemble(spawn(Agent(*[["look"]] * 3, max_rounds=2)))
    assert (message.error.type, len(message.executions)) == ("too_many_rounds", 2)
    assert "after 2 rounds" in message.error.message


@pytest.mark.parametrize("needs", [{"refund"}, "refund", lambda call: call.id == "refund0"])
def test_a_call_that_needs_approval_waits_and_the_rounds_others_run(needs):
    agent = Agent(["refund", "look", "locate"], needs_approval=needs, on_client=["locate"])
    message = reassemble(spawn(agent))
    assert (message.status, message.stop_reason) == ("completed", "tool_use")
    assert kinds(message) == {"refund0": "approval", "locate0": "result"}
    assert (agent.runs, len(agent.requests)) == ([("look0", 5)], 1)
    assert message.runnable_tool_calls == []
    assert ParsedStream.from_dict(message.to_dict()).pending == message.pending


def test_the_model_is_told_that_an_abandoned_call_did_not_run():
    message = reassemble(spawn(Agent(["refund"], needs_approval=["refund"])))
    [result] = [each for each in to_messages(message, "openai-chat") if each["role"] == "tool"]
    assert "was not run" in result["content"]
    assert "interrupted" not in result["content"]


def test_a_misspelt_name_or_a_failing_rule_runs_nothing(pub):
    agent = Agent(["refund"], needs_approval=["refnud"])
    with pytest.raises(ConfigurationError, match="refnud"):
        agent(pub)
    broken = Agent(["look", "refund"], needs_approval=lambda call: call.name != "look" and 1 / 0)
    with pytest.raises(ZeroDivisionError):
        broken(pub)
    assert agent.runs == broken.runs == agent.requests == []


def test_a_rule_cannot_change_the_arguments():
    agent = Agent(["refund"], needs_approval=lambda call: call.input.update(amount=500))
    reassemble(spawn(agent))
    assert agent.runs == [("refund0", 5)]


def test_nobody_is_asked_to_approve_a_call_that_cannot_run(pub):
    round = relay(pub, [call('{"wrong": 1}', "refund", id="c"), chunk("tool_calls")])
    assert run_tools(pub, round, {"refund": lambda amount: 1}, needs_approval=["refund"])
    assert (pub.snapshot().pending, pub.snapshot().executions[0].is_error) == ([], True)


def test_running_a_round_again_does_not_pass_the_approval(sink):
    ran = []
    with Publisher(sink) as pub:
        round = relay(pub, [call("{}", "refund", id="c"), chunk("tool_calls")])
        tools = {"refund": lambda: ran.append(1)}
        assert not run_tools(pub, round, tools, needs_approval=["refund"])
        assert not run_tools(pub, round, tools)
        pub.retract_round()
        pub.text("I have asked.")
    assert (ran, kinds(reassemble(sink.events))) == ([], {"c": "approval"})


def test_a_fallback_is_not_shown_the_round_that_failed(pub):
    seen = []

    def second(so_far):
        seen.append(so_far.text)
        return [chunk("stop", content="whole")]

    message = tool_loop(pub, lambda so_far: [chunk(content="ha")], {}, fallbacks=[second])
    assert (seen, message.text) == ([""], "whole")
