"""The thread that tells a process's turns the time."""

import time
from collections.abc import Callable

from essessey_sync.core.threads import Service
from essessey_sync.hub.run import Run

_INTERVAL_SECONDS = 0.1


def timer_service(runs: dict[str, Run], is_needed: Callable[[], bool]) -> Service:
    """It touches neither the store nor user code, so nothing can make a deadline late."""

    def step() -> float:
        now = time.monotonic()
        for run in runs.copy().values():
            run.on_timer(now)
        return _INTERVAL_SECONDS

    return Service("timers", step, is_needed)
