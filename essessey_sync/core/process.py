"""State that must not cross a fork."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class PerProcess(Generic[T]):
    """Holds what `make()` returns: made at first use, and made anew in a forked child."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._forget()
        _instances.add(self)

    def _forget(self) -> None:
        self._lock = threading.Lock()  # Makes sure that `make` runs once.
        self._value: T | None = None

    def get(self) -> T:
        if self._value is None:
            with self._lock:
                if self._value is None:
                    self._value = self._make()
        return self._value

    def peek(self) -> T | None:
        """Return the value only if this process has made it."""
        return self._value


_instances: weakref.WeakSet[PerProcess[Any]] = weakref.WeakSet()
_inherited: list[object] = []


def _after_fork() -> None:
    for instance in _instances:
        # Kept alive, because a finalizer could close or write to what the parent still uses.
        _inherited.append(instance.peek())
        instance._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
