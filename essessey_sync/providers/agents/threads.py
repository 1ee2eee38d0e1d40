"""The threads on which agent frameworks run sync tools.

They are pooled, so a Django connection that a tool opened there would stay open for good. Inside
`tool_threads`, each job runs in the turn's framework context, whose exit closes it.
"""

import asyncio
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from essessey_sync.core.process import PerProcess
from essessey_sync.message.publisher import Context

T = TypeVar("T")

_MAX_THREADS = 256
_context: ContextVar[Context] = ContextVar("essessey_tool_context", default=nullcontext)


class _ToolThreads(ThreadPoolExecutor):
    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        def run(context: AbstractContextManager[object]) -> T:
            with context:
                return job(*args, **kwargs)

        return super().submit(run, _context.get()())


_threads = PerProcess(lambda: _ToolThreads(_MAX_THREADS, "essessey-async"))


@contextmanager
def tool_threads(context: Context) -> Iterator[None]:
    """Enter this in a task of its own on the loop, before the agent starts."""
    _context.set(context)
    asyncio.get_running_loop().set_default_executor(_threads.get())  # For the Agents SDK.
    with ExitStack() as stack:
        agent = getattr(sys.modules.get("pydantic_ai"), "Agent", None)
        if hasattr(agent, "using_thread_executor"):
            stack.enter_context(agent.using_thread_executor(_threads.get()))  # type: ignore[union-attr]
        yield
