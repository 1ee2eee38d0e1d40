"""The events of a file or a pipe, which holds our stream or a provider's body."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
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
from essessey_sync.sse import SSESource

_READ_SIZE = 64 * 1024


def saved_events(file: BinaryIO) -> Iterable[Event]:
    """Return the events as they can be read. The first one tells whose format it is."""
    chunks = iter(partial(file.read, _READ_SIZE), b"")
    head: list[bytes] = []
    names = (_name(event) for event in SSESource(_recorded(chunks, head)))
    first = next((name for name in names if name != wire.PING), None)
    if first is None and not b"".join(head).lstrip().startswith((b"{", b"[")):
        raise UnsupportedFormat(
            "The input holds no Server-Sent Event. Expected UTF-8 text with 'data:' lines, "
            "and a blank line after each event."
        )
    body = chain(head, chunks)
    if first in wire.PROTOCOL_NAMES and first != wire.ERROR:
        return SSESource(chain(body, [b"\n\n"]))  # Editors drop the last blank line.
    return spawn(partial(_relay, body=body), stream_id="", message_id="")


def _recorded(chunks: Iterable[bytes], record: list[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        record.append(chunk)
        yield chunk
    yield b"\n\n"


def _name(event: Event) -> str:
    with suppress(*NOT_JSON, LookupError, TypeError):
        return str(event.json()["type"])
    return event.event


def _relay(pub: Publisher, body: Iterable[bytes]) -> None:
    """Whoever runs the command owns the body, so they are told what a client would not be."""
    try:
        relay(pub, body)
    except UnsupportedFormat as error:
        pub.cancel(ErrorInfo("unsupported_format", str(error)))
    except UpstreamError as error:
        said = encode(error.error).decode() if error.error else str(error)
        pub.cancel(ErrorInfo(error.code, said))
