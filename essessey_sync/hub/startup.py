"""Waking every hub when a worker starts, so that a turn's debts do not wait for a request."""

import logging
import weakref
from collections.abc import Callable

logger = logging.getLogger(__name__)

_hooks: list[weakref.WeakMethod[Callable[[], object]]] = []


def on_worker_start(method: Callable[[], object]) -> None:
    """Remember a bound method, for as long as its object lives."""
    _hooks.append(weakref.WeakMethod(method, _hooks.remove))


def start_worker() -> None:
    """A server calls this in each worker, once the application is loaded."""
    for hook in _hooks:  # A hook may import the application's hubs, which add theirs.
        try:
            if (method := hook()) is not None:
                method()
        except Exception:
            logger.exception("A hub could not be started. Its first request will say why.")
