"""SSE bytes to events, by the WHATWG algorithm.

Time is linear in the input wherever the chunks are cut: a byte is scanned a fixed number of times,
and an unfinished line grows in place. Memory is one chunk plus one event.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, BinaryIO

from essessey_sync.core.event import Event
from essessey_sync.core.protocols import Closing, close_if_closable
from essessey_sync.errors import EventTooLarge

MAX_EVENT_BYTES = 16 * 1024 * 1024
_READ_SIZE = 64 * 1024
_BOM = b"\xef\xbb\xbf"
_MAX_RETRY_DIGITS = 18

# The shape that nearly every event has. Any other goes through `_take_line`.
# (Possessive groups would be a little faster, but they match wrongly before Python 3.11.5.)
_USUAL = r"(?:id: (.++)\n|)(?:event: (.*+)\n|)data: (.*+)\n\n"
_match_usual = re.compile(_USUAL).fullmatch
_find_usual_or_other = re.compile(_USUAL + r"|((?s:.*?)\n\n)").findall
_match_known_field = re.compile(rb"(?:data|event|id|retry|)(?::|$)").match


class SSESource(Closing):
    """The events of a binary file or an iterable of byte chunks, each as soon as it is whole.

    An event's `id` is the last one that the stream has set, or None before the first.
    `on_stray_line` is given each line that is neither a comment nor a known field.
    """

    def __init__(
        self,
        stream: BinaryIO | Iterable[bytes] | bytes,
        *,
        max_event_bytes: int = MAX_EVENT_BYTES,
        on_stray_line: Callable[[bytes], object] | None = None,
    ) -> None:
        self.retry: float | None = None
        self._stream = stream
        self._max_event_bytes = max_event_bytes
        self._on_stray_line = on_stray_line
        self._last_id: str | None = None
        # The event under way:
        self._id: str | None = None
        self._name = b""
        self._data = bytearray()
        self._line = bytearray()
        self._events = self._parse(_without_bom(_chunks(stream)))

    @property
    def last_event_id(self) -> str:
        """The resume point as of the last event given, or `""`."""
        return self._last_id or ""

    def __iter__(self) -> Iterator[Event]:
        return self._events

    def __next__(self) -> Event:
        return next(self._events)

    def close(self) -> None:
        """Close the stream."""
        if not self._events.gi_running:  # type: ignore[attr-defined]
            close_if_closable(self._events)
        close_if_closable(self._stream)

    def _parse(self, chunks: Iterator[bytes]) -> Iterator[Event]:
        fast_limit = self._max_event_bytes // 3  # Replacing a bad byte makes it three.
        after_cr = False
        between_events = True
        for chunk in chunks:
            if type(chunk) is not bytes:
                chunk = _as_bytes(chunk)
            if after_cr or 13 in chunk:
                if not chunk:
                    continue
                trimmed = chunk.removeprefix(b"\n") if after_cr else chunk
                after_cr = chunk.endswith(b"\r")
                chunk = trimmed.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if len(chunk) <= fast_limit and 0 not in chunk:
                if between_events and (usual := _match_usual(chunk.decode("utf-8", "replace"))):
                    id, name, data = usual.groups()
                    if id:
                        self._last_id = id
                    yield Event(name or "message", data.encode(), self._last_id)
                    continue
                if (stop := chunk.rfind(b"\n\n") + 2) > 1:
                    start = 0 if between_events else chunk.find(b"\n\n") + 2
                    yield from self._take_lines(chunk[:start])
                    whole, chunk = chunk[start:stop].decode("utf-8", "replace"), chunk[stop:]
                    for id, name, data, other in _find_usual_or_other(whole):
                        if other:
                            yield from self._take_lines(other.encode())
                            continue
                        if id:
                            self._last_id = id
                        yield Event(name or "message", data.encode(), self._last_id)
            yield from self._take_lines(chunk)
            between_events = not (self._line or self._data or self._name) and self._id is None
        if self._line and self._on_stray_line and not _match_known_field(self._line):
            self._on_stray_line(bytes(self._line))

    def _take_lines(self, text: bytes) -> Iterator[Event]:
        *lines, rest = text.split(b"\n")
        if lines and self._line:
            lines[0] = bytes(self._line + lines[0])
            self._line.clear()
        for line in lines:
            if line:
                self._take_line(line)
            elif (event := self._dispatch()) is not None:
                yield event
        self._line += rest
        self._check_size(len(self._line))

    def _take_line(self, line: bytes) -> None:
        self._check_size(len(line))
        field, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if field == b"data":
            self._data += value
            self._data.append(10)
        elif field == b"event":
            self._name = value
        elif field == b"id":
            if 0 not in value:
                self._id = value.decode(errors="replace")
        elif field == b"retry":
            if value.isdigit() and len(value := value.lstrip(b"0")) <= _MAX_RETRY_DIGITS:
                self.retry = int(value or b"0") / 1000
        elif field and self._on_stray_line:
            self._on_stray_line(line)

    def _dispatch(self) -> Event | None:
        if self._id is not None:
            self._last_id = self._id
        name, data = self._name, self._data
        self._id, self._name, self._data = None, b"", bytearray()
        if not data:
            return None
        text = data[:-1].decode(errors="replace")
        return Event(name.decode(errors="replace") or "message", text.encode(), self._last_id)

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


def _without_bom(chunks: Iterator[bytes]) -> Iterator[bytes]:
    def head() -> Iterator[bytes]:
        start = b""
        for chunk in chunks:
            start += _as_bytes(chunk)
            if not _BOM.startswith(start):
                break
        yield start.removeprefix(_BOM)

    return chain(head(), chunks)


def _as_bytes(chunk: Any) -> bytes:
    if not isinstance(chunk, bytes | bytearray | memoryview):
        raise TypeError(
            f"Expected SSE as bytes, and got {type(chunk).__name__}. "
            "Open a file with 'rb', and read a response as bytes, not as text or lines."
        )
    return bytes(chunk)
