"""One round: translate what is pushed, and say truthfully how it ended. It does no I/O."""

import logging
from typing import Any

import msgspec

from essessey_sync.errors import EventTooLarge, UnsupportedFormat, UpstreamError
from essessey_sync.message import wire
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.body import BodyParser
from essessey_sync.providers.failures import CUT_SHORT, FINISHED_RESPONSE, NotAStream, reported
from essessey_sync.providers.fields import MalformedFrame
from essessey_sync.providers.formats import FORMATS, detect_format, format_named
from essessey_sync.providers.payloads import KEEP_ALIVES, Signal, from_frame, from_object
from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.shortcuts import Shortcut
from essessey_sync.providers.translator import Json, Translator

logger = logging.getLogger(__name__)

_BYTES = (bytes, bytearray, memoryview)
_MAX_UNRECOGNISED = 16
_MAX_MISSES = 16  # Then the host's frames are taken to be unusual, and no shortcut is tried.
_LOGGED_SKIPS = 10


class Round(ParsedStream, frozen=True, kw_only=True):
    """One answer of the model, with the provider's own finish reason and id for it.

    For an agent it is all the answers of the run, and `result` is the framework's own result.
    """

    provider_stop: str | None = None
    provider_id: str = ""
    format: str = ""
    result: Any = None

    def to_dict(self) -> dict[str, Any]:
        return ParsedStream.to_dict(msgspec.structs.replace(self, result=None))


class RoundReader:
    """Call `feed` until it returns True or the upstream ends, and then `finish`.

    If either raises, or the upstream does, call `abandon`. One thread uses it at a time.
    """

    __slots__ = (
        "_body",
        "_done",
        "_ended",
        "_expected",
        "_misses",
        "_pub",
        "_skipped",
        "_translator",
        "_unrecognised",
        "shortcut",
        "writer",
    )

    def __init__(self, pub: Publisher, format: str | None = None) -> None:
        self.writer = RoundWriter(pub)
        self._pub = pub
        self._expected = format
        self._body = BodyParser()
        self._translator: Translator | None = None
        self.shortcut: Shortcut | None = None
        self._misses = 0  # How many shortcuts in a row took nothing.
        self._unrecognised = 0
        self._skipped = 0
        self._ended = False  # An end marker came.
        self._done = False  # That marker was `[DONE]`.

    def feed(self, item: Any) -> bool:
        """Take the body's next bytes, or one decoded chunk. Returns whether the answer is over."""
        if (shortcut := self.shortcut) is not None and type(item) is bytes:
            if not (item := shortcut.take(item)):
                return False
            self._misses = 0 if shortcut.was_used else self._misses + 1
        self.shortcut = None
        self._pub.raise_if_cancelled()  # Keep-alives publish nothing, so nothing else would raise.
        if not isinstance(item, _BYTES):
            self._take(from_object(item))
            return self._ended
        try:
            frames = self._body.feed(item)  # type: ignore[arg-type]
        except EventTooLarge as error:
            raise UpstreamError("A frame of the provider's stream is too large.") from error
        for frame in frames:
            self._take(from_frame(frame))
            if self._ended:
                return True
        if self._translator and self._misses < _MAX_MISSES and self._body.is_between_frames:
            self.shortcut = self._translator.shortcut()
        return self._ended

    def held_bytes(self) -> int:
        return self._body.held_bytes

    def finish(self) -> Round:
        """End the round. Raises `UpstreamError` if the answer is not whole."""
        self._pub.raise_if_cancelled()
        skipped_before_end = self._skipped
        for frame in self._body.end():
            if not self._ended:
                self._take(from_frame(frame))
        translator = self._translator
        if translator is None:
            if self._unrecognised:
                raise self._unknown_format()
            raise UpstreamError("The provider's stream ended before its first chunk.")
        if not translator.finished(done=self._done, torn=self._skipped > skipped_before_end):
            raise UpstreamError(CUT_SHORT)
        stop_reason = translator.conclude()
        if stop_reason == wire.CUT_OFF:
            raise reported({"type": translator.provider_stop})
        if self._skipped:  # So that no reader, and no saved message, takes the answer for whole.
            self._pub.event(wire.FRAMES_SKIPPED, self._skipped)
        stop_reason = self.writer.finish(stop_reason, translator.stop_sequence)
        return self.round(
            status="completed", stop_reason=stop_reason, stop_sequence=translator.stop_sequence
        )

    def abandon(self) -> None:
        """End the round as failed."""
        self.writer.abandon()

    def round(self, **ending: Any) -> Round:
        """Return the round so far, with these fields."""
        writer, translator = self.writer, self._translator
        fields = msgspec.structs.asdict(self._pub.snapshot(writer.indexes))
        fields |= {"stop_reason": None, "usage": writer.usage or None, "skipped": self._skipped}
        if ending.get("stop_reason") != "tool_use":
            fields["runnable_blocks"] = []
        if translator is not None:
            fields |= {
                "provider_stop": translator.provider_stop,
                "provider_id": translator.provider_id,
                "model": translator.model or fields["model"],
            }
        return Round(**fields | ending, format=writer.format)

    def _take(self, payload: Json | Signal) -> None:
        if not isinstance(payload, dict):
            if payload is Signal.DONE:
                self._ended = self._done = True
            elif payload is not Signal.EMPTY:
                self._unrecognised += payload is Signal.PLAIN_TEXT
                self._skip()
            return
        if translator := self._translator or self._detect(payload):
            try:
                translator.feed(payload)
            except MalformedFrame:
                self._skip()
            if translator.error is not None:
                raise reported(translator.error)
            self._ended = translator.ended
        if "error" in payload or "message" in payload:
            _raise_if_error(payload)

    def _detect(self, payload: Json) -> Translator | None:
        name = detect_format(payload)
        if name is None:
            if "usage" in payload and payload.keys() & {"content", "output"}:
                _raise_if_error(payload)
                raise NotAStream(FINISHED_RESPONSE)
            if payload.get("type") not in KEEP_ALIVES:
                self._unrecognised += 1
            if self._unrecognised > _MAX_UNRECOGNISED:
                raise self._unknown_format()
            return None
        if self._expected not in (None, name):
            raise UnsupportedFormat(f"The stream's format is {name!r}, not {self._expected!r}.")
        self.writer.format = name
        self._translator = format_named(name).translator(self.writer)
        return self._translator

    def _unknown_format(self) -> UnsupportedFormat:
        tried = self._expected or ", ".join(FORMATS)
        return UnsupportedFormat(f"The stream's first chunks fit none of these formats: {tried}.")

    def _skip(self) -> None:
        self._skipped += 1
        self.writer.lose_frame()
        if self._skipped <= _LOGGED_SKIPS:
            logger.warning("Skipped a malformed frame of the provider's stream.")


def _raise_if_error(payload: Json) -> None:
    if payload.get("error") or "error" in (payload.get("type"), payload.get("object")):
        raise reported(payload.get("error") or payload)
