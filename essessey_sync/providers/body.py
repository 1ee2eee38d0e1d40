"""A body's frames, as hosts send them and as people save them.

Beside SSE, that is: frames without their blank lines, one JSON object a line, one JSON document
(an error, or Gemini's array without `alt=sse`), and llama.cpp's `error:` field.
"""

import re
from collections.abc import Iterable, Iterator

import msgspec

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON
from essessey_sync.errors import EventTooLarge
from essessey_sync.providers.arguments import parse_json
from essessey_sync.sse.parser import STRAY, SSEParser

DONE = b"[DONE]"
_MAX_FRAME_BYTES = 64 * 1024 * 1024  # A generated image comes in one frame.
_has_brace = re.compile(rb"[{}]").search  # Other text, such as a banner, was never a frame.


def body_events(chunks: Iterable[bytes]) -> Iterator[Event]:
    """Yield one event for each frame. A frame that had no name is a `message`."""
    parser = BodyParser()
    for chunk in chunks:
        yield from parser.feed(chunk)
    yield from parser.end()


class BodyParser:
    """Takes a body's bytes as they are pushed. A damaged frame is given as it came."""

    def __init__(self) -> None:
        self._sse = SSEParser(_MAX_FRAME_BYTES, _is_whole)
        self._document = bytearray()  # Lines outside the framing, which may add up to JSON.

    @property
    def held_bytes(self) -> int:
        return len(self._document) + self._sse.held_bytes

    @property
    def is_between_frames(self) -> bool:
        return self._sse.is_between_events and not self._document

    def feed(self, chunk: bytes) -> list[Event]:
        """Return the frames that the next chunk completes."""
        frames: list[Event] = []
        for event in self._sse.parse((chunk,)):
            if event.event == STRAY:
                frames += self._take_stray(event.data)
                continue
            if self._document:
                frames += self._end_document()
            if 10 in event.data:
                frames += [Event(event.event, data, event.id) for data in _frames(event.data)]
            elif event.data or event.event == "error":
                frames.append(event)
        return frames

    def end(self) -> list[Event]:
        """Return what the end completes. Hosts and editors leave out the last blank line."""
        return [*self.feed(b"\n\n"), *self._end_document()]

    def _take_stray(self, line: bytes) -> Iterator[Event]:
        if line.startswith(b"error:"):
            yield from self._end_document()
            yield Event("error", line.removeprefix(b"error:").strip())
        elif not self._document.startswith(b"[") and _is_whole(line):
            yield from self._end_document()
            yield Event("message", line)
        elif self._document or _has_brace(line) or line.lstrip().startswith(b"["):
            self._document += line + b"\n"
            if len(self._document) > _MAX_FRAME_BYTES:
                raise EventTooLarge(f"A frame is over the limit of {_MAX_FRAME_BYTES} bytes.")

    def _end_document(self) -> Iterator[Event]:
        text, self._document = bytes(self._document), bytearray()
        if _has_brace(text):
            try:
                frames = list(map(bytes, msgspec.json.decode(text, type=list[msgspec.Raw])))
            except NOT_JSON:
                frames = _frames(text)
            yield from (Event("message", data) for data in frames)


def _is_whole(line: bytes) -> bool:
    """Whether a line is a frame by itself. An indented one belongs to a larger document."""
    if line.startswith(b"{"):
        return line.rstrip().endswith(b"}") and parse_json(line.decode()) is not None
    return line.rstrip() == DONE


def _frames(text: bytes) -> list[bytes]:
    """Several lines are one frame, unless they are whole frames that followed a damaged one."""
    lines = text.splitlines()
    if parse_json(text.decode()) is None and any(map(_is_whole, lines)):
        return lines
    return [text]
