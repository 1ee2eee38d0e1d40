"""Giving a pooled database connection back before a long wait."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class _ThisThread(threading.local):
    release: Callable[[], None] | None = None


_this_thread = _ThisThread()


@contextmanager
def releasing_with(release: Callable[[], None] | None) -> Iterator[None]:
    """Within the `with`, have `release_before_waiting` call `release` on this thread."""
    outer, _this_thread.release = _this_thread.release, release
    try:
        yield
    finally:
        _this_thread.release = outer


def release_before_waiting() -> None:
    """This thread is about to wait for a model or for tools, which can take minutes."""
    if _this_thread.release is not None:
        _this_thread.release()
