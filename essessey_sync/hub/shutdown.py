"""Ending every turn of a process in good order."""

import asyncio
import atexit
import signal
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from essessey_sync.core.process import PerProcess
from essessey_sync.core.threads import start_thread, wait_for
from essessey_sync.hub import failures
from essessey_sync.hub.runtime import Runtime
from essessey_sync.message.spawn import running_publishers

_LEAST_SECONDS_TO_CLOSE = 10.0  # Where nobody has set a limit.
_LAST_BYTES_SECONDS = 0.5
_TOOL_SECONDS = 5.0  # With less time left than this, a new tool would risk being cut off.

# Not a WeakSet, which one thread cannot list while another adds to it.
_runtimes: PerProcess[set[weakref.ref[Runtime]]] = PerProcess(set)


def register(runtime: Runtime) -> None:
    references = _runtimes.get()
    references.add(weakref.ref(runtime, references.discard))
    # Anew each time, so that it runs before the exit hooks of what producers were set up to use.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def close(runtime: Runtime, grace_until: float) -> None:
    """Close a hub where there is no limit on how long its callbacks may take."""
    runtime.close(grace_until, max(runtime.seconds_to_close(), _LEAST_SECONDS_TO_CLOSE))


def drain(
    seconds: float, has_requests: Callable[[], bool], has_streams: Callable[[], bool]
) -> None:
    """For a worker that will be killed after `seconds`: let its turns finish, or end them in time.

    The turns get all of the time but what their callbacks are likely to need, and at least half.
    """
    deadline = time.monotonic() + seconds - min(0.5, seconds / 10)

    def is_over() -> bool:
        runtimes = _all_runtimes()
        for runtime in runtimes:
            runtime.prepare_to_close()
        if not (has_requests() or has_streams() or any(each.is_busy for each in runtimes)):
            return True
        needed = max((each.seconds_to_close() for each in runtimes), default=1.0)
        spare = deadline - time.monotonic() - min(needed, seconds / 2)
        if spare < min(_TOOL_SECONDS, seconds / 4):
            for runtime in runtimes:
                runtime.start_no_more_tools()
        return spare < 0

    wait_for(is_over, deadline)
    end_all(deadline - time.monotonic(), has_streams)


def end_all(seconds: float, has_streams: Callable[[], bool]) -> None:
    """End every turn with a `shutdown` error. Each hub and each spawn has the whole time."""
    deadline = time.monotonic() + seconds
    for_hubs = seconds - min(_LAST_BYTES_SECONDS, seconds / 4)
    steps = [partial(_close_with_readers, runtime, for_hubs) for runtime in _all_runtimes()]
    steps += [partial(pub.cancel, failures.SHUTDOWN) for pub in running_publishers()]
    threads = [start_thread("closer", step) for step in steps]
    wait_for(lambda: not any(thread.is_alive() for thread in threads), deadline)
    wait_for(lambda: not has_streams(), min(deadline, time.monotonic() + _LAST_BYTES_SECONDS))


def close_before_uvicorn_dies() -> None:
    """After its graceful stop uvicorn kills its own process, so that no exit hook would run."""
    server: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    if type(server).__module__.startswith("uvicorn") and "shutdown" not in vars(server):
        stop_serving = server.shutdown

        async def shutdown(*args: object, **kwargs: object) -> None:
            await stop_serving(*args, **kwargs)
            await asyncio.to_thread(_at_exit)

        server.shutdown = shutdown


def _all_runtimes() -> list[Runtime]:
    return [runtime for reference in _runtimes.get().copy() if (runtime := reference())]


def _close_with_readers(runtime: Runtime, seconds: float) -> None:
    runtime.close(time.monotonic(), seconds)
    runtime.readers.release_waiting()  # Python waits for request threads as it exits.


def _at_exit() -> None:
    started = time.monotonic()
    busy = [runtime for runtime in _all_runtimes() if runtime.is_busy or runtime.owes_the_store]
    for runtime in busy:
        close(runtime, started + runtime.settings.shutdown_grace)
    # Readers on daemon threads would otherwise die before they send the terminal event.
    wait_for(
        lambda: not any(runtime.readers.all() for runtime in busy),
        time.monotonic() + _LAST_BYTES_SECONDS,
    )
