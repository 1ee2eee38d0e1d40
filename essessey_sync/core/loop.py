"""The process's one event loop, on which the application's async code runs.

An async client's pooled connections belong to the loop that first used them, so a loop for each
turn would break a client that turns share. The first `submit` starts the loop's daemon thread.
Nothing stops it, and a forked child starts its own.
"""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from essessey_sync.core.process import PerProcess
from essessey_sync.core.threads import start_thread

logger = logging.getLogger(__name__)

T = TypeVar("T")

# Every turn's `asyncio.to_thread` and DNS look-ups share these. With asyncio's own limit, a few
# more than the cores, a handful of slow tools would stall all other turns.
_MAX_THREADS = 256

job_context: ContextVar[Callable[[], AbstractContextManager[object]]] = ContextVar(
    "essessey_job_context", default=nullcontext
)
"""What a task's jobs on the loop's threads run inside.

The threads are pooled, so a Django connection that a job opened would otherwise stay open for good.
"""


class _Threads(ThreadPoolExecutor):
    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        def run(context: AbstractContextManager[object]) -> T:
            with context:
                return job(*args, **kwargs)

        return super().submit(run, job_context.get()())


class _Loop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.threads = _Threads(_MAX_THREADS, "essessey-async")
        self.loop.set_default_executor(self.threads)
        self._tasks: set[asyncio.Task[Any] | None] = set()  # A loop holds its tasks only weakly.
        self.thread_id: int | None = None
        start_thread("loop", self._run)

    async def wait_for(self, awaitable: Awaitable[T]) -> T:
        task = asyncio.current_task()
        self._tasks.add(task)
        try:
            return await awaitable
        finally:
            self._tasks.discard(task)

    def _run(self) -> None:
        self.thread_id = threading.get_ident()
        while True:
            try:
                self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt):  # asyncio lets these out of a task.
                logger.warning("Async code tried to exit. The event loop goes on for the others.")


_shared = PerProcess(_Loop)


def submit(awaitable: Awaitable[T]) -> Future[T]:
    """Start `awaitable` as a task, in a copy of the caller's context variables, and return at once.

    Cancelling the future cancels the task. The future does not wait for the task's cleanup.
    """
    if not inspect.isawaitable(awaitable):
        raise TypeError(
            f"Expected an awaitable, such as `fetch()` of an `async def fetch`, "
            f"and got {type(awaitable).__name__}."
        )
    shared = _shared.get()
    return asyncio.run_coroutine_threadsafe(shared.wait_for(awaitable), shared.loop)


def threads() -> ThreadPoolExecutor:
    """Return the loop's default executor."""
    return _shared.get().threads


def require_off_loop() -> None:
    """Raise if this is the loop's own thread, where waiting for the loop would never end."""
    shared = _shared.peek()
    # Not `get_running_loop`, which under gevent gives the loop to every greenlet.
    if shared is not None and shared.thread_id == threading.get_ident():
        raise RuntimeError(
            "This call waits for the event loop, and was made from async code on that loop. "
            "Use `await` there, or move the call to a thread with `asyncio.to_thread`."
        )


def discard(awaitable: object) -> None:
    """Drop what will not be run, without Python's warning that it was never awaited."""
    if inspect.iscoroutine(awaitable):
        awaitable.close()
