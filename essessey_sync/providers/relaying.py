"""One round: read the upstream, translate it, and say truthfully how it ended."""

import logging
import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import msgspec

from essessey_sync.errors import ProtocolError, TurnCancelled, UnsupportedFormat, UpstreamError
from essessey_sync.message import wire
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.formats import FORMATS, detect_format, format_named
from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.translator import Json, Translator
from essessey_sync.providers.upstream import Signal, Upstream

logger = logging.getLogger(__name__)

_MAX_UNRECOGNISED = 16
_LOGGED_SKIPS = 10
_is_code = re.compile(r"[\w.:-]{1,64}", re.ASCII).fullmatch


class Round(ParsedStream, frozen=True, kw_only=True):
    """One answer of the model, with the provider's own finish reason and id for it."""

    provider_stop: str | None = None
    provider_id: str = ""
    format: str = ""


def relay(pub: Publisher, upstream: object, *, format: str | None = None) -> Round:
    """Publish one answer of the model as it arrives, close `upstream`, and leave the turn open.

    `upstream` is an SDK's sync stream, an iterable of dicts, or the raw body as byte chunks or a
    binary file. Raises `UpstreamError` if it reports an error or is cut off.
    """
    if not isinstance(pub, Publisher):
        raise TypeError(f"relay() takes the publisher first, and got {type(pub).__name__}.")
    reading = _Reading(pub, format)
    try:
        with ExitStack() as cleanup:
            source = Upstream(pub, upstream, cleanup)
            if format is not None:
                format_named(format)
            pub.start()
            reading.read(source.frames())
            round = reading.finish()
            source.release()
            return round
    except Exception as failure:
        if not isinstance(failure, TurnCancelled):
            pub.raise_if_cancelled()
            with suppress(Exception):  # The sink may be what failed, and the first cause matters.
                reading.writer.abandon()
        if isinstance(failure, UpstreamError):
            failure.partial = reading.round(status="failed", error=wire.public_error(failure))
        raise


class _Reading:
    def __init__(self, pub: Publisher, format: str | None) -> None:
        self.writer = RoundWriter(pub)
        self._expected = format
        self._translator: Translator | None = None
        self._unrecognised = 0
        self._skipped = 0
        self._done = False
        self._torn = False

    def read(self, frames: Iterable[Json | Signal]) -> None:
        translator = None
        for frame in frames:
            if not isinstance(frame, dict):
                if frame is Signal.DONE:
                    self._done = True
                    return
                self._torn = frame is Signal.TORN
                self._skip()
                continue
            if translator := translator or self._detect(frame):
                try:
                    translator.feed(frame)
                except UnsupportedFormat:
                    raise
                except (LookupError, TypeError, AttributeError, ProtocolError):
                    self._skip()
                if translator.error is not None:
                    raise _reported(translator.error)
            if "error" in frame or "message" in frame:
                _raise_if_error(frame)
            if translator and translator.ended:
                return

    def finish(self) -> Round:
        self.writer.pub.raise_if_cancelled()
        translator = self._translator
        if translator is None:
            if self._unrecognised:
                raise self._unknown_format()
            raise UpstreamError("The provider's stream ended before its first chunk.")
        if not translator.finished(done=self._done, torn=self._torn):
            raise UpstreamError("The provider's stream was cut off before the answer had finished.")
        stop_reason = translator.conclude()
        if stop_reason == wire.CUT_OFF:
            raise _reported({"type": translator.provider_stop})
        stop_reason = self.writer.finish(stop_reason, translator.stop_sequence)
        return self.round(
            status="completed", stop_reason=stop_reason, stop_sequence=translator.stop_sequence
        )

    def round(self, **ending: Any) -> Round:
        writer, translator = self.writer, self._translator
        fields = msgspec.structs.asdict(writer.pub.snapshot(writer.indexes))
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

    def _detect(self, payload: Json) -> Translator | None:
        name = detect_format(payload)
        if name is None:
            if payload.get("type") not in ("ping", "keepalive"):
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
        self.writer.pub.start()  # Raises if it is the turn that is at fault: it has ended.
        self._skipped += 1
        self.writer.lose_frame()
        if self._skipped <= _LOGGED_SKIPS:
            logger.warning("Skipped a malformed frame of the provider's stream.")


def _raise_if_error(payload: Json) -> None:
    if payload.get("error") or "error" in (payload.get("type"), payload.get("object")):
        raise _reported(payload.get("error") or payload)


def _reported(error: object) -> UpstreamError:
    """Name only the error's codes, since its message may quote the prompt or the answer."""
    fields = error if isinstance(error, dict) else {}
    values = (str(fields.get(key) or "") for key in ("type", "code", "status"))
    codes = ", ".join(dict.fromkeys(filter(_is_code, values))) or "no code"
    message = f"The provider reported an error ({codes}). The whole of it is in `.error`."
    return UpstreamError(message, error=error)
