"""From a body's frame or an SDK's object to the plain dict that a translator takes."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import msgspec

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON, check_depth, may_be_too_deep
from essessey_sync.providers.arguments import parse_json
from essessey_sync.providers.body import DONE
from essessey_sync.providers.failures import NotAStream
from essessey_sync.providers.translator import Json

KEEP_ALIVES = ("ping", "keepalive")
# What SDK helpers add to each event. A snapshot repeats the whole answer so far.
_SDK_ADDITIONS = {"snapshot", "parsed", "sdk_http_response"}
_decode = msgspec.json.Decoder().decode


class Signal(Enum):
    """What a frame is, when it is not a payload."""

    DONE = "the end marker"
    EMPTY = "nothing to read"
    MALFORMED = "damaged JSON, or nested too deeply"
    PLAIN_TEXT = "not JSON at all"


def from_frame(frame: Event) -> Json | Signal:
    name, data = frame.event, frame.data
    try:
        payload = _decode(data)
    except NOT_JSON:
        payload = parse_json(data.decode())
    if may_be_too_deep(data):
        try:
            check_depth(payload)
        except ValueError:
            payload = None
    if name == "error":
        if isinstance(payload, dict) and payload.get("error"):
            return payload
        return {"error": payload or data.decode() or "error"}
    if type(payload) is dict:
        if "type" not in payload and name != "message":
            payload["type"] = name
        return payload
    if data.strip() == DONE:
        return Signal.DONE
    if name in KEEP_ALIVES or not data.strip():
        return Signal.EMPTY
    return Signal.MALFORMED if b"{" in data else Signal.PLAIN_TEXT


def from_object(item: Any) -> Json | Signal:
    if isinstance(item, Mapping):
        return _plain(item if isinstance(item, dict) else dict(item))
    if hasattr(item, "model_dump"):
        item = item.chunk if getattr(item, "type", None) == "chunk" else item
        return _plain(
            item.model_dump(
                by_alias=True, exclude_unset=True, exclude=_SDK_ADDITIONS, warnings=False
            )
        )
    if item is None:
        return Signal.MALFORMED
    if item == DONE.decode():
        return Signal.DONE
    raise NotAStream.naming(f"a stream of {type(item).__name__}")


def _plain(fields: Json) -> Json | Signal:
    """Give what the body held. An SDK's `bytes` become base64 again, which can be sent in parts."""
    try:
        payload: Json = msgspec.to_builtins(fields, enc_hook=_as_fields)
        check_depth(payload)
    except (RecursionError, TypeError, ValueError):
        return Signal.MALFORMED
    return payload


def _as_fields(value: Any) -> object:
    if hasattr(value, "model_dump"):
        return value.model_dump(warnings=False)
    return dict(value) if isinstance(value, Mapping) else str(value)
