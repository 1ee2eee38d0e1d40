"""For the threads that serve many sockets, and do so in rounds when they are busy.

Waking a thread costs more than the work on a token, and work done back to back finds the
processor's caches warm.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress

_PAUSE_SECONDS_PER_STREAM = 0.001
_MAX_PAUSE_SECONDS = 0.010


def pause_after(streams: int) -> float:
    """Return how long to let work gather after a round in which this many streams had some.

    Below about a thousand tokens a second the pauses shrink to nothing, and above it they grow.
    """
    return min(streams * _PAUSE_SECONDS_PER_STREAM, _MAX_PAUSE_SECONDS) if streams > 1 else 0.0


class _ThisThread(threading.local):
    after_round: dict[Callable[[], object], None] | None = None
    """On a thread that publishes in rounds, what it is to call when the present one is over."""


this_thread = _ThisThread()


class Waker:
    """Ends a selector's wait from any thread."""

    def __init__(self) -> None:
        self._woken = False
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def fileno(self) -> int:
        return self._reader.fileno()

    def wake(self) -> None:
        if not self._woken:
            self._woken = True
            with suppress(BlockingIOError):
                self._writer.send(b"!")

    def reset(self) -> None:
        """Call this when it is readable, and only then look for what there is to do."""
        self._reader.recv(4096)
        self._woken = False
