"""HTTP/1.1 chunks that have come whole. Anything else is left to the HTTP client's own parser."""

import re

_size_line = re.compile(rb"([0-9a-fA-F]{1,8})\r\n").match


def only_chunk(raw: bytes) -> bytes:
    """Return the data if `raw` is just one chunk, as for most tokens, and otherwise nothing."""
    data = raw.partition(b"\n")[2][:-2]
    return data if raw == b"%x\r\n%b\r\n" % (len(data), data) else b""


def whole_chunks(raw: bytes, at: int = 0) -> tuple[list[bytes], int]:
    """Return the data of the chunks that start at `at`, and where they stop.

    They stop at one that is cut short, malformed or the body's last, or that has an extension.
    """
    pieces = []
    while at < len(raw) and (size := _size_line(raw, at)):
        start = size.end()
        stop = start + int(size[1], 16)
        if stop == start or raw[stop : stop + 2] != b"\r\n":
            break
        pieces.append(raw[start:stop])
        at = stop + 2
    return pieces, at
