"""The one thread that reads every plain upstream, so that a token wakes no producer.

A producer lends it the body and sleeps. It gets the body back at the end, and for a large frame,
which would take long. A round reads a bounded amount of each stream, and the rest of a flood waits
in its socket: waking its producer would only add to the load of a process that has fallen behind.
"""

import logging
import math
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, Protocol

from essessey_sync.core.process import PerProcess
from essessey_sync.core.rounds import Waker, pause_after, this_thread
from essessey_sync.core.threads import start_thread
from essessey_sync.providers.plain_body import PlainBody
from essessey_sync.providers.shortcuts import Shortcut

logger = logging.getLogger(__name__)

_MAX_FRAME_BYTES = 64 * 1024
_MAX_UNWRITTEN_TURNS = 64  # In a long round, the first turns' readers do not wait for the last.
_CHECK_SECONDS = 1.0  # How soon it notices a socket that was closed, of which no selector tells.
_FAILURE_PAUSE_SECONDS = 0.1

OnCancel = Callable[[Callable[[], object]], AbstractContextManager[None]]
"""`Publisher.on_cancel`, which raises once the turn has been stopped."""


class Reader(Protocol):
    """Where a body's bytes go. It must not block or run user code."""

    def feed(self, item: bytes, /) -> bool:
        """Return whether the answer is over."""

    def held_bytes(self) -> int:
        """Return how many of the bytes wait for the end of their frame."""

    def shortcut(self) -> Shortcut | None:
        """Return what may be given bytes in place of `feed`, until that is next called."""


class _Loan:
    __slots__ = (
        "body",
        "failure",
        "has_ended",
        "heard_at",
        "is_back",
        "patience",
        "reader",
        "shortcut",
        "unfed",
    )

    def __init__(self, body: PlainBody, reader: Reader) -> None:
        self.body = body
        self.reader = reader
        self.shortcut = reader.shortcut()
        self.patience = math.inf if body.timeout is None else body.timeout
        self.heard_at = 0.0
        # What it comes back with:
        self.is_back = threading.Event()
        self.unfed = b""
        self.has_ended = False
        self.failure: BaseException | None = None


class ReadingThread:
    """The first plain upstream starts it. Nothing stops it, and a forked child starts its own."""

    def __init__(self) -> None:
        # Not `selectors`, whose own work would be a twentieth of a token's cost.
        self._poller: Any = select.epoll() if hasattr(select, "epoll") else select.poll()
        self._waker = Waker()
        self._poller.register(self._waker, select.POLLIN)
        self._arrivals: deque[_Loan] = deque()
        self._recalled: deque[_Loan] = deque()
        # The thread's own:
        self._loans: dict[int, _Loan] = {}  # By descriptor.
        self._next_check = math.inf
        self._after_round: dict[Callable[[], object], None] = {}
        start_thread("upstreams", self._loop)

    def read(self, body: PlainBody, reader: Reader, on_cancel: OnCancel) -> bool:
        """Feed all of `body`, and return whether the answer ended before the body did."""
        data = body.read_first()
        while not (data and reader.feed(data)):
            if body.is_over:
                return False
            if (ready := body.read(is_repeat=True)) is not None:
                data = ready
                continue
            loan = self._lend(_Loan(body, reader), on_cancel)
            if loan.failure is not None:
                raise loan.failure
            if loan.has_ended:
                break
            data = loan.unfed
        return True

    def _lend(self, loan: _Loan, on_cancel: OnCancel) -> _Loan:
        try:
            self._arrivals.append(loan)
            self._waker.wake()
            with on_cancel(partial(self._recall, loan)):
                loan.is_back.wait()
        except BaseException:  # A stop, or on a main thread a signal's exception at any moment.
            self._recall(loan)
            loan.is_back.wait()
            raise
        return loan

    def _recall(self, loan: _Loan) -> None:
        self._recalled.append(loan)
        self._waker.wake()

    def _loop(self) -> None:
        this_thread.after_round = self._after_round
        while True:
            try:
                next_round = self._read_round()
                self._write_to_readers()
                if (pause := next_round - time.monotonic()) > 0:
                    time.sleep(pause)
            except Exception:
                logger.exception("The thread that reads upstreams failed, and goes on.")
                time.sleep(_FAILURE_PAUSE_SECONDS)

    def _read_round(self) -> float:
        """Wait for bytes, read them, and return when the next round may begin."""
        ready = self._poll(max(0.0, self._next_check - time.monotonic()) if self._loans else -1)
        now = time.monotonic()
        streams = self._read_each(ready, now)
        # The second look finds the streams that have more than one TLS record waiting.
        streams += self._read_each(self._poll(0), now)
        self._take_requests(now)
        if now >= self._next_check:
            self._check_silent_ones(now)
        return now + pause_after(streams)

    def _poll(self, seconds: float) -> list[tuple[int, int]]:
        """Return all that are ready, where epoll would by default stop at 1,023.

        They come in a fixed order, or a stream could be first in one round and last in the next.
        """
        if type(self._poller).__name__ == "epoll":
            return sorted(self._poller.poll(seconds, len(self._loans) + 1))
        return sorted(self._poller.poll(seconds * 1000 if seconds >= 0 else None))

    def _write_to_readers(self) -> None:
        calls = list(self._after_round)
        self._after_round.clear()
        for call in calls:
            call()

    def _read_each(self, ready: list[tuple[int, int]], now: float) -> int:
        """Returns how many of the streams are new to this round."""
        loans, after_round, streams = self._loans, self._after_round, 0
        for descriptor, _ in ready:
            if (loan := loans.get(descriptor)) is None:
                if descriptor == self._waker.fileno():
                    self._waker.reset()
            elif loan.heard_at != now:
                loan.heard_at = now
                streams += 1
                self._read_one(loan, False)
            elif not loan.body.is_dense:  # That one was read dry.
                self._read_one(loan, True)
            if len(after_round) >= _MAX_UNWRITTEN_TURNS:
                self._write_to_readers()
        return streams

    def _read_one(self, loan: _Loan, is_repeat: bool) -> None:
        body = loan.body
        try:
            data = body.read(is_repeat)
            if data is None:
                return
            if not (body.is_over or body.may_hide_more or len(data) > _MAX_FRAME_BYTES):
                if loan.shortcut is not None:
                    data = loan.shortcut.take(data)
                if not data:
                    return
                reader = loan.reader
                if reader.held_bytes() + len(data) <= _MAX_FRAME_BYTES:
                    loan.has_ended, data = reader.feed(data), b""
                    if not loan.has_ended:
                        loan.shortcut = reader.shortcut()
                        return
            loan.unfed = data
        except BaseException as failure:
            loan.failure = failure
        self._give_back(loan)

    def _take_requests(self, now: float) -> None:
        recalled = [self._recalled.popleft() for _ in range(len(self._recalled))]
        while self._arrivals:
            loan = self._arrivals.popleft()
            descriptor = loan.body.descriptor
            if (stale := self._loans.get(descriptor)) is not None:  # Somebody closed its socket.
                self._give_back(stale)
            self._loans[descriptor], loan.heard_at = loan, now
            self._next_check = min(self._next_check, now + min(loan.patience, _CHECK_SECONDS))
            try:
                self._poller.register(descriptor, select.POLLIN)
            except (OSError, ValueError) as failure:
                loan.body.break_off(failure)
                self._give_back(loan)
        for loan in recalled:
            self._give_back(loan)

    def _check_silent_ones(self, now: float) -> None:
        self._next_check = now + _CHECK_SECONDS
        for loan in list(self._loans.values()):
            if (deadline := loan.heard_at + loan.patience) <= now:
                loan.body.time_out()
                self._give_back(loan)
            elif now - loan.heard_at >= _CHECK_SECONDS and loan.body.is_closed():
                self._give_back(loan)
            else:
                self._next_check = min(self._next_check, deadline)

    def _give_back(self, loan: _Loan) -> None:
        if self._loans.get(descriptor := loan.body.descriptor) is loan:
            del self._loans[descriptor]
            with suppress(KeyError, OSError, ValueError):  # It was refused, or has been closed.
                self._poller.unregister(descriptor)
        loan.is_back.set()


_shared = PerProcess(ReadingThread)


def reading_thread() -> ReadingThread | None:
    """Return it, unless there is no thread to be had or no `poll()`, as on Windows."""
    if hasattr(select, "poll"):
        with suppress(RuntimeError, OSError):
            return _shared.get()
    return None
