"""Events to SSE bytes. Nothing that is framed can forge a field or an event."""

import math
import re
import threading
from typing import Protocol

from essessey_sync.core.event import Event

_split_lines = re.compile(rb"\r\n|\r|\n").split


def frame(event: Event) -> bytes:
    """Return one event. A payload's line breaks arrive as LF, as SSE has no way to send CR."""
    name, data, id = event.event, event.data, event.id
    if id is None:
        head = f"event: {name}\ndata: " if name else "data: "
        checked = name
    else:
        head = f"id: {id}\nevent: {name}\ndata: " if name else f"id: {id}\ndata: "
        checked = name + id
    if "\n" in checked or "\r" in checked or "\0" in checked:
        raise ValueError("An SSE event's name and id cannot hold CR, LF or NUL.")
    if 10 in data or 13 in data:  # As ints, these are found several times faster than as bytes.
        data = b"\ndata: ".join(_split_lines(data))
    return head.encode() + data + b"\n\n"


def frame_comment(text: str = "") -> bytes:
    """Return comment lines. No blank line follows, since some parsers take one for an event."""
    return b"".join(b": " + line + b"\n" for line in _split_lines(text.encode(errors="replace")))


def frame_retry(seconds: float) -> bytes:
    """Return the line that tells a client how long to wait before it reconnects."""
    if not 0 <= seconds < math.inf:
        raise ValueError(f"A retry time is a finite number of seconds from 0 up, not {seconds}.")
    return b"retry: %d\n" % round(seconds * 1000)


class BinaryFile(Protocol):
    def write(self, data: bytes, /) -> int | None: ...

    def flush(self) -> object: ...


class SSESink:
    """Writes each event to a binary file and flushes it."""

    def __init__(self, file: BinaryFile) -> None:
        self._file = file
        self._lock = threading.Lock()  # Keeps frames whole.

    def emit(self, event: Event) -> None:
        data = frame(event)
        with self._lock:
            written = self._file.write(data)
            while written is not None and written < len(data):  # An unbuffered file may do this.
                data = data[written:]
                written = self._file.write(data)
            self._file.flush()
