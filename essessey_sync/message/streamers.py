"""File-like writers that own one block each."""

import threading
from collections.abc import Callable
from contextlib import suppress

from essessey_sync.core.jsontext import mend_surrogates
from essessey_sync.core.protocols import Closing
from essessey_sync.errors import ProtocolError, TurnCancelled
from essessey_sync.message.block import Block, has_content
from essessey_sync.message.publisher import Publisher


class TextStreamer(Closing):
    """Writes one text block, opened by the first chunk. With `pub=None` it only accumulates."""

    def __init__(self, pub: Publisher | None) -> None:
        self._pub = pub
        self._lock = threading.RLock() if pub is None else pub.lock  # Guards the three below.
        self._block: Block | None = None
        self._parts: list[str] = []
        self.closed = False

    @property
    def text(self) -> str:
        """Everything that was published, or would have been."""
        with self._lock:
            return mend_surrogates("".join(self._parts))

    def write(self, chunk: str) -> int:
        self._require_open()
        if not has_content(chunk):
            return 0
        self._publish(chunk)
        return len(chunk)

    def flush(self) -> None:
        """Does nothing: a chunk is published as it is written."""

    def close(self) -> None:
        with self._lock:
            self.closed = True
            if self._block is not None:
                self._block.close()

    def _publish(self, chunk: str) -> None:
        with self._lock:
            if self._pub is not None:
                if self._block is None or self._block.closed:
                    self._block = self._open_block(self._pub)
                self._block.write_locked(chunk)
            self._parts.append(chunk)

    def _open_block(self, pub: Publisher) -> Block:
        return pub.open_block({"type": "text"})

    def _require_open(self) -> None:
        if self._pub is not None:
            self._pub.raise_if_cancelled()
        if self.closed:
            raise ProtocolError("The streamer is closed.")


class ThinkingStreamer(TextStreamer):
    """Writes thinking. Text or a tool call closes its block, and more thinking opens another."""

    def _open_block(self, pub: Publisher) -> Block:
        return pub.open_passing_thought()


class LineStreamer(TextStreamer):
    """Holds text back until a line is whole, and publishes `transform(line)`.

    `transform` gets the line without its ending, which is put back afterwards. It may return
    None to drop the line. The last partial line goes out on `close()` or when the turn finishes.
    """

    def __init__(
        self, pub: Publisher | None, transform: Callable[[str], str | None] | None = None
    ) -> None:
        super().__init__(pub)
        self._transform = transform or str
        # Guards `_partial`, and is held around `transform` to keep the lines in order.
        self._line_lock = threading.RLock()
        self._partial: list[str] = []
        self._withdraw = None if pub is None else pub.before_finish(self.close)

    def write(self, chunk: str) -> int:
        self._require_open()
        if not has_content(chunk):
            return 0
        *line_ends, rest = chunk.split("\n")
        with self._line_lock:
            for line_end in line_ends:
                self._partial.append(line_end)
                self._publish_line("\n")
            if rest:
                self._partial.append(rest)
        return len(chunk)

    def close(self) -> None:
        with self._line_lock:
            if self._withdraw is not None:
                self._withdraw()
                self._withdraw = None
            if self._partial:
                with suppress(TurnCancelled, ProtocolError):  # The turn is already over.
                    self._publish_line("")
            super().close()

    def _publish_line(self, ending: str) -> None:
        line = mend_surrogates("".join(self._partial))
        self._partial = []
        if ending and line.endswith("\r"):
            line, ending = line[:-1], "\r\n"
        transformed = self._transform(line)
        if transformed is not None and (text := transformed + ending):
            self._publish(text)
