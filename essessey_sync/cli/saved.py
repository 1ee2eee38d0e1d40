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


def saved_events(file: BinaryIO) -> Iterable[Event]:
    """Return the events as they can be read."""
    chunks = iter(partial(file.read, _READ_SIZE), b"")
    head: list[bytes] = []
    is_ours = _is_ours(map(_named, body_events(_recorded(chunks, head))))
    body = chain(head, chunks)
    if is_ours:
        return map(_named, body_events(body))
    return spawn(partial(_relay, body=body), stream_id="", message_id="")


def _is_ours(frames: Iterable[Event]) -> bool:
    """Read up to the first frame that tells our wire from a provider's body."""
    has_json = False
    for frame in frames:
        if frame.event in wire.PROTOCOL_NAMES and frame.event != wire.PING:
            return frame.event != wire.ERROR
        if fields := _fields(frame):
            has_json = True
            if not fields.keys() <= {"type", "data", "key"}:  # Not a ping or an app's event.
                return False
    if not has_json:
        raise UnsupportedFormat(
            "The input holds no Server-Sent Event with a JSON object, and no JSON lines. "
            "Expected UTF-8 text with 'data:' lines, or with one JSON object on each line."
        )
    return False


def _recorded(chunks: Iterable[bytes], record: list[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        record.append(chunk)
        yield chunk


def _named(frame: Event) -> Event:
    """Give a frame that has no name, such as a JSON line, the `type` of its payload."""
    name = frame.event.strip()
    if name == "message" and isinstance(kind := _fields(frame).get("type"), str):
        name = kind
    return Event(name, frame.data, frame.id)


def _fields(frame: Event) -> dict[str, object]:
    try:
        payload = frame.json()
    except NOT_JSON:
        return {}
    return payload if isinstance(payload, dict) else {}


def _relay(pub: Publisher, body: Iterable[bytes]) -> None:
    """Whoever runs the command owns the body, so they are told what a client would not be."""
    try:
        relay(pub, body)
    except UnsupportedFormat as error:
        pub.cancel(ErrorInfo("unsupported_format", str(error)))
    except UpstreamError as error:
        said = encode(error.error).decode() if error.error else str(error)
        pub.cancel(ErrorInfo(error.code, said))
