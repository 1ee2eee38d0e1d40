"""Waiting on conditions instead of sleeping."""

import threading
import time
from concurrent.futures import Future


def wait_until(condition, timeout=20.0, interval=0.01):
    """Return the first true value of `condition()`, or fail."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {timeout} s: {condition}"
        time.sleep(interval)
    return value


def in_thread(function, *args, **kwargs):
    """Run `function` on a daemon thread, and return its Future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
