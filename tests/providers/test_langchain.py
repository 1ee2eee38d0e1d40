"""Real LangChain and LangGraph runs on a scripted chat model."""

import asyncio
import json
import threading
from typing import Annotated, Any

import pytest
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseChatModel, FakeListLLM
from langchain_core.messages import AIMessage, AIMessageChunk, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableLambda, RunnableParallel
from langchain_core.tools import InjectedToolCallId, ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, interrupt

from essessey_sync import InMemorySink, PublicError, Publisher, TurnCancelled, Usage, reassemble
from essessey_sync.providers.langchain import CallbackHandler

USAGE = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}


class Scripted(BaseChatModel):
    """Gives each answer in turn. A function among an answer's chunks is called there."""

    answers: list[Any]

    @property
    def _llm_type(self):
        return "scripted"

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        for piece in self.answers.pop(0):
            if callable(piece):
                piece()
            else:
                piece = AIMessageChunk(piece) if isinstance(piece, str) else piece
                yield ChatGenerationChunk(message=piece)

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        first, *rest = (chunk.message for chunk in self._stream(messages))
        whole = (first + rest).model_dump(exclude={"type", "tool_call_chunks", "chunk_position"})
        return ChatResult(generations=[ChatGeneration(message=AIMessage(**whole))])


def asks(name, id, index=0, **arguments):
    text = json.dumps(arguments)
    head = {"name": name, "id": id, "index": index, "args": text[:1]}
    tail = {"name": None, "id": None, "index": index, "args": text[1:]}
    return [AIMessageChunk("", tool_call_chunks=[piece]) for piece in (head, tail)]


def agent(answers, tools, checkpointer=None, **options):
    model = Scripted(answers=answers, **options)
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    return graph.compile(checkpointer)


@pytest.fixture
def run(pub, sink):
    def run(runnable, *others, input=None):
        config = {"callbacks": [CallbackHandler(pub), *others], "configurable": {"thread_id": "t"}}
        with pub:
            runnable.invoke(input or {"messages": [("user", "Hi")]}, config)
        return reassemble(sink.events)

    return run


def results(turn):
    return [(done.result, done.is_error) for done in turn.executions]


@tool
def echo(text: str) -> str:
    """Say it back."""
    return text


@pytest.mark.parametrize("streams", [True, False])
def test_an_agent_runs_two_rounds_with_three_parallel_tools_one_of_which_raises(run, sink, streams):
    together = threading.Barrier(3, timeout=20)

    @tool
    def weather(city: str) -> str:
        """Look it up."""
        together.wait()
        if city == "Atlantis":
            raise RuntimeError("password")
        return f"Sun in {city}"

    class Counter(BaseCallbackHandler):
        rounds = 0

        def on_llm_end(self, response, **kwargs):
            self.rounds += 1

    cities = ["Oslo", "Atlantis", "Rome"]
    first = [
        AIMessageChunk("", additional_kwargs={"reasoning_content": "Three cities."}),
        "Checking. ",
        *(piece for n, city in enumerate(cities) for piece in asks("weather", city, n, city=city)),
        AIMessageChunk("", usage_metadata=USAGE),
    ]
    second = ["Mostly ", AIMessageChunk("sun.", usage_metadata=USAGE)]
    counter = Counter()
    turn = run(agent([first, second], [weather], disable_streaming=not streams), counter)

    assert (turn.thinking, turn.text) == ("Three cities.", "Checking. Mostly sun.")
    assert [(call.id, call.input) for call in turn.tool_calls] == [(c, {"city": c}) for c in cities]
    assert results(turn) == [
        ("Sun in Oslo", False),
        ("The tool failed.", True),
        ("Sun in Rome", False),
    ]
    assert (turn.stop_reason, turn.usage) == ("end_turn", Usage(20, 4))
    assert len(turn.rounds) == counter.rounds == 2
    assert not any(b"password" in event.data for event in sink.events)
    assert any(b'"Mostly "' in event.data for event in sink.events) == streams


def test_an_id_used_again_and_an_unknown_tool_are_both_answered(run):
    answers = [asks("echo", "0", text="a"), asks("nope", "0"), asks("echo", "0", text="b"), ["."]]
    turn = run(agent(answers, [echo]))
    assert results(turn) == [("a", False), ("The tool failed.", True), ("b", False)]


def test_only_a_public_errors_text_is_shown(run):
    @tool
    def fail(public: bool) -> str:
        """Fail."""
        raise PublicError("No such city.") if public else ToolException("password")

    fail.handle_tool_error = True
    calls = [*asks("fail", "a", public=True), *asks("fail", "b", 1, public=False)]
    turn = run(agent([calls, ["."]], [fail]))
    assert results(turn) == [("No such city.", True), ("The tool failed.", True)]


def test_models_and_tools_inside_a_tool_are_left_out(run):
    @tool
    def research() -> str:
        """Ask another agent."""
        inner = agent([asks("echo", "a", text="inner"), ["inner"]], [echo])
        return inner.invoke({"messages": [("user", "Hi")]})["messages"][-1].content.upper()

    turn = run(agent([asks("research", "a"), ["Done."]], [research]))
    assert (turn.text, len(turn.tool_calls), results(turn)) == ("Done.", 1, [("INNER", False)])


def test_a_model_tagged_nostream_is_left_out(run):
    hidden = Scripted(answers=[["route"]]).with_config(tags=["nostream"])
    chain = hidden | (lambda routed: routed.content) | Scripted(answers=[["Shown"]])
    assert run(chain, input="Hi").text == "Shown"


def test_a_tool_invoked_bare_answers_the_waiting_call_or_gets_its_own(run):
    def by_hand(question):
        asked = Scripted(answers=[asks("echo", "a", text="asked")]).invoke(question)
        echo.invoke(asked.tool_calls[0]["args"])
        echo.invoke({"text": "unasked"})

    turn = run(RunnableLambda(by_hand), input="Hi")
    assert [call.input["text"] for call in turn.tool_calls] == ["asked", "unasked"]
    assert results(turn) == [("asked", False), ("unasked", False)]


def test_a_command_shows_only_its_tool_message(run):
    @tool
    def save(id: Annotated[str, InjectedToolCallId]) -> Command:
        """Update the state."""
        return Command(update={"messages": [ToolMessage("Saved.", tool_call_id=id)]})

    assert results(run(agent([asks("save", "a"), ["."]], [save]))) == [("Saved.", False)]


def test_an_interrupt_leaves_its_call_waiting(run):
    @tool
    def confirm() -> str:
        """Ask the user."""
        return interrupt("Sure?")

    turn = run(agent([asks("confirm", "a")], [confirm], InMemorySaver()))
    assert (turn.stop_reason, results(turn)) == ("tool_use", [])
    [(name, data)] = [(event.name, event.data) for event in turn.events]
    assert (name, data["value"], data["tool_use_id"]) == ("interrupt", "Sure?", "a")


def reviewed_agent(*after_rejection):
    """Asks a person before its one call, and answers the call itself if they say no."""
    model = Scripted(answers=[asks("echo", "a", text="ran"), ["Done."]])

    def review(state):
        if interrupt({"question": "Sure?"}) == "yes":
            return Command(goto="tools")
        rejection = [ToolMessage("Rejected.", tool_call_id="a"), *after_rejection]
        return Command(goto="model", update={"messages": rejection})

    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("review", review)
    graph.add_node("tools", ToolNode([echo]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition, {"tools": "review", END: END})
    graph.add_edge("tools", "model")
    return graph.compile(InMemorySaver())


@pytest.mark.parametrize("same", ["handler", "turn", "nothing"])
@pytest.mark.parametrize(
    ("decision", "after", "result"),
    [("yes", [], "ran"), ("no", [], "Rejected."), ("no", [("user", "Why?")], "Rejected.")],
)
def test_a_resumed_call_is_shown_once_with_its_result(pub, same, decision, after, result):
    graph, handler, thread = reviewed_agent(*after), CallbackHandler(pub), {"thread_id": "t"}
    graph.invoke({"messages": [("user", "Hi")]}, {"callbacks": [handler], "configurable": thread})
    assert [event.data["value"] for event in pub.snapshot().events] == [{"question": "Sure?"}]
    pub = Publisher(InMemorySink()) if same == "nothing" else pub
    handler = handler if same == "handler" else CallbackHandler(pub)
    graph.invoke(Command(resume=decision), {"callbacks": [handler], "configurable": thread})
    turn = pub.snapshot()
    calls = [(call.id, call.input) for call in turn.tool_calls if call.name != "interrupt"]
    assert (calls, turn.pending) == ([("a", {"text": "ran"})], [])
    assert (results(turn)[0], turn.text) == ((result, False), "Done.")


def test_the_calls_in_a_chats_history_are_not_published_again(run):
    asked = AIMessage("", tool_calls=[{"id": "a", "name": "echo", "args": {}}])
    history = [asked, ToolMessage("old", tool_call_id="a"), ("user", "Hi")]
    assert run(agent([["Hello"]], [echo]), input={"messages": history}).tool_calls == []


def test_content_blocks_and_the_finish_reason_are_read(run):
    parts = [{"type": "reasoning", "reasoning": "Hm"}, {"type": "text", "text": "A"}]
    answer = AIMessageChunk(parts, response_metadata={"finish_reason": "length"})
    turn = run(Scripted(answers=[[answer]]), input="Hi")
    assert (turn.thinking, turn.text, turn.stop_reason) == ("Hm", "A", "max_tokens")


def test_a_plain_text_model_is_published(run):
    assert run(FakeListLLM(responses=["Hello"]), input="Hi").text == "Hello"


def test_a_fallback_replaces_what_the_failed_model_said(run):
    failing = Scripted(answers=[["Good", *asks("erase", "a"), lambda: 1 / 0]])
    turn = run(failing.with_fallbacks([Scripted(answers=[["Hello"]])]), input="Hi")
    assert (turn.text, turn.status, turn.tool_calls) == ("Hello", "completed", [])


def test_only_the_failed_one_of_two_parallel_models_is_retracted(run):
    began, replaced = threading.Barrier(2, timeout=20), threading.Barrier(2, timeout=20)
    steady = Scripted(answers=[[began.wait, "One ", began.wait, replaced.wait, "two."]])
    failing = Scripted(answers=[[began.wait, "Wrong", began.wait, lambda: 1 / 0]])
    fallback = Scripted(answers=[["Other.", replaced.wait]])
    both = RunnableParallel(a=steady, b=failing.with_fallbacks([fallback]))
    assert run(both, input="Hi").text == "One two.Other."


def test_an_async_run_is_published_in_order(pub):
    model = Scripted(answers=[list("abcdefgh")])
    asyncio.run(model.ainvoke("Hi", {"callbacks": [CallbackHandler(pub)]}))
    assert pub.snapshot().text == "abcdefgh"


def test_a_cancel_stops_the_model_in_mid_answer(run, pub):
    went_on = []
    with pytest.raises(TurnCancelled):
        run(agent([["One", pub.cancel, "Two", lambda: went_on.append(1)]], [echo]))
    assert (pub.snapshot().text, went_on) == ("One", [])


def test_a_cancel_during_a_tool_stops_a_graph_that_handles_tool_errors(run, pub):
    @tool
    def stop() -> str:
        """Press the button."""
        pub.cancel()
        return "late"

    asked_again = []
    with pytest.raises(TurnCancelled):
        run(agent([asks("stop", "a"), [lambda: asked_again.append(1)]], [stop]))
    assert (pub.snapshot().status, asked_again) == ("cancelled", [])


def test_an_async_tool_is_marked_as_running_before_it_starts(pub):
    @tool
    async def look() -> str:
        """Say how the turn has this call."""
        return pub.call_state("a")

    graph, config = (
        agent([asks("look", "a"), ["Done."]], [look]),
        {"callbacks": [CallbackHandler(pub)]},
    )
    pub.run_async(graph.ainvoke({"messages": [("user", "Hi")]}, config))
    assert results(pub.snapshot()) == [("running", False)]
