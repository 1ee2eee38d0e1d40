"""State that must not cross a fork."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Holds what `make()` returns: made at first use, and made anew in a forked child.

    It goes by the process's id, because uWSGI forks without calling Python's fork hooks.
    """

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._locks: dict[int, threading.Lock] = {}  # Each makes sure that `make` runs once.
        # A parent's stays here, because its finalizer could close or write to what is still in use.
        self._values: dict[int, T] = {}

    def get(self) -> T:
        pid = os.getpid()
        if pid not in self._values:
            with self._locks.setdefault(pid, threading.Lock()):
                if pid not in self._values:
                    self._values[pid] = self._make()
        return self._values[pid]

    def peek(self) -> T | None:
        """Return the value only if this process has made it."""
        return self._values.get(os.getpid())


def will_fork_unannounced() -> bool:
    """Whether this is the uWSGI process that loads the application and then forks the workers.

    Python is not told of those forks, so a thread or an open file from before can ruin a worker.
    """
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "numproc") or "py-call-uwsgi-fork-hooks" in uwsgi.opt:
        return False
    if master := uwsgi.masterpid():
        return bool(master == os.getpid())
    return bool(uwsgi.worker_id() == 0 and uwsgi.numproc > 1)
