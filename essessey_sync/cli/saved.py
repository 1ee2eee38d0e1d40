"""The events of a file or a pipe, which holds our stream or a provider's body."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import BinaryIO

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON, encode
from essessey_sync.errors import UnsupportedFormat, UpstreamError
from essessey_sync.message import wire
from essessey_sync.message.parsed import ErrorInfo
from essessey_sync.message.publisher import Publisher
from essessey_sync.message.spawn import spawn
from essessey_sync.providers import relay
from essessey_sync.providers.body import body_events

_READ_SIZE = 64 * 1024
_UNNAMED = "message"


def saved_events(file: BinaryIO) -> Iterable[Event]:
    """Return the events as they can be read. The first one tells whose format it is."""
    chunks = iter(partial(file.read, _READ_SIZE), b"")
    head: list[bytes] = []
    frames = map(_named, body_events(_recorded(chunks, head)))
    first = next(
        (frame.event for frame in frames if frame.event not in (wire.PING, _UNNAMED)), None
    )
    if first is None:
        raise UnsupportedFormat(
            "The input holds no Server-Sent Event and no JSON object. "
            "Expected UTF-8 text with 'data:' lines, or with one JSON object on each line."
        )
    body = chain(head, chunks)
    if first in wire.PROTOCOL_NAMES and first != wire.ERROR:
        return map(_named, body_events(body))
    return spawn(partial(_relay, body=body), stream_id="", message_id="")


def _recorded(chunks: Iterable[bytes], record: list[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        record.append(chunk)
        yield chunk


def _named(frame: Event) -> Event:
    """Give a frame that has no name, such as a JSON line, the `type` of its payload.

    Only one that is not JSON stays unnamed.
    """
    if frame.event != _UNNAMED:
        return frame
    try:
        payload = frame.json()
    except NOT_JSON:
        return frame
    name = payload.get("type") if isinstance(payload, dict) else None
    return Event(name if isinstance(name, str) else "untyped", frame.data, frame.id)


def _relay(pub: Publisher, body: Iterable[bytes]) -> None:
    """Whoever runs the command owns the body, so they are told what a client would not be."""
    try:
        relay(pub, body)
    except UnsupportedFormat as error:
        pub.cancel(ErrorInfo("unsupported_format", str(error)))
    except UpstreamError as error:
        said = encode(error.error).decode() if error.error else str(error)
        pub.cancel(ErrorInfo(error.code, said))
