"""An event as the text of one frame. The payload is spliced in and cut out, byte for byte."""

import msgspec

from essessey_sync.core.event import Event
from essessey_sync.errors import TransportError


class _Envelope(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    id: str | None = None
    event: str
    data: msgspec.Raw


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(_Envelope).decode
_scan = msgspec.json.Decoder(msgspec.Raw).decode  # Checks the syntax and builds nothing.


def wrap(event: Event) -> str:
    """Refuses a payload that is not one JSON value, as it could forge the envelope's fields."""
    try:
        return _encode(_Envelope(id=event.id, event=event.event, data=_scan(event.data))).decode()
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise ValueError("An event's data must be JSON to travel over a WebSocket.") from None


def unwrap(frame: str | bytes) -> Event:
    try:
        envelope = _decode(frame)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise TransportError(
            f'Expected a WebSocket frame like {{"event":…,"data":…}}: {error}'
        ) from None
    return Event(envelope.event, bytes(envelope.data), envelope.id)
