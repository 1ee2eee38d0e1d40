"""JSON that is valid UTF-8, and one line to every client."""

import json
from typing import Any

import msgspec

encode_plain = msgspec.json.Encoder().encode
"""For values known to be ASCII, which need none of the care that `encode` takes."""

# Clients built on `iter_lines()` split at these.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def encode(value: Any) -> bytes:
    """Return `value` as compact JSON. An orphan surrogate becomes U+FFFD."""
    try:
        data = encode_plain(value)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(value), ensure_ascii=False, separators=(",", ":"))
        data = mend_surrogates(text).encode()
    if 0xE2 in data or 0xC2 in data:  # The first bytes of the line breaks.
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def mend_surrogates(text: str) -> str:
    """Join surrogate pairs into their characters, and turn orphans into U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
