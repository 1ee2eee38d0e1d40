"""Ending every hub of a process in good order."""

import atexit
import time
import weakref

from essessey_sync.core.process import PerProcess
from essessey_sync.hub.runtime import Runtime, wait_for

_LAST_BYTES_SECONDS = 0.5

_runtimes: PerProcess[weakref.WeakSet[Runtime]] = PerProcess(weakref.WeakSet)


def register(runtime: Runtime) -> None:
    _runtimes.get().add(runtime)
    # Anew each time, so that it runs before the exit hooks of what producers were set up to use.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def runtimes() -> list[Runtime]:
    return list(_runtimes.get().copy())


def _at_exit() -> None:
    started = time.monotonic()
    busy = [runtime for runtime in runtimes() if runtime.busy or runtime.keeper.writer.leases]
    for runtime in busy:
        runtime.close(started + runtime.settings.shutdown_grace)
    # Readers on daemon threads would otherwise die before they send the terminal event.
    wait_for(
        lambda: not any(runtime.readers.all() for runtime in busy),
        time.monotonic() + _LAST_BYTES_SECONDS,
    )
