"""The worker's thread pool, in which a thread that serves a stream gives up its place."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any


class RequestThreads:
    """Runs at most `size` requests at a time, besides those that have stepped aside.

    Threads start as they are needed and end after `shutdown`, or after a stream. They are not
    daemons, since a thread that a view starts would then be one too.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._lock = threading.Lock()  # Guards the three below.
        self._members: set[threading.Thread] = set()
        self._aside: set[threading.Thread] = set()
        self._unfinished = 0  # Jobs that wait, or that run on a member.

    @property
    def streams(self) -> int:
        return len(self._aside)

    def submit(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            self._unfinished += 1
            self._jobs.put((future, partial(function, *args)))
            self._add_member_if_needed()
        return future

    def step_aside(self, limit: float) -> bool:
        """Stop counting the calling thread, unless `limit` threads have stepped aside already."""
        thread = threading.current_thread()
        with self._lock:
            if thread in self._members:
                if len(self._aside) >= limit:
                    return False
                self._members.remove(thread)
                self._aside.add(thread)
                self._unfinished -= 1
                self._add_member_if_needed()
        return True

    def shutdown(self, wait: bool = False) -> None:
        """Let the threads end once the jobs are done. It takes no lock, for a signal handler."""
        self._jobs.put(None)

    def _add_member_if_needed(self) -> None:
        if len(self._members) < min(self._size, self._unfinished):
            thread = threading.Thread(target=self._work, name="essessey-request", daemon=False)
            thread.start()
            self._members.add(thread)

    def _work(self) -> None:
        thread = threading.current_thread()
        while (job := self._jobs.get()) is not None:
            _run(*job)
            del job  # Or an idle thread would keep its last connection alive.
            with self._lock:
                if thread in self._aside:
                    self._aside.remove(thread)
                    return
                self._unfinished -= 1
        self._jobs.put(None)  # For the next thread.


def _run(future: Future[Any], work: Callable[[], Any]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)
