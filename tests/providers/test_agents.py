"""What is particular to pydantic-ai's runs and to the OpenAI Agents SDK's."""

import asyncio
import json
import threading
from contextlib import contextmanager
from functools import partial

import agents
import pydantic_ai
import pytest
from pydantic_ai import messages as ai
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

from essessey_sync import InMemorySink, Publisher, TurnCancelled, UpstreamError, Usage, reassemble
from essessey_sync.providers import relay, run_tools, to_messages
from tests.providers.clients import openai_agent, pydantic_agent, weather
from tests.providers.hosts import Trip, chunk, sse
from tests.providers.loopback import Refusal, chat_answer, responses_answer, weather_turn
from tests.support.waiting import in_thread, wait_until


def pydantic_run(host, tool):
    tools = [pydantic_ai.Tool(tool, name="weather")]
    return pydantic_agent(host.url, tools=tools).run_stream_events("Hi")


def openai_run(host, tool):
    tools = [agents.function_tool(tool, name_override="weather")]
    return partial(agents.Runner.run_streamed, openai_agent(host.url, tools=tools), "Hi")


both_frameworks = pytest.mark.parametrize(
    ("run", "answer"), [(pydantic_run, chat_answer), (openai_run, responses_answer)]
)


def results(turn):
    return [(done.result, done.is_error) for done in turn.executions]


@both_frameworks
def test_the_round_is_the_whole_run_with_the_frameworks_result(host, pub, run, answer):
    host.play(*weather_turn(answer))
    round = relay(pub, run(host, weather))
    assert (round.text, round.usage, round.model) == ("Checking. It is cold.", Usage(6, 10), "m")
    assert "It is cold." in str(round.result)
    assert json.loads(json.dumps(round.to_dict()))["stop_reason"] == "end_turn"
    assert run_tools(pub, round, {"weather": pytest.fail}) is False
    roles = [message["role"] for message in to_messages(pub.snapshot(), "openai-chat")]
    assert roles == ["assistant", "tool", "assistant"]


@both_frameworks
def test_a_sync_tool_runs_inside_the_turns_framework_context(host, sink, run, answer):
    local, left = threading.local(), []

    @contextmanager
    def context():
        local.connection = []
        yield
        left.extend(local.connection)

    def tool(city: str) -> str:
        local.connection.append(city)
        return "ok"

    host.play(*weather_turn(answer))
    relay(Publisher(sink, context=context), run(host, tool))
    assert left == ["Oslo"]


@both_frameworks
def test_a_stop_does_not_wait_for_a_sync_tool_and_the_model_is_not_asked_again(
    host, pub, run, answer
):
    started, release, tasks = threading.Event(), threading.Event(), running_tasks()

    def tool(city: str) -> str:
        started.set()
        release.wait(60)
        return "late"

    host.play(*weather_turn(answer))
    producer = in_thread(relay, pub, run(host, tool))
    assert started.wait(20)
    pub.cancel()
    assert isinstance(producer.exception(20), TurnCancelled)
    release.set()
    wait_until(lambda: running_tasks() <= tasks)
    assert len(host.requests) == 1


def running_tasks():
    async def others():
        return asyncio.all_tasks() - {asyncio.current_task()}

    return Publisher(InMemorySink()).run_async(others())


@both_frameworks
def test_a_fallback_is_tried_only_while_no_tool_has_run(host, pub, run, answer):
    fallbacks, refusal = [lambda: [chunk("stop", content="Other.")]], Refusal(400, {})
    host.play(refusal, weather_turn(answer)[0], refusal)
    assert relay(pub, run(host, weather), fallbacks=fallbacks).text == "Other."
    with pub, pytest.raises(UpstreamError):
        relay(pub, run(host, weather), fallbacks=fallbacks)
    assert (pub.snapshot().status, results(pub.snapshot())) == ("failed", [("4 °C in Oslo", False)])


# The OpenAI Agents SDK


def test_a_tools_exception_is_an_error_result(host):
    def tool(city: str) -> str:
        raise RuntimeError("password")

    host.play(*weather_turn(responses_answer))
    assert results(Trip(openai_run(host, tool)).turn) == [("The tool failed.", True)]


def test_a_handoff_is_a_call_with_a_result(host):
    expert = openai_agent(host.url, tools=())
    handoff = agents.handoff(expert, tool_name_override="weather")
    agent = openai_agent(host.url, tools=(), handoffs=[handoff])
    host.play(*weather_turn(responses_answer))
    turn = Trip(lambda: agents.Runner.run_streamed(agent, "Hi")).turn
    assert (turn.text, len(turn.executions)) == ("Checking. It is cold.", 1)


def test_a_failing_sink_stops_a_run_that_was_given_as_its_events(host):
    class Full:
        def emit(self, event):
            if event.event == "content_block_delta":
                raise OSError("full")

    async def tool(city: str) -> str:
        await asyncio.sleep(60)

    host.play(*weather_turn(responses_answer))
    start = openai_run(host, tool)

    async def events():
        return start().stream_events()

    assert isinstance(in_thread(relay, Publisher(Full()), events).exception(20), OSError)


def test_an_answer_that_trips_a_guardrail_is_replaced_by_the_fallback(host):
    @agents.output_guardrail
    async def never(context, agent, output):
        return agents.GuardrailFunctionOutput(None, tripwire_triggered=True)

    agent = openai_agent(host.url, output_guardrails=[never])
    host.play(sse(*responses_answer("A secret.")))
    fallbacks = [lambda: [chunk("stop", content="No.")]]
    got = Trip(lambda: agents.Runner.run_streamed(agent, "Hi"), fallbacks=fallbacks)
    assert got.turn.text == "No."


def test_a_call_that_waits_for_approval_ends_the_turn_in_tool_use(host):
    agent = openai_agent(host.url, tools=[agents.function_tool(weather, needs_approval=True)])
    host.play(*weather_turn(responses_answer))
    got = Trip(lambda: agents.Runner.run_streamed(agent, "Hi"))
    assert (got.turn.stop_reason, results(got.turn)) == ("tool_use", [])
    assert len(got.round.result.interruptions) == 1


# pydantic-ai


def scripted(*answers, **options):
    answers = list(answers)

    async def stream(messages, info):
        for piece in answers.pop(0):
            yield piece

    return pydantic_ai.Agent(FunctionModel(stream_function=stream), **options)


def asks(name="weather", arguments='{"city": "Oslo"}'):
    return {1: DeltaToolCall(name, arguments, tool_call_id="a")}


def test_a_rejected_answer_is_retracted():
    agent = scripted(
        ["The dose ", "is 5"], [{0: DeltaThinkingPart(content="Hm.")}, "The dose is 50 mg."]
    )

    @agent.output_validator
    def has_unit(text):
        if not text.endswith("mg."):
            raise pydantic_ai.ModelRetry("Give the unit.")
        return text

    turn = Trip(agent.run_stream_events("Hi")).turn
    assert (turn.thinking, turn.text, turn.status) == ("Hm.", "The dose is 50 mg.", "completed")


def test_a_structured_output_ends_the_turn():
    agent = scripted([asks("final_result", '{"response": 4}')], output_type=int)
    got = Trip(agent.run_stream_events("Hi"))
    assert (got.turn.stop_reason, got.round.result.output) == ("end_turn", 4)


def test_a_retried_tool_hides_its_reason_and_its_id_may_come_again():
    def tool(city: str) -> str:
        if city == "Olso":
            raise pydantic_ai.ModelRetry("password")
        return "ok"

    tools = [pydantic_ai.Tool(tool, name="weather")]
    agent = scripted([asks(arguments='{"city": "Olso"}')], [asks()], ["."], tools=tools)
    turn = Trip(agent.run_stream_events("Hi")).turn
    assert results(turn) == [("The tool failed.", True), ("ok", False)]


@pytest.mark.parametrize(("visibility", "calls"), [("private", 0), ("redacted", 1)])
def test_what_the_application_hid_from_clients_is_not_published(visibility, calls):
    tools = [pydantic_ai.Tool(weather, ui_visibility=visibility)]
    got = Trip(scripted([asks()], ["Done."], tools=tools).run_stream_events("Hi"))
    assert (got.turn.text, len(got.turn.executions), len(got.calls)) == ("Done.", calls, calls)
    assert "4 °C".encode() not in got.body


def test_a_deferred_call_waits_and_the_next_turn_shows_it_with_its_result():
    tools = [pydantic_ai.Tool(weather, requires_approval=True)]
    outputs = [str, pydantic_ai.DeferredToolRequests]
    agent = scripted([asks()], ["Done."], tools=tools, output_type=outputs)
    first = Trip(agent.run_stream_events("Hi"))
    assert (first.turn.stop_reason, results(first.turn)) == ("tool_use", [])
    resumed = agent.run_stream_events(
        message_history=first.round.result.all_messages(),
        deferred_tool_results=pydantic_ai.DeferredToolResults(approvals={"a": True}),
    )
    assert results(Trip(resumed).turn) == [("4 °C in Oslo", False)]


def published(*events):
    """Relay these events of one response, as the end of a run."""

    async def stream():
        for event in events:
            yield event
        yield pydantic_ai.AgentRunResultEvent(await pydantic_ai.Agent("test").run("Hi"))

    sink = InMemorySink()
    with Publisher(sink) as pub:
        relay(pub, stream())
    return reassemble(sink.events)


def start(index, part, **origin):
    origin = ai.ModelResponseOrigin(run_id="r", run_step=1, **origin)
    return ai.PartStartEvent(index=index, part=part, origin=origin)


def more_of_call(index, **delta):
    return ai.PartDeltaEvent(index=index, delta=ai.ToolCallPartDelta(**delta))


@pytest.mark.parametrize("second", ["Hello", "Goodbye"])
def test_a_second_start_replaces_its_part_and_no_other(second):
    parts = ai.ThinkingPart("Hm."), ai.TextPart("Hel"), ai.TextPart(second)
    turn = published(*map(start, (0, 1, 1), parts))
    assert (turn.thinking, turn.text) == ("Hm.", second)


def test_a_calls_name_may_come_in_pieces_and_its_arguments_as_dicts():
    turn = published(
        start(0, ai.ToolCallPart("wea", {"city": "Oslo"}, "a")),
        more_of_call(0, tool_name_delta="ther"),
        more_of_call(0, args_delta={"days": 2}),
    )
    assert [(call.id, call.name, call.input) for call in turn.tool_calls] == [
        ("a", "weather", {"city": "Oslo", "days": 2})
    ]


def test_a_later_attempt_replaces_an_earlier_one_whose_stragglers_are_dropped():
    turn = published(
        start(0, ai.TextPart("One")),
        start(0, ai.TextPart("Two"), attempt=2),
        start(1, ai.TextPart("Late")),
    )
    assert turn.text == "Two"


def test_native_tools_files_and_sources_are_kept():
    search = ai.NativeToolCallPart("web_search", {"q": "tide"}, "s")
    cited = ai.TextPart("Six.", citations=[ai.Citation([ai.WebCitationSource("https://x.test")])])
    turn = published(
        start(0, search),
        ai.PartEndEvent(index=0, part=search),
        start(1, ai.NativeToolReturnPart("web_search", "At six.", "s")),
        start(2, ai.TextPart("Six")),
        ai.PartEndEvent(index=2, part=cited),
        start(3, ai.FilePart(ai.BinaryContent(b"png", media_type="image/png"))),
    )
    call, result, text, file = turn.blocks
    assert (call["input"], result["content"], file["data"]) == ({"q": "tide"}, "At six.", "cG5n")
    assert (text["text"], text["citations"][0]["url"]) == ("Six.", "https://x.test")
    assert turn.tool_calls == []
