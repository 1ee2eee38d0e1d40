"""Ending every hub of a process in good order."""

import atexit
import time
import weakref

from essessey_sync.core.process import PerProcess
from essessey_sync.hub.runtime import Runtime, wait_for

_LAST_BYTES_SECONDS = 0.5

# Not a WeakSet, which one thread cannot list while another adds to it.
_runtimes: PerProcess[set[weakref.ref[Runtime]]] = PerProcess(set)


def register(runtime: Runtime) -> None:
    references = _runtimes.get()
    references.add(weakref.ref(runtime, references.discard))
    # Anew each time, so that it runs before the exit hooks of what producers were set up to use.
    atexit.unregister(_at_exit)
    atexit.register(_at_exit)


def runtimes() -> list[Runtime]:
    return [runtime for reference in _runtimes.get().copy() if (runtime := reference())]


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
