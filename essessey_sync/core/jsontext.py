"""JSON that is valid UTF-8, and one line to every client."""

import json
from typing import Any

import msgspec

NOT_JSON = (msgspec.DecodeError, ValueError, RecursionError)
"""What decoding can raise. In older msgspec releases the first is not a ValueError."""


def _as_builtin(value: object) -> str:
    if isinstance(value, str):  # Such as Django's SafeString and Jinja's Markup.
        return str.__str__(value)
    raise TypeError(f"A {type(value).__name__} cannot be sent as JSON. Convert it first.")


encode_plain = msgspec.json.Encoder(enc_hook=_as_builtin).encode
"""For values known to be ASCII, which need none of the care that `encode` takes."""

# Clients built on `iter_lines()` split at these.
_LINE_BREAKS = [(char.encode(), b"\\u%04x" % ord(char)) for char in "\x85\u2028\u2029"]


def encode(value: Any) -> bytes:
    """Return `value` as compact JSON. An orphan surrogate becomes U+FFFD."""
    try:
        data = encode_plain(value)
    except UnicodeEncodeError:
        text = json.dumps(msgspec.to_builtins(value, enc_hook=_as_builtin), ensure_ascii=False)
        data = encode_plain(json.loads(mend_surrogates(text)))
    if 0xE2 in data or 0xC2 in data:  # The first bytes of the line breaks.
        for raw, escaped in _LINE_BREAKS:
            data = data.replace(raw, escaped)
    return data


def mend_surrogates(text: str) -> str:
    """Join surrogate pairs into their characters, and turn orphans into U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
