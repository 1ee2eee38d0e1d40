"""A log's events as the bytes that readers are sent."""

import logging
import zlib

from essessey_sync.core.event import Event
from essessey_sync.core.packed_list import PAGE_ITEMS, PackedList, compress
from essessey_sync.core.protocols import Encoder
from essessey_sync.errors import CannotResume

logger = logging.getLogger(__name__)

_MAX_KEPT_BYTES = 16 * 1024  # Of one page, or one read. Tokens come to less.

Frames = tuple[bytes, int]
"""Joined frames, and the position after the last."""


def make_frames(
    events: PackedList[Event], encode: Encoder, start: int, stop: int, max_bytes: int
) -> Frames:
    """Stop after the frame that passes `max_bytes`, or before one that cannot be made."""
    frames: list[bytes] = []
    try:
        if stop - start == 1:
            return encode(events[start]), stop
        for event in events.walk(start, stop):
            frames.append(frame := encode(event))
            if (max_bytes := max_bytes - len(frame)) <= 0:
                break
    except Exception as failure:
        if not frames:
            logger.exception("An event could not be encoded, so a reader stops there.")
            raise CannotResume("The turn has an event that cannot be encoded.") from failure
    return b"".join(frames), start + len(frames)


class SharedFrames:
    """Keeps what several readers ask for. Threads that race only repeat each other's work."""

    __slots__ = ("_events", "_last", "_pages")

    def __init__(self, events: PackedList[Event]) -> None:
        self._events = events
        self._last: tuple[object, Frames] = None, (b"", 0)  # Live readers all ask for the same.
        self._pages: dict[tuple[Encoder, int], bytes] = {}  # Compressed, for those who come late.

    def read(self, encode: Encoder, start: int, stop: int, max_bytes: int) -> Frames:
        """Like `make_frames`, but it may pass `max_bytes` by a small page."""
        asked = encode, start, stop
        last_asked, found = self._last
        if last_asked != asked:
            found = self._join_pages(encode, start, stop, max_bytes)
            if found[1] == stop and len(found[0]) <= _MAX_KEPT_BYTES:
                self._last = asked, found
        return found

    def _join_pages(self, encode: Encoder, start: int, stop: int, max_bytes: int) -> Frames:
        parts: list[bytes] = []
        while start < stop and max_bytes > 0:
            edge = start - start % PAGE_ITEMS + PAGE_ITEMS
            if edge <= stop and (page := self._pages.get((encode, start))):
                data, reached = zlib.decompress(page), edge
            else:
                try:
                    data, reached = make_frames(
                        self._events, encode, start, min(edge, stop), max_bytes
                    )
                except CannotResume:
                    if not parts:
                        raise
                    break
                if reached - start == PAGE_ITEMS and len(data) <= _MAX_KEPT_BYTES:
                    self._pages[encode, start] = compress(data)
            parts.append(data)
            start, max_bytes = reached, max_bytes - len(data)
        return b"".join(parts), start
