"""Agent frameworks, whose one stream holds many rounds and their tools' results."""

from contextlib import AsyncExitStack
from typing import Any

from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.agents.openai_agents import OpenAIAgentsReader
from essessey_sync.providers.agents.pydantic_ai import PydanticAIReader
from essessey_sync.providers.agents.reader import AgentReader
from essessey_sync.providers.agents.threads import tool_threads

__all__ = [
    "AgentReader",
    "agent_events",
    "agent_reader",
    "agent_run",
    "opens_on_loop",
    "tool_threads",
]

_READERS: tuple[type[AgentReader], ...] = (PydanticAIReader, OpenAIAgentsReader)


def agent_reader(pub: Publisher, first: object) -> AgentReader | None:
    """Return a reader if a stream's first item is an agent's run, or one of its events."""
    return next(
        (kind(pub) for kind in _READERS if kind.is_run(first) or kind.is_event(first)), None
    )


def agent_run(upstream: Any) -> Any:
    """Return the framework's handle on the run that `upstream` is, or None."""
    frame = getattr(upstream, "ag_frame", None)
    if frame is not None and frame.f_code.co_name == "stream_events":
        upstream = frame.f_locals.get("self")  # Closing this generator would not stop its run.
    return upstream if any(kind.is_run(upstream) for kind in _READERS) else None


def agent_events(run: Any, cleanup: AsyncExitStack) -> Any:
    """Return the events of a run, which `cleanup` stops if it has not ended."""
    if not OpenAIAgentsReader.is_run(run):
        return run
    events = run.stream_events()
    cleanup.push_async_callback(events.aclose)
    cleanup.callback(lambda: run.is_complete or run.cancel())
    return events


def opens_on_loop(function: Any) -> bool:
    """Whether it calls `Runner.run_streamed`, a plain function that needs a running loop."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return code is not None and "run_streamed" in (code.co_name, *code.co_names)
