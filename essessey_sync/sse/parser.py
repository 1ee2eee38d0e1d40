"""SSE bytes to events, by the WHATWG algorithm.

Time is linear in the input wherever the chunks are cut: a byte is scanned a fixed number of times,
and an unfinished line grows in place. Memory is one chunk plus one event.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, BinaryIO

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import Closing, close_if_closable
from essessey_sync.errors import EventTooLarge

MAX_EVENT_BYTES = 16 * 1024 * 1024
_READ_SIZE = 64 * 1024
_BOM = b"\xef\xbb\xbf"
_MAX_RETRY_DIGITS = 18
_FIELDS = frozenset({b"data", b"event", b"id", b"retry"})

# The shape that nearly every event has. Any other goes through `_take_lines`.
# (Possessive groups would be a little faster, but they match wrongly before Python 3.11.5.)
_USUAL = r"(?:id: (.++)\n|)(?:event: (.*+)\n|)data: (.*+)\n\n"
_match_usual = re.compile(_USUAL).fullmatch
_find_usual_or_other = re.compile(_USUAL + r"|((?s:.*?)\n\n)").findall

STRAY = ""
"""The name of the event that a lenient parser makes of a line that is not SSE."""


class SSESource(Closing):
    """The events of a binary file or an iterable of byte chunks, each as soon as it is whole.

    An event's `id` is the last one that the stream has set, or None before the first.
    """

    def __init__(
        self, stream: BinaryIO | Iterable[bytes] | bytes, *, max_event_bytes: int = MAX_EVENT_BYTES
    ) -> None:
        self._stream = stream
        self._parser = SSEParser(max_event_bytes)
        self._events = self._parser.parse(_chunks(stream))

    @property
    def last_event_id(self) -> str:
        """The resume point as of the last event given, or `""`."""
        return self._parser.last_id or ""

    @property
    def retry(self) -> float | None:
        """The delay before a reconnect that the stream last asked for, in seconds."""
        return self._parser.retry

    def __iter__(self) -> Iterator[Event]:
        return self._events

    def __next__(self) -> Event:
        return next(self._events)

    def close(self) -> None:
        """Close the stream."""
        if not self._events.gi_running:  # type: ignore[attr-defined]
            close_if_closable(self._events)
        close_if_closable(self._stream)


class SSEParser:
    """Takes a stream's bytes as they are pushed, and does no I/O.

    `is_whole` makes it lenient, for bodies that bend the format. It says whether one line of data
    is a whole event's, and the next event may then start with no blank line. A lenient parser also
    gives events that have only a name, and gives each line that is not SSE as a `STRAY` event.
    """

    def __init__(
        self,
        max_event_bytes: int = MAX_EVENT_BYTES,
        is_whole: Callable[[bytes], bool] | None = None,
    ) -> None:
        self.retry: float | None = None
        self.last_id: str | None = None
        self._max_event_bytes = max_event_bytes
        self._fast_limit = max_event_bytes // 3  # Replacing a bad byte makes it three.
        self._is_whole = is_whole
        self._head: bytes | None = b""  # The first bytes, for as long as they may be a BOM.
        self._after_cr = False
        self._between_events = True
        # The event under way:
        self._id: str | None = None
        self._name = b""
        self._data = bytearray()
        self._untested_data: bytes | None = None  # Its only data line, until `is_whole` sees it.
        self._line = bytearray()

    @property
    def held_bytes(self) -> int:
        """How much there is of an event that is not whole yet."""
        return len(self._line) + len(self._data)

    @property
    def is_between_events(self) -> bool:
        """Whether a whole event that came next could be left out with no effect on the others."""
        return self._between_events and self._head is None and not self._after_cr

    def parse(self, chunks: Iterable[bytes]) -> Iterator[Event]:
        """Yield the events that the next chunks complete. Exhaust this before the next call."""
        for chunk in chunks:
            if type(chunk) is not bytes or self._head is not None or self._after_cr or 13 in chunk:
                chunk = self._normalise(_as_bytes(chunk))
            if len(chunk) <= self._fast_limit and 0 not in chunk:
                if self._between_events and (
                    usual := _match_usual(chunk.decode("utf-8", "replace"))
                ):
                    id, name, data = usual.groups()
                    if id:
                        self.last_id = id
                    yield Event(name or "message", data.encode(), self.last_id)
                    continue
                if (stop := chunk.rfind(b"\n\n") + 2) > 1:
                    start = 0 if self._between_events else chunk.find(b"\n\n") + 2
                    yield from self._take_lines(chunk[:start])
                    whole, chunk = chunk[start:stop].decode("utf-8", "replace"), chunk[stop:]
                    for id, name, data, other in _find_usual_or_other(whole):
                        if other:
                            yield from self._take_lines(other.encode())
                            continue
                        if id:
                            self.last_id = id
                        yield Event(name or "message", data.encode(), self.last_id)
            yield from self._take_lines(chunk)
            self._between_events = not (self._line or self._data or self._name) and self._id is None

    def _normalise(self, chunk: bytes) -> bytes:
        """Drop the stream's BOM, and end every line with LF."""
        if self._head is not None:
            chunk = self._head + chunk
            if _BOM.startswith(chunk):
                self._head = chunk
                return b""
            self._head, chunk = None, chunk.removeprefix(_BOM)
        if not chunk:
            return chunk
        trimmed = chunk.removeprefix(b"\n") if self._after_cr else chunk
        self._after_cr = chunk.endswith(b"\r")
        return trimmed.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _take_lines(self, text: bytes) -> Iterator[Event]:
        *lines, rest = text.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line + lines[0])
            self._line.clear()
        for line in lines:
            field, _, value = line.partition(b":")
            ends_event = not line or (self._is_whole and self._starts_next_event(field))
            if ends_event and (event := self._dispatch()) is not None:
                yield event
            self._check_size(len(line))
            if field in _FIELDS:
                self._take_field(field, value.removeprefix(b" "))
            elif field and self._is_whole:
                yield Event(STRAY, line.decode(errors="replace").encode(), self.last_id)
        self._line += rest
        self._check_size(len(self._line))

    def _starts_next_event(self, field: bytes) -> bool:
        if not self._data or field in (b"", b"retry"):
            return False
        if field == b"event":
            return bool(self._name)
        if field == b"id":
            return self._id is not None
        data, self._untested_data = self._untested_data, None
        return bool(data and self._is_whole and self._is_whole(data))

    def _take_field(self, field: bytes, value: bytes) -> None:
        if field == b"data":
            self._untested_data = None if self._data else value
            self._data += value
            self._data.append(10)
        elif field == b"event":
            self._name = value
        elif field == b"id":
            if 0 not in value:
                self._id = value.decode(errors="replace")
        elif value.isdigit() and len(value := value.lstrip(b"0")) <= _MAX_RETRY_DIGITS:
            self.retry = int(value or b"0") / 1000

    def _dispatch(self) -> Event | None:
        if self._id is not None:
            self.last_id = self._id
        name, data = self._name, self._data
        self._id, self._name, self._data = None, b"", bytearray()
        if not (data or (name and self._is_whole)):
            return None
        text = data[:-1].decode(errors="replace")
        return Event(name.decode(errors="replace") or "message", text.encode(), self.last_id)

    def _check_size(self, line_length: int) -> None:
        if len(self._data) + line_length > self._max_event_bytes:
            raise EventTooLarge(
                f"An SSE event is over the limit of {self._max_event_bytes} bytes. "
                "Raise max_event_bytes if that is expected."
            )


def _chunks(stream: Any) -> Iterator[bytes]:
    if isinstance(stream, bytes | bytearray | memoryview | str):
        return iter([_as_bytes(stream)])
    return file_chunks(stream) or iter(stream)


def file_chunks(file: object) -> Iterator[bytes] | None:
    """Return a binary file's bytes as they come, or None if it is not a file."""
    # A buffered file's `read` would wait until it has the whole size.
    read = getattr(file, "read1", None) or getattr(file, "read", None)
    return iter(partial(read, _READ_SIZE), b"") if read else None


def _as_bytes(chunk: Any) -> bytes:
    if not isinstance(chunk, bytes | bytearray | memoryview):
        raise TypeError(
            f"Expected SSE as bytes, and got {type(chunk).__name__}. "
            "Open a file with 'rb', and read a response as bytes, not as text or lines."
        )
    return bytes(chunk)
