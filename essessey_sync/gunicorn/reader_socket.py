"""One taken-over socket, and its reader's place in the turn."""

import logging
import math
import socket
from contextlib import suppress
from time import monotonic

from essessey_sync.core.protocols import Encoder
from essessey_sync.errors import CannotResume
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.sse.response import HEARTBEAT

logger = logging.getLogger(__name__)

# With one more event or a few tokens, the most that a stalled reader holds.
_CHUNK_BYTES = 64 * 1024
_KERNEL_BYTES = 128 * 1024  # Unsent. By default the kernel takes megabytes for each socket.
_MAX_RECEIVED_BYTES = 16 * 1024 * 1024  # Of a request body that the view did not read.

LIVE = "live"  # It has had everything, and gets each event as it comes.
BEHIND = "behind"  # It gets a chunk from the pump whenever its socket has room.
DONE = "done"  # Nothing more will be written.


class ReaderSocket:
    """An event stream, and the base of a WebSocket.

    No method blocks or raises. Once it is in an audience, that audience's lock guards it.
    """

    __slots__ = (
        "__weakref__",
        "_chunked",
        "_ending",
        "_received",
        "_unsent",
        "cursor",
        "encode",
        "log",
        "socket",
        "state",
        "waiting_since",
    )

    def __init__(
        self, fd: int, chunked: bool, cursor: Cursor, log: TurnLog, encode: Encoder
    ) -> None:
        self.socket = socket.socket(fileno=fd)
        self.socket.setblocking(False)
        with suppress(OSError, AttributeError):  # Only TCP has it, and not everywhere.
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_BYTES)
        self.cursor = cursor
        self.log = log
        self.encode = encode
        self.state = LIVE
        self.waiting_since = 0.0  # Unless it is live: when it last made progress.
        self._chunked = chunked
        self._unsent = b""
        self._ending = False  # `_unsent` holds the response's last bytes.
        self._received = 0

    @property
    def heartbeat(self) -> float:
        return self.cursor.settings.heartbeat

    @property
    def stall_timeout(self) -> float:
        return self.cursor.settings.stall_timeout

    @property
    def due(self) -> float:
        """When to call `tick`."""
        return math.inf

    def begin(self) -> None:
        """Send the first bytes at once, because proxies hold the headers until a body comes."""
        self.write(self.log.events.length, HEARTBEAT)

    def tick(self, now: float) -> None:
        """An event stream has no timer of its own."""

    def write(self, length: int, filler: bytes = b"") -> bool:
        """Send one chunk of what is ready, or else `filler`. Returns whether there was one.

        It is behind afterwards unless its socket has taken the log's first `length` events.
        """
        cursor = self.cursor
        data = leftover = self._unsent
        try:
            if not leftover:
                data = cursor.take_ready(self.encode, _CHUNK_BYTES) or filler
                if data and self._chunked:
                    data = b"%x\r\n%b\r\n" % (len(data), data)
                if cursor.log is None:
                    data += self._last_bytes()
            self._unsent = data[self.socket.send(data) :] if data else b""
        except BlockingIOError:
            self._unsent = data
            if leftover:
                return True
        except Exception as error:
            self._on_failure(error)
        # After a leftover it looks at the cursor again, which may have been closed meanwhile.
        if self._unsent or self._ending or leftover or (cursor.position < length and cursor.log):
            self.state = DONE if self._ending and not self._unsent else BEHIND
            self.waiting_since = monotonic()
        else:
            self.state = LIVE
        return bool(data)

    def read(self) -> bool:
        """Returns False if the client has left, or sends without end."""
        try:
            data = self.socket.recv(_CHUNK_BYTES)
        except BlockingIOError:
            return True
        except OSError:
            return False
        return bool(data) and self._on_input(data)

    def hang_up(self) -> None:
        """End the response, which `close` would not do while a forked child has the descriptor."""
        self.cursor.close()
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self.hang_up()
        with suppress(OSError):
            self.socket.close()

    def _on_input(self, data: bytes) -> bool:
        self._received += len(data)
        return self._received <= _MAX_RECEIVED_BYTES

    def _last_bytes(self) -> bytes:
        """The cursor has closed."""
        self._ending = True
        return b"0\r\n\r\n" if self._chunked else b""

    def _on_failure(self, error: Exception) -> None:
        if not isinstance(error, OSError | CannotResume):
            logger.error("A stream of turn %s failed.", self.log.turn_id, exc_info=error)
        self._ending, self._unsent = True, b""
