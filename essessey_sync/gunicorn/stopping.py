"""What a worker does with its turns and readers once it is told to stop."""

import time
from collections.abc import Callable
from functools import partial

from essessey_sync.core.threads import start_thread
from essessey_sync.hub import shutdown, verdicts
from essessey_sync.hub.runtime import Runtime
from essessey_sync.message.spawn import running_publishers

_POLL_SECONDS = 0.05


class Stopping:
    """Every wait calls `notify`, or the arbiter would kill the worker at `--timeout`."""

    def __init__(self, notify: Callable[[], None], held: Callable[[], int]) -> None:
        self._notify = notify
        self._held = held

    def gracefully(self, seconds: float, requests_over: Callable[[], bool]) -> None:
        def is_idle() -> bool:
            runtimes = shutdown.runtimes()
            for runtime in runtimes:
                runtime.readers.release_followers()
            return requests_over() and not (self._held() or any(r.busy for r in runtimes))

        last_steps = min(3.0, seconds / 3)  # Before the arbiter's SIGKILL.
        self._wait(is_idle, time.monotonic() + seconds - last_steps)
        self.at_once(last_steps * 0.8)

    def at_once(self, seconds: float) -> None:
        """End every turn with a `shutdown` error. Each hub and spawn has the whole time."""
        deadline = time.monotonic() + seconds
        steps = [partial(_close, runtime, seconds * 0.75) for runtime in shutdown.runtimes()]
        steps += [partial(pub.cancel, verdicts.SHUTDOWN) for pub in running_publishers()]
        threads = [start_thread("stop", step) for step in steps]
        self._wait(lambda: not (self._held() or any(t.is_alive() for t in threads)), deadline)

    def _wait(self, condition: Callable[[], bool], deadline: float) -> None:
        while not condition() and time.monotonic() < deadline:
            self._notify()
            time.sleep(_POLL_SECONDS)


def _close(runtime: Runtime, seconds: float) -> None:
    runtime.close(time.monotonic(), ending_seconds=seconds)
    # Python waits for request threads as it exits, so none may wait for another process's turn.
    for cursor in runtime.readers.all():
        if not cursor.taken_over and (log := cursor.log) is not None and not log.ended:
            cursor.close()
