"""How a chunk holds its events: as MessagePack, which is compressed later."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from essessey_sync.core.event import Event

MERGE_BYTES = 512 * 1024
"""How much of a log to merge into one chunk. More would hardly compress better."""

# A compressed chunk is this byte, which MessagePack never uses, its plain size, and zlib's output.
_COMPRESSED = b"\xc1"
_HEADER_BYTES = 5
_MAX_COMPRESSED_BYTES = 5 * 1024 * 1024  # More would hold up the thread. Tokens come in less.

pack_events = msgspec.msgpack.Encoder().encode
_decode_events = msgspec.msgpack.Decoder(list[Event]).decode
_split_events = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


class Chunk(NamedTuple):
    """Packed events, up to position `stop`. Only a turn's last chunk has an `ending`."""

    stop: int
    events: bytes
    ending: str = ""


def unpack_events(packed: bytes) -> list[Event]:
    """Read a chunk's events, whether they are plain, compressed or none."""
    return _decode_events(_plain(packed)) if packed else []


def plain_size(packed: bytes) -> int:
    """Return how many bytes the events take when they are not compressed."""
    return int.from_bytes(packed[1:_HEADER_BYTES]) if packed[:1] == _COMPRESSED else len(packed)


def merge_chunks(chunks: Sequence[Chunk]) -> Chunk:
    """Return one compressed chunk to replace the first of these, up to its `stop`.

    The chunks are consecutive, and the first has events. It takes in about `MERGE_BYTES`, and never
    the empty chunk that ends a reaped turn.
    """
    taken, size = [chunks[0]], plain_size(chunks[0].events)
    for chunk in chunks[1:]:
        size += plain_size(chunk.events)
        if size > MERGE_BYTES or not chunk.events:
            break
        taken.append(chunk)
    if plain_size(chunks[0].events) > _MAX_COMPRESSED_BYTES:
        return chunks[0]
    plain = pack_events([event for chunk in taken for event in _split_events(_plain(chunk.events))])
    level = 6 if len(plain) <= MERGE_BYTES else 1
    compressed = _COMPRESSED + len(plain).to_bytes(_HEADER_BYTES - 1) + zlib.compress(plain, level)
    return taken[-1]._replace(events=min(plain, compressed, key=len))


def _plain(packed: bytes) -> bytes:
    if packed[:1] != _COMPRESSED:
        return packed
    return zlib.decompress(memoryview(packed)[_HEADER_BYTES:], bufsize=plain_size(packed))
