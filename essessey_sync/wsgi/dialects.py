"""Each dialect as SSE: its headers and its encoding."""

from collections.abc import Mapping
from typing import NamedTuple

from essessey_sync.core.protocols import Encoder, Encoding
from essessey_sync.dialects import DIALECTS, Dialect
from essessey_sync.errors import UnsupportedFormat
from essessey_sync.sse.framing import frame
from essessey_sync.sse.response import plain_frames


class Framing(NamedTuple):
    headers: Mapping[str, str]
    encoding: Encoding


def _frame_dialect(dialect: Dialect) -> Framing:
    def encoding() -> Encoder:
        translate = dialect.translator()
        return lambda event: b"".join(map(frame, translate(event)))

    return Framing(dialect.headers, encoding)


# Made once, because a turn's readers share its bytes only if they have the same encoding object.
_FRAMINGS = {name: _frame_dialect(dialect) for name, dialect in DIALECTS.items()}
_OUR_WIRE = Framing({}, plain_frames)


def framing_for(dialect: str | None) -> Framing:
    if dialect is None:
        return _OUR_WIRE
    if dialect not in _FRAMINGS:
        known = ", ".join(map(repr, _FRAMINGS))
        raise UnsupportedFormat(f"{dialect!r} is not a dialect. Use {known}, or None for our wire.")
    return _FRAMINGS[dialect]
