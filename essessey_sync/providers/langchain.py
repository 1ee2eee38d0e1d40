"""Publishing a LangChain or LangGraph run."""

import logging
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from essessey_sync.core.extras import needs_extra
from essessey_sync.errors import ProtocolError, PublicError, TurnCancelled, UpstreamError
from essessey_sync.message.publisher import Publisher
from essessey_sync.message.wire import CUT_OFF
from essessey_sync.providers.formats.chat import STOP_REASONS
from essessey_sync.providers.formats.chat_calls import CallRouter
from essessey_sync.providers.formats.chat_reasoning import Reasoning, write_content
from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.tools import TOOL_FAILED, error_text, result_text
from essessey_sync.providers.translator import count, inclusive_usage

with needs_extra("langchain"):
    from langchain_core.callbacks import BaseCallbackHandler
    from langchain_core.messages import BaseMessage, ToolMessage
    from langchain_core.outputs import Generation, LLMResult

logger = logging.getLogger(__name__)

T = TypeVar("T")

_HIDDEN_TAGS = frozenset({"nostream", "langsmith:nostream"})


class _Call(NamedTuple):
    id: str  # In the turn.
    given_id: str  # In the graph.
    name: str


class CallbackHandler(BaseCallbackHandler):
    """Publishes the run that it is passed to: `config={"callbacks": [CallbackHandler(pub)]}`.

    Use one for each turn. Once the turn is stopped, the run's next step raises `TurnCancelled`.
    """

    raise_error = True  # Or LangChain would swallow a cancel.
    run_inline = True  # Keeps the tokens of an async run in order.

    def __init__(self, pub: Publisher) -> None:
        self._pub = pub
        self._lock = threading.Lock()  # Guards `_waiting`. The rest is keyed by run.
        self._waiting: list[_Call] = []  # Asked for by a model, and not started.
        self._inherited: dict[str, Any] = {}  # By id, the calls at which an earlier run paused.
        self._settled: set[str] = set()  # The graph's ids of the calls started or answered here.
        self._interrupts: list[object] = []  # Those that have been published.
        self._retracts = True
        self._answers: dict[UUID, _Answer] = {}
        self._tools: dict[UUID, _Call] = {}
        self._inside_tools: set[UUID | None] = set()

    # A model streams under `invoke()` only if some handler has these two methods.

    def tap_output_iter(self, run_id: UUID, output: Iterator[T]) -> Iterator[T]:
        return output

    def tap_output_aiter(self, run_id: UUID, output: AsyncIterator[T]) -> AsyncIterator[T]:
        return output

    def on_chain_start(self, serialized: Any, inputs: Any, **run: Any) -> None:
        if self._begin(run) and isinstance(inputs, dict):
            calls, results = _newest_exchange(inputs.get("messages"))
            answered = {result.tool_call_id for result in results}
            self._inherited |= {call["id"]: call for call in calls if call["id"] not in answered}

    def on_retriever_start(self, serialized: Any, query: str, **run: Any) -> None:
        self._begin(run)

    def on_chain_end(self, outputs: Any, **run: Any) -> None:
        if run.get("parent_run_id") is None and isinstance(outputs, dict):
            self._answer_unstarted(outputs.get("messages"))

    def on_chain_error(self, error: BaseException, **run: Any) -> None:
        self._publish_questions(error, None)

    def on_llm_start(self, serialized: Any, prompts: Any, **run: Any) -> None:
        if self._begin(run):
            self._begin_answer(run["run_id"])

    def on_chat_model_start(self, serialized: Any, messages: Any, **run: Any) -> None:
        if self._begin(run):
            self._answer_unstarted(messages[0])
            self._begin_answer(run["run_id"])

    def on_llm_new_token(self, token: Any, **run: Any) -> None:
        self._pub.raise_if_cancelled()
        if answer := self._answers.get(run["run_id"]):
            answer.add(getattr(run.get("chunk"), "message", token))

    def on_llm_end(self, response: LLMResult, **run: Any) -> None:
        if answer := self._answers.pop(run["run_id"], None):
            generations = response.generations[0] if response.generations else []
            try:
                answer.finish(generations[0] if generations else Generation(text=""))
            except UpstreamError:
                self._abandon(answer)
                raise
            with self._lock:
                self._waiting += (_Call(c.id, c.given_id, c.name) for c in answer.writer.calls)

    def on_llm_error(self, error: BaseException, **run: Any) -> None:
        if answer := self._answers.pop(run["run_id"], None):
            self._abandon(answer)

    def on_tool_start(self, serialized: Any, input_str: str, **run: Any) -> None:
        shown = self._begin(run)
        name = (serialized or {}).get("name") or run.get("name") or "tool"
        inputs = run.get("inputs")
        outermost = run["run_id"] not in self._inside_tools
        self._inside_tools.add(run["run_id"])
        call = self._claim(run.get("tool_call_id"), name) if outermost else None
        if call is None and shown:  # No model that we heard asked for it.
            arguments = {"input": input_str} if inputs is None else inputs
            call = self._adopt(run.get("tool_call_id") or "", name, arguments)
        if call is not None:
            self._settled.add(call.given_id)
            self._tools[run["run_id"]] = call

    def on_tool_end(self, output: Any, **run: Any) -> None:
        if call := self._tools.pop(run["run_id"], None):
            self._publish_result(call, _own_message(output, call))

    def on_tool_error(self, error: BaseException, **run: Any) -> None:
        call = self._tools.pop(run["run_id"], None)
        if call is None or self._pub.cancelled:
            return
        if _is_a(error, "GraphBubbleUp"):
            with self._lock:  # An interrupt or a hand-over, so the call may yet run.
                self._waiting.append(call)
            self._publish_questions(error, call.id)
            return
        if not isinstance(error, PublicError):
            logger.error("The tool %r failed.", call.name, exc_info=error)
        with suppress(TurnCancelled):
            self._pub.tool_result(call.id, error_text(error), is_error=True)

    def _begin(self, run: dict[str, Any]) -> bool:
        """Note that a run starts, and return whether it is published."""
        self._pub.raise_if_cancelled()
        if run.get("parent_run_id") in self._inside_tools:
            self._inside_tools.add(run["run_id"])
            return False
        return _HIDDEN_TAGS.isdisjoint(run.get("tags") or ())

    def _begin_answer(self, run_id: UUID) -> None:
        if self._retracts:
            self._pub.begin_round()
        self._answers[run_id] = _Answer(self._pub)
        if len(answers := list(self._answers.values())) > 1:
            for answer in answers:
                answer.overlapped = True

    def _abandon(self, answer: "_Answer") -> None:
        if answer.overlapped:  # Its round holds another model's blocks too, and those must stay.
            self._retracts = False
        with suppress(Exception):  # The run's own error is on its way up.
            answer.writer.abandon()

    def _adopt(self, given_id: str, name: str, arguments: object) -> _Call:
        """Return a call that we did not hear. It is published, unless it waits in the turn."""
        waits = self._pub.has_tool_call(given_id) and not self._pub.has_tool_result(given_id)
        if waits and given_id not in self._settled:
            return _Call(given_id, given_id, name)
        call = RoundWriter(self._pub).call(given_id)
        call.write(_text_or(arguments, "{}"))
        call.announce(name)
        call.close()
        return _Call(call.id, given_id, name)

    def _publish_questions(self, error: BaseException, call_id: str | None) -> None:
        """Publish what `interrupt()` was given. Its exception passes through every outer run."""
        if not _is_a(error, "GraphInterrupt") or self._pub.cancelled:
            return
        for question in error.args[0]:
            if not any(question is each for each in self._interrupts):
                self._interrupts.append(question)
                value = question.value if _text_or(question.value, "") else None
                data = {"id": question.id, "value": value, "tool_use_id": call_id}
                self._pub.event("interrupt", data)

    def _claim(self, given_id: str | None, name: str | None) -> _Call | None:
        """Take the waiting call with this id. A tool that is invoked bare has only its name."""
        with self._lock:
            found = [call for call in self._waiting if given_id and call.given_id == given_id][-1:]
            found = found or [
                call
                for call in self._waiting
                if call.name == name and not (given_id and call.given_id)
            ]
            if found:
                self._waiting.remove(found[0])
            return found[0] if found else None

    def _answer_unstarted(self, messages: object) -> None:
        """Publish the results that no tool gave: a rejection, or the answer to an unknown name."""
        for message in _newest_exchange(messages)[1]:
            id = message.tool_call_id
            call = self._claim(id, None)
            if call is None and id not in self._settled and (asked := self._inherited.get(id)):
                call = self._adopt(id, asked["name"], asked["args"])
            if call is not None:
                self._settled.add(id)
                self._publish_result(call, message)

    def _publish_result(self, call: _Call, output: Any) -> None:
        if isinstance(output, ToolMessage) and output.status == "error":
            # Its text may be made from the exception's.
            self._pub.tool_result(call.id, TOOL_FAILED, is_error=True)
        else:
            value = output.content if isinstance(output, BaseMessage) else output
            self._pub.tool_result(call.id, _text_or(value, str(value)))


class _Answer:
    """One run of a model, which is one round."""

    def __init__(self, pub: Publisher) -> None:
        self.writer = RoundWriter(pub, "langchain")
        self.overlapped = False  # Another model ran at the same time.
        self._router = CallRouter(self.writer)
        self._reasoning = Reasoning(self.writer)

    def add(self, chunk: Any) -> None:
        self._add_prose(chunk)
        self._add_calls(getattr(chunk, "tool_call_chunks", ()))

    def finish(self, generation: Generation) -> None:
        message: Any = getattr(generation, "message", generation.text)
        if not self.writer.indexes:  # The model did not stream.
            self._add_prose(message)
        if not self.writer.calls:
            calls = *getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())
            self._add_calls({**call, "index": index} for index, call in enumerate(calls))
        if usage := getattr(message, "usage_metadata", None):
            details = usage.get("input_token_details")
            self.writer.usage = inclusive_usage(
                count(usage, "input_tokens"),
                count(usage, "output_tokens"),
                count(usage, "total_tokens"),
                count(details, "cache_read"),
                count(details, "cache_creation"),
            )
        about = (generation.generation_info or {}) | getattr(message, "response_metadata", {})
        stop_reason = STOP_REASONS.get(_finish_reason(about).lower(), "end_turn")
        if stop_reason == CUT_OFF:
            raise UpstreamError("The model's finish reason says that it failed.")
        self.writer.finish(stop_reason)

    def _add_prose(self, message: Any) -> None:
        self._reasoning.feed(getattr(message, "additional_kwargs", {}))
        write_content(self.writer, getattr(message, "content", message))

    def _add_calls(self, chunks: Iterable[dict[str, Any]]) -> None:
        for each in chunks:
            self._router.feed(each.get("index"), each.get("id"), each.get("name"), each.get("args"))


def _finish_reason(about: dict[str, Any]) -> str:
    reasons = map(about.get, ("finish_reason", "stop_reason", "stopReason", "done_reason"))
    incomplete = about.get("incomplete_details") or {}
    return str(next(filter(None, reasons), None) or incomplete.get("reason") or "")


def _newest_exchange(messages: object) -> tuple[list[Any], list[ToolMessage]]:
    """Return the calls of the last message that has any, and the results that follow it."""
    results: list[ToolMessage] = []
    for message in reversed(messages) if isinstance(messages, list) else ():
        if isinstance(message, ToolMessage):
            results.append(message)
        elif calls := getattr(message, "tool_calls", None):
            return calls, results[::-1]
    return [], results[::-1]


def _is_a(error: BaseException, name: str) -> bool:
    """LangGraph may not be installed, so its exceptions are known by name."""
    return any(kind.__name__ == name for kind in type(error).__mro__)


def _own_message(output: Any, call: _Call) -> Any:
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
