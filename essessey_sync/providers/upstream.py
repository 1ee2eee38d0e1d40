"""From whatever the user holds to decoded payloads.

An SDK's stream is read through its HTTP response where possible. The SDKs hide `[DONE]`, which
is all that tells some hosts' finished answers from cut-off ones, and they give up at a bad frame.
"""

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from enum import Enum
from itertools import chain
from typing import Any

import msgspec

from essessey_sync.core.jsontext import NOT_JSON
from essessey_sync.core.protocols import close_if_closable
from essessey_sync.errors import PublicError, TurnCancelled, UnsupportedFormat, UpstreamError
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.body import body_events
from essessey_sync.providers.response_socket import ResponseSocket
from essessey_sync.providers.round_writer import parse_json
from essessey_sync.providers.translator import Json
from essessey_sync.sse.parser import file_chunks

logger = logging.getLogger(__name__)

_BYTES = (bytes, bytearray, memoryview)
# What SDK helpers add to each event. A snapshot repeats the whole answer so far.
_SDK_ADDITIONS = {"snapshot", "parsed", "sdk_http_response"}
_decode = msgspec.json.Decoder().decode

FINISHED_RESPONSE = (
    "relay() got a finished response, not a stream. Ask for one with stream=True, "
    "or with generate_content_stream() for Gemini."
)
_ACCEPTED = "Pass an SDK's stream, an iterable of dicts, or the body's chunks as bytes."


class NotAStream(UnsupportedFormat, TypeError):
    """`relay` was given something other than a synchronous stream."""


class Signal(Enum):
    """What a frame is, when it is not a payload."""

    DONE = "[DONE]"
    MALFORMED = "malformed"
    TORN = "the body ended in mid-frame"


class Upstream:
    """The frames of a provider's stream. `cleanup` closes it, whether or not it was read."""

    def __init__(self, pub: Publisher, upstream: Any, cleanup: ExitStack) -> None:
        self._pub = pub
        self._cleanup = cleanup
        self._connection: ResponseSocket | None = None
        self._body_ended = False
        self._items = self._open(upstream)

    def frames(self) -> Iterator[Json | Signal]:
        """Raises `UpstreamError` if reading fails."""
        try:
            items = iter(self._items)
            for first in items:
                rest = chain([first], items)
                if isinstance(first, _BYTES):
                    yield from self._body_frames(rest)
                else:
                    yield from self._object_frames(rest)
        except Exception as failure:
            self._pub.raise_if_cancelled()
            if isinstance(failure, NotAStream | PublicError | TurnCancelled | UpstreamError):
                raise
            error = getattr(failure, "body", None) or getattr(failure, "details", None)
            if isinstance(error, dict):
                error = error.get("error", error)
            message = f"Reading the provider's stream failed with {type(failure).__name__}."
            raise UpstreamError(message, error=error) from failure

    def release(self) -> None:
        """After the end marker, read the body's last bytes so that its connection is reused."""
        if self._connection is not None:
            self._connection.drain(self._items)

    def _open(self, upstream: Any) -> Iterable[Any]:
        _refuse_async(upstream)
        if isinstance(upstream, _BYTES):
            return [upstream]
        if isinstance(upstream, Mapping) or hasattr(upstream, "model_dump"):
            raise NotAStream(FINISHED_RESPONSE)
        if hasattr(upstream, "__enter__") and not _is_readable(upstream):
            self._pub.raise_if_cancelled()  # Entering sends the request.
            upstream = self._cleanup.enter_context(upstream)  # The manager from `.stream()`.
        if isinstance(upstream, str) or not _is_readable(upstream):
            raise NotAStream(f"relay() cannot read a {type(upstream).__name__}. {_ACCEPTED}")
        self._cleanup.callback(_close, upstream)
        items: Iterable[Any]
        if hasattr(upstream, "iter_bytes"):
            self._watch(getattr(upstream, "http_response", upstream))
            items = upstream.iter_bytes()
        elif hasattr(upstream, "iter_content"):
            items = upstream.iter_content(None)
        else:
            items = file_chunks(upstream) or self._open_iterable(upstream)
        return items

    def _open_iterable(self, upstream: Any) -> Iterable[Any]:
        stream = getattr(upstream, "_raw_stream", upstream)
        response = getattr(stream, "response", None)
        if hasattr(response, "iter_bytes"):
            self._watch(response)
            if _is_sdk_class(upstream) and _is_unread_sse(response):
                return self._read_body(response, replay=stream is not upstream)
        items: Iterator[Any] = iter(upstream)
        if items is not upstream:
            self._cleanup.callback(_close, items)
        return items

    def _read_body(self, response: Any, *, replay: bool) -> Iterator[bytes]:
        chunks: Iterator[bytes] = response.iter_bytes()
        if not replay:
            return chunks
        # Leave the body where httpx keeps one that was read, so that the helper's own
        # `get_final_message()` still works afterwards.
        body = bytearray()
        self._cleanup.callback(lambda: setattr(response, "_content", bytes(body)))

        def recorded() -> Iterator[bytes]:
            for chunk in chunks:
                body.extend(chunk)
                yield chunk

        return recorded()

    def _watch(self, response: Any) -> None:
        self._connection = self._cleanup.enter_context(ResponseSocket(response))
        self._cleanup.enter_context(self._pub.on_cancel(self._connection.interrupt))

    def _object_frames(self, items: Iterable[Any]) -> Iterator[Json | Signal]:
        for item in items:
            self._pub.raise_if_cancelled()
            if isinstance(item, Mapping):
                yield item if isinstance(item, dict) else dict(item)
            elif hasattr(item, "model_dump"):
                item = item.chunk if getattr(item, "type", None) == "chunk" else item
                yield item.model_dump(
                    by_alias=True, exclude_unset=True, exclude=_SDK_ADDITIONS, warnings=False
                )
            elif item == "[DONE]":
                yield Signal.DONE
            elif item is None:
                yield Signal.MALFORMED
            else:
                raise NotAStream(f"relay() got a stream of {type(item).__name__}. {_ACCEPTED}")

    def _body_frames(self, chunks: Iterable[bytes]) -> Iterator[Json | Signal]:
        for event in body_events(self._terminated(chunks)):
            try:
                payload = _decode(event.data)
            except NOT_JSON:
                payload = parse_json(event.data.decode())
            name = event.event
            if name == "error":
                has_error = isinstance(payload, dict) and payload.get("error")
                yield payload if has_error else {"error": payload or event.data.decode() or "error"}
            elif type(payload) is dict:
                if "type" not in payload and name != "message":
                    payload["type"] = name
                yield payload
            elif event.data.strip() == b"[DONE]":
                yield Signal.DONE
            elif event.data.strip() and name not in ("ping", "keepalive"):
                yield Signal.TORN if self._body_ended else Signal.MALFORMED

    def _terminated(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        pub = self._pub
        for chunk in chunks:
            if pub.cancelled:  # Checked here, since keep-alive comments make no frame.
                pub.raise_if_cancelled()
            yield chunk
        self._body_ended = True


def _close(upstream: object) -> None:
    try:
        close_if_closable(upstream)
    except Exception:  # How the round ended matters more.
        logger.warning("Closing the provider's stream failed.", exc_info=True)


def _refuse_async(upstream: object) -> None:
    def has(name: str) -> bool:
        return hasattr(type(upstream), name)

    if inspect.iscoroutine(upstream):
        upstream.close()
    if has("__await__") or (
        (has("__aiter__") or has("__aenter__")) and not (has("__iter__") or has("__enter__"))
    ):
        raise NotAStream(
            "relay() got an async stream. Pass one from the synchronous client, "
            "such as OpenAI() in place of AsyncOpenAI()."
        )


def _is_readable(upstream: object) -> bool:
    return any(hasattr(upstream, name) for name in ("__iter__", "iter_bytes", "read"))


def _is_sdk_class(upstream: object) -> bool:
    """False for a wrapper, such as a tracer's, which expects to see each chunk go by."""
    package, _, module = type(upstream).__module__.partition(".")
    return package in ("openai", "anthropic") or module.endswith("_streaming")


def _is_unread_sse(response: Any) -> bool:
    if "amazon.eventstream" in response.headers.get("content-type", ""):
        return False  # Bedrock's binary framing, which only its SDK decodes.
    return not response.is_stream_consumed or hasattr(response, "_content")
