"""How the library starts a thread, what the thread takes with it, and how it waits."""

import contextvars
import logging
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from essessey_sync.core.process import will_fork_unannounced

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.02
_FAILURE_PAUSE_SECONDS = 0.1

# By the start of their names, the variables that hold a request or what belongs to its thread.
_NEVER_CARRIED = (
    "flask.",
    "essessey_request",
    "asgiref.local",
    "thread_sensitive_context",
    "deadlock_context",
)


def start_thread(role: str, target: Callable[[], object]) -> threading.Thread:
    """Start a daemon: at exit, whoever owns the thread decides how long to wait for it."""
    _refuse_a_harmful_thread()
    thread = threading.Thread(target=target, name=f"essessey-{role}", daemon=True)
    thread.start()
    return thread


def _refuse_a_harmful_thread() -> None:
    if will_fork_unannounced():
        raise RuntimeError(
            "This needs a thread, and one that runs while uWSGI forks would crash its workers. "
            "Do it in a request instead of at import, or run uWSGI with --lazy-apps."
        )
    gevent = sys.modules.get("gevent.monkey")
    if gevent and gevent.is_module_patched("threading") and queue.SimpleQueue is not SimpleQueue:
        raise RuntimeError(
            "gevent patched the standard library after essessey_sync was imported, so a wait would "
            "block the whole process. Call gevent.monkey.patch_all() first, or drop --preload."
        )


def carried_variables() -> contextvars.Context:
    """Return a copy of the caller's context variables, for code that outlives its request."""
    carried = contextvars.Context()
    for variable, value in contextvars.copy_context().items():
        if not variable.name.startswith(_NEVER_CARRIED):
            carried.run(variable.set, value)
    return carried


def wait_for(condition: Callable[[], object], deadline: float) -> None:
    """Poll until `condition()` is true, or until `time.monotonic()` reaches `deadline`."""
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


class Service:
    """A thread that calls `step` again and again, for as long as `is_needed()`.

    `step` returns how long to wait before the next one. Make the service needed first,
    and then call `ensure_running`. It does not survive a fork.
    """

    def __init__(self, role: str, step: Callable[[], float], is_needed: Callable[[], bool]) -> None:
        self._role = role
        self._step = step
        self._is_needed = is_needed
        self._signals: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.Lock()  # Guards `_thread`.
        self._thread: threading.Thread | None = None

    def ensure_running(self) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = start_thread(self._role, self._loop)

    def wake(self) -> None:
        """Cut the wait short."""
        self._signals.put(None)

    def join(self, timeout: float) -> None:
        """Wait for the thread to end, once it is no longer needed."""
        self.wake()
        if (thread := self._thread) is not None:
            thread.join(timeout)

    def _loop(self) -> None:
        while True:
            try:
                pause = self._step()
            except Exception:
                logger.exception("The %s thread failed, and goes on.", self._role)
                pause = _FAILURE_PAUSE_SECONDS
            with suppress(Empty):
                self._signals.get(timeout=max(0, pause))
                while True:
                    self._signals.get_nowait()
            if not self._is_needed():
                with self._lock:
                    if not self._is_needed():
                        self._thread = None
                        return
