"""Publishing a LangChain or LangGraph run."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection, Iterator
from contextlib import suppress
from typing import Any, TypeVar
from uuid import UUID

from essessey_sync.core.extras import needs_extra
from essessey_sync.errors import ProtocolError, PublicError, TurnCancelled
from essessey_sync.message.parsed import CallState
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.agents import pauses
from essessey_sync.providers.langchain_answer import Answer
from essessey_sync.providers.langchain_calls import GraphCall, GraphCalls
from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.tools import TOOL_FAILED, error_text, result_text

with needs_extra("langchain"):
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.messages import BaseMessage, ToolMessage
    from langchain_core.outputs import Generation, LLMResult

logger = logging.getLogger(__name__)

T = TypeVar("T")

_HIDDEN_TAGS = frozenset({"nostream", "langsmith:nostream"})
_INTERRUPT = "interrupt"  # Names the event, and the call that stands for a node's own question.


class CallbackHandler(BaseCallbackHandler):
    """Publishes the run that it is passed to: `config={"callbacks": [CallbackHandler(pub)]}`.

    Use one for each turn. Once the turn is stopped, the run's next step raises `TurnCancelled`.
    A tool's `interrupt()` waits for an approval, or for a result if `on_client` names the tool.
    """

    raise_error = True  # Or LangChain would swallow a cancel.
    run_inline = True  # Keeps the tokens of an async run in order.

    def __init__(self, pub: Publisher, *, on_client: Collection[str] = ()) -> None:
        self._pub = pub
        self._on_client = {on_client} if isinstance(on_client, str) else set(on_client)
        self._calls = GraphCalls(pub)
        self._interrupts: dict[int, object] = {}  # Those that have been published, by identity.
        self._answers: dict[UUID, Answer] = {}
        self._tools: dict[UUID, GraphCall] = {}
        self._inside_tools: set[UUID | None] = set()

    def take_answers(self) -> dict[str, Any]:
        """Return what `turn.proceed` was given, for `Command(resume=)`. An approval is a bool."""
        approved, denied, results = pauses.take_answers(self._pub)
        given = dict.fromkeys(approved, True) | dict.fromkeys(denied, False) | results
        message = self._pub.snapshot()
        renamed = pauses.renamed_calls(message)
        by_call = {renamed.get(id, id): each for id, each in given.items()}
        questions = (event.data for event in message.events if event.name == _INTERRUPT)
        newest = {each["id"]: each["tool_use_id"] for each in questions}  # A node reuses its id.
        return {id: by_call[call] for id, call in newest.items() if call in by_call}

    # A model streams under `invoke()` only if some handler has these two methods.

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output

    def on_chain_start(self, serialized: Any, inputs: Any, **run: Any) -> None:
        if self._begin(run) and isinstance(inputs, dict):
            self._calls.note_state(inputs.get("messages"))
        elif run.get("parent_run_id") is None and hasattr(inputs, "resume"):
            for each in self._pub.snapshot().pending:  # The producer has answered by itself.
                if each.call.name == _INTERRUPT:
                    self._pub.tool_result(each.call.id, "")

    def on_retriever_start(self, serialized: Any, query: str, **run: Any) -> None:
        self._begin(run)

    def on_chain_end(self, outputs: Any, **run: Any) -> None:
        if run.get("parent_run_id") is None and isinstance(outputs, dict):
            self._answer_unstarted(outputs.get("messages"))

    def on_chain_error(self, error: BaseException, **run: Any) -> None:
        self._publish_questions(error, None)

    def on_llm_start(self, serialized: Any, prompts: Any, **run: Any) -> None:
        if self._begin(run):
            self._answers[run["run_id"]] = Answer(self._pub)

    def on_chat_model_start(self, serialized: Any, messages: Any, **run: Any) -> None:
        if self._begin(run):
            self._answer_unstarted(messages[0])
            self._answers[run["run_id"]] = Answer(self._pub)

    def on_llm_new_token(self, token: Any, **run: Any) -> None:
        self._pub.raise_if_cancelled()
        if answer := self._answers.get(run["run_id"]):
            answer.add(getattr(run.get("chunk"), "message", token))

    def on_llm_end(self, response: LLMResult, **run: Any) -> None:
        if answer := self._answers.pop(run["run_id"], None):
            generations = response.generations[0] if response.generations else []
            answer.finish(generations[0] if generations else Generation(text=""))
            for call in answer.writer.calls:
                self._calls.wait(GraphCall(call.id, call.given_id, call.name))

    def on_llm_error(self, error: BaseException, **run: Any) -> None:
        if answer := self._answers.pop(run["run_id"], None):
            with suppress(Exception):  # The run's own error is on its way up.
                answer.writer.abandon()

    def on_tool_start(self, serialized: Any, input_str: str, **run: Any) -> None:
        shown = self._begin(run)
        name = (serialized or {}).get("name") or run.get("name") or "tool"
        given_id, inputs = run.get("tool_call_id") or "", run.get("inputs")
        outermost = run["run_id"] not in self._inside_tools
        self._inside_tools.add(run["run_id"])
        call = self._calls.claim(given_id, name) if outermost else None
        if call is None and shown:  # No model that we heard asked for it.
            arguments = {"input": input_str} if inputs is None else inputs
            call = self._calls.adopt(given_id, name, _text_or(arguments, "{}"))
        if call is not None:
            self._start(call)
            self._tools[run["run_id"]] = call

    def on_tool_end(self, output: Any, **run: Any) -> None:
        if call := self._tools.pop(run["run_id"], None):
            self._publish_result(call, _own_message(output, call))

    def on_tool_error(self, error: BaseException, **run: Any) -> None:
        call = self._tools.pop(run["run_id"], None)
        if call is None or self._pub.cancelled:
            return
        if _is_a(error, "GraphBubbleUp"):
            self._calls.wait(call)  # An interrupt or a hand-over, so the call may yet run.
            self._publish_questions(error, call)
            return
        if not isinstance(error, PublicError):
            logger.error("The tool %r failed.", call.name, exc_info=error)
        with suppress(TurnCancelled):
            self._answer(call, error_text(error), is_error=True)

    def _start(self, call: GraphCall) -> None:
        """Record that the tool starts, or refuse it if a turn that was cut short had started it."""
        earlier, carried = self._calls.earlier_results.get(call.id), self._pub.carried
        if earlier is None:
            if _is_on_a_loop():  # Which other turns share, so it must not wait for the store.
                self._pub.mark_calls({call.id: "running"})
            elif self._pub.call_state(call.id) != "running":
                pauses.start_calls(self._pub, [call.id])
        elif carried and carried.interrupted:
            has_answer = earlier.get("denied") or carried.answered.get(call.id) in ("text", "json")
            if not has_answer:
                raise PublicError(pauses.why_not_again(earlier))

    def _begin(self, run: dict[str, Any]) -> bool:
        """Note that a run starts, and return whether it is published."""
        self._pub.raise_if_cancelled()
        if run.get("parent_run_id") in self._inside_tools:
            self._inside_tools.add(run["run_id"])
            return False
        return _HIDDEN_TAGS.isdisjoint(run.get("tags") or ())

    def _publish_questions(self, error: BaseException, call: GraphCall | None) -> None:
        """Publish what `interrupt()` was given. Its exception passes through every outer run."""
        if not _is_a(error, "GraphInterrupt") or self._pub.cancelled:
            return
        for question in error.args[0]:
            if id(question) not in self._interrupts:
                self._interrupts[id(question)] = question
                value = question.value if _text_or(question.value, "") else None
                waits, state = self._call_that_waits(question.id, value, call)
                self._pub.event(
                    _INTERRUPT, {"id": question.id, "value": value, "tool_use_id": waits}
                )
                pauses.pause(
                    self._pub, {waits: state}, busy={c.id for c in self._tools.copy().values()}
                )

    def _call_that_waits(
        self, question_id: str, value: object, call: GraphCall | None
    ) -> tuple[str, CallState]:
        if call is not None and not self._pub.has_tool_result(call.id):
            return call.id, "result" if call.name in self._on_client else "approval"
        writer = RoundWriter(self._pub, "langchain", is_for_framework=True)
        return pauses.publish_call(writer, question_id, _INTERRUPT, {"value": value}), "result"

    def _answer_unstarted(self, messages: object) -> None:
        """Publish the results that no tool gave: a rejection, or the answer to an unknown name."""
        for call, message in self._calls.answered_in(messages):
            self._publish_result(call, message)

    def _publish_result(self, call: GraphCall, output: Any) -> None:
        if isinstance(output, ToolMessage) and output.status == "error":
            # Its text may be made from the exception's.
            self._answer(call, TOOL_FAILED, is_error=True)
        else:
            value = output.content if isinstance(output, BaseMessage) else output
            self._answer(call, _text_or(value, str(value)), is_error=False)

    def _answer(self, call: GraphCall, text: str, *, is_error: bool) -> None:
        if call.id not in self._calls.earlier_results:
            self._pub.tool_result(call.id, text, is_error=is_error)


def _is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _is_a(error: BaseException, name: str) -> bool:
    """LangGraph may not be installed, so its exceptions are known by name."""
    return any(kind.__name__ == name for kind in type(error).__mro__)


def _own_message(output: Any, call: GraphCall) -> Any:
    """Find the call's result in a LangGraph `Command`. The rest of its update is private state."""
    outputs = output if isinstance(output, list) else [output]
    if not any(hasattr(each, "goto") or isinstance(each, ToolMessage) for each in outputs):
        return output
    for each in outputs:
        update = getattr(each, "update", None)
        messages = update.get("messages") if isinstance(update, dict) else update
        for message in reversed(messages) if isinstance(messages, list) else [each]:
            if isinstance(message, ToolMessage) and call.given_id in (message.tool_call_id, ""):
                return message
    return ""


def _text_or(value: Any, fallback: str) -> str:
    try:
        return result_text(value)
    except (TypeError, ProtocolError):
        return fallback
