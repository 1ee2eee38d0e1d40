"""Running the tools that a round asked for."""

import contextvars
import inspect
import logging
from collections import deque
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from copy import deepcopy
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from essessey_sync.core.pooling import release_before_waiting
from essessey_sync.core.threads import start_thread
from essessey_sync.errors import ConfigurationError, PublicError, TurnCancelled
from essessey_sync.message.parsed import CallState, ParsedStream, ToolCall
from essessey_sync.message.publisher import Publisher
from essessey_sync.message.wire import content_of
from essessey_sync.providers.call_policy import BAD_ARGUMENTS, CallPolicy, NeedsApproval, Tool

logger = logging.getLogger(__name__)

TOOL_FAILED = "The tool failed."

_current_call: contextvars.ContextVar[ToolCall] = contextvars.ContextVar("essessey_tool_call")


class _Result(NamedTuple):
    call_id: str
    text: str
    is_error: bool


_Job = Callable[[], _Result]


def run_tools(
    pub: Publisher,
    round: ParsedStream,
    tools: Mapping[str, Tool],
    *,
    needs_approval: NeedsApproval = (),
    on_client: Collection[str] = (),
    max_parallel: int = 16,
) -> bool:
    """Run the round's calls as `tools[name](**arguments)`, and publish each result as it comes.

    Calls that `needs_approval` or `on_client` name are left pending. Returns whether the model
    should be asked again. A cancel raises `TurnCancelled` at once: calls that have not started
    never do, async ones are cancelled, and the rest finish unheard.
    """
    _check(round, tools, max_parallel)
    policy = CallPolicy(tools, needs_approval, on_client)
    pub.raise_if_cancelled()
    if round.status not in ("completed", "streaming"):
        return False
    if round.stop_reason != "tool_use" and "ready" not in round.call_states.values():
        return round.stop_reason == "pause_turn"
    runnable = {call.id for call in round.runnable_tool_calls}
    states: dict[str, CallState] = {}
    jobs: deque[_Job] = deque()
    for call in round.tool_calls:
        if not pub.has_tool_call(call.id):
            raise ConfigurationError("The round is not of this turn. Pass what relay() returned.")
        state = pub.call_state(call.id)
        if pub.has_tool_result(call.id) or state not in (None, "ready"):
            continue
        if refusal := (policy.refusal(call) if call.id in runnable else BAD_ARGUMENTS):
            pub.tool_result(call.id, refusal, is_error=True)
            continue
        states[call.id] = policy.next_state(call, is_approved=state == "ready")
        if states[call.id] == "running":
            jobs.append(_prepare(pub, call, tools[call.name]))
    if states:
        _run_round(pub, states, jobs, max_parallel)
    return bool(round.tool_calls) and not pub.has_pending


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
    return content_of(value, "A tool's result")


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


def _run_round(
    pub: Publisher, states: dict[str, CallState], jobs: deque[_Job], max_parallel: int
) -> None:
    guard = pub.tool_guard
    with guard.round() as may_start:
        if may_start or not jobs:
            pub.mark_calls(states)
        else:  # The process is stopping, and the one that takes over will run them.
            pub.mark_calls({id: "ready" if s == "running" else s for id, s in states.items()})
            guard.hand_over()
        if jobs:
            guard.store_calls()
            if pub.eager:
                _run_here(pub, jobs)
            else:
                release_before_waiting()
                _run_all(pub, jobs, max_parallel)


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
    outcome: _Result | BaseException | None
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
        outcome = None  # An exception's traceback refers to this frame, and so to the whole turn.


def _prepare(pub: Publisher, call: ToolCall, tool: Tool) -> _Job:
    """Take the producer's variables and framework context now, for the thread of the tool."""
    return partial(contextvars.copy_context().run, _run, pub, call, tool, pub.context())


def _run(
    pub: Publisher, call: ToolCall, tool: Tool, context: AbstractContextManager[object]
) -> _Result:
    counted = pub.tool_guard.tool()
    try:
        with counted, context:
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
