"""Running the tools that a round asked for."""

import contextvars
import inspect
import logging
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from essessey_sync.core.threads import start_thread
from essessey_sync.errors import ConfigurationError, PublicError, TurnCancelled
from essessey_sync.message.parsed import ParsedStream, ToolCall
from essessey_sync.message.publisher import Publisher
from essessey_sync.message.wire import encode_value

logger = logging.getLogger(__name__)

Tool = Callable[..., object]

TOOL_FAILED = "The tool failed."
_BAD_ARGUMENTS = "The tool was not run: its arguments are not valid."
_UNKNOWN_TOOL = "There is no such tool."

_current_call: contextvars.ContextVar[ToolCall] = contextvars.ContextVar("essessey_tool_call")


class _Result(NamedTuple):
    call_id: str
    text: str
    is_error: bool


_Job = Callable[[], _Result]


def run_tools(
    pub: Publisher, round: ParsedStream, tools: Mapping[str, Tool], *, max_parallel: int = 16
) -> bool:
    """Run the round's calls as `tools[name](**arguments)`, and publish each result as it comes.

    Returns whether the model should be asked again. A cancel raises `TurnCancelled` at once: calls
    that have not started never do, async ones are cancelled, and the rest finish unheard.
    """
    _check(round, tools, max_parallel)
    pub.raise_if_cancelled()
    if round.status not in ("completed", "streaming"):
        return False
    if round.stop_reason != "tool_use":
        return round.stop_reason == "pause_turn"
    runnable = {call.id for call in round.runnable_tool_calls}
    waiting: deque[_Job] = deque()
    for call in round.tool_calls:
        if not pub.has_tool_call(call.id):
            raise ConfigurationError("The round is not of this turn. Pass what relay() returned.")
        if pub.has_tool_result(call.id):
            continue
        if call.id in runnable:
            waiting.append(_prepare(pub, call, tools.get(call.name)))
        else:
            pub.tool_result(call.id, _BAD_ARGUMENTS, is_error=True)
    if pub.eager:
        _run_here(pub, waiting)
    else:
        _run_all(pub, waiting, max_parallel)
    return bool(round.tool_calls)


def current_call() -> ToolCall:
    """In a tool that `run_tools` runs, return its call. The id makes a good idempotency key."""
    try:
        return _current_call.get()
    except LookupError:
        raise RuntimeError("current_call() works only in a tool that run_tools() runs.") from None


def result_text(value: object) -> str:
    """Return what a tool returned, as text or as JSON."""
    if type(value).__name__ == "CallToolResult":
        value = _mcp_content(value)
    return value if isinstance(value, str) else encode_value(value, "A tool's result").decode()


def error_text(error: BaseException) -> str:
    """Return what the client and the model may be told of a tool's exception."""
    return str(error) if isinstance(error, PublicError) else TOOL_FAILED


def _check(round: object, tools: object, max_parallel: int) -> None:
    if not isinstance(round, ParsedStream):
        raise TypeError(f"Expected the Round that relay() returned, not {type(round).__name__}.")
    if not isinstance(tools, Mapping):
        raise TypeError(f"tools is a mapping of names to functions, not {type(tools).__name__}.")
    for name, tool in tools.items():
        if not callable(tool):
            raise TypeError(f"The tool {name!r} must be a function, not {type(tool).__name__}.")
    if max_parallel < 1:
        raise ConfigurationError(f"max_parallel must be at least 1, not {max_parallel}.")


def _run_here(pub: Publisher, jobs: deque[_Job]) -> None:
    """Another thread would have its own database connection, outside the test's transaction."""
    for job in jobs:
        result = job()
        pub.tool_result(result.call_id, result.text, is_error=result.is_error)


def _run_all(pub: Publisher, waiting: deque[_Job], max_parallel: int) -> None:
    outcomes: SimpleQueue[_Result | BaseException] = SimpleQueue()

    def work() -> None:
        with suppress(IndexError):  # Nothing is waiting.
            while not pub.cancelled:
                job = waiting.popleft()
                try:
                    outcomes.put(job())
                except BaseException as stop:
                    outcomes.put(stop)
                    return

    expected = len(waiting)
    try:
        with pub.on_cancel(lambda: outcomes.put(TurnCancelled("The turn was stopped."))):
            for _ in range(min(expected, max_parallel)):
                start_thread("tool", work)
            for _ in range(expected):
                outcome = outcomes.get()
                if isinstance(outcome, BaseException):
                    raise outcome
                pub.tool_result(outcome.call_id, outcome.text, is_error=outcome.is_error)
    finally:
        waiting.clear()


def _prepare(pub: Publisher, call: ToolCall, tool: Tool | None) -> _Job:
    """Take the producer's variables and framework context now, for the thread of the tool."""
    return partial(contextvars.copy_context().run, _run, pub, call, tool, pub.context())


def _run(
    pub: Publisher, call: ToolCall, tool: Tool | None, context: AbstractContextManager[object]
) -> _Result:
    if tool is None:
        logger.warning("The model of %s called a tool that was not given.", pub.message_id)
        return _Result(call.id, _UNKNOWN_TOOL, True)
    if not _accepts(tool, call.input):
        logger.warning("The model's arguments do not fit the tool %r.", call.name)
        return _Result(call.id, _BAD_ARGUMENTS, True)
    try:
        with context:
            _current_call.set(call)
            value = tool(**deepcopy(call.input))  # The round keeps what the model said.
            if inspect.isawaitable(value):
                value = pub.run_async(value)
            text = result_text(value)
    except TurnCancelled:
        raise
    except Exception as error:
        if not isinstance(error, PublicError):
            logger.exception("The tool %r failed.", call.name)
        return _Result(call.id, error_text(error), True)
    return _Result(call.id, text, False)


def _mcp_content(result: Any) -> object:
    """Return what an MCP server answered, without the protocol's envelope."""
    fields = result.model_dump(mode="json", by_alias=True, exclude_none=True)
    content = fields["content"]
    if all(each["type"] == "text" for each in content):
        content = "\n".join(each["text"] for each in content)
    if fields.get("isError"):  # Its text may be made from an exception's, so it is only logged.
        raise RuntimeError(f"The MCP server answered with an error: {content}")
    return content or fields.get("structuredContent", "")


def _accepts(tool: Tool, arguments: dict[str, Any]) -> bool:
    try:
        # A decorator may supply some of the wrapped function's arguments itself.
        inspect.signature(tool, follow_wrapped=False).bind(**arguments)
    except TypeError:
        return False
    except ValueError:  # Some built-ins have no signature.
        pass
    return True
