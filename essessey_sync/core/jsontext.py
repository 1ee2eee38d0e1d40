"""JSON that is valid UTF-8, one line to every client, and not nested beyond reason."""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

NOT_JSON = (msgspec.DecodeError, ValueError, RecursionError)
"""What decoding can raise. In older msgspec releases the first is not a ValueError."""

MAX_DEPTH = 64
"""How many arrays and objects may enclose each other.

Deeper JSON can exhaust the stack of whatever copies, saves or sends it later, long after it was
accepted. This also leaves room for a saved message in MySQL's JSON columns, which stop at 100.
"""


def _as_builtin(value: Any) -> object:
    """Convert plain data. An ORM object is refused, since the client would get every column."""
    if isinstance(value, str):  # Such as Django's SafeString and Jinja's Markup.
        return str.__str__(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(type(value), "model_dump"):  # A pydantic model.
        return value.model_dump(mode="json")
    if hasattr(type(value), "_asdict"):  # SQLAlchemy's row of selected columns.
        return value._asdict()
    raise TypeError(
        f"A {type(value).__name__} cannot be sent as JSON. Convert it to a str, a list or a dict, "
        "with only the fields that the client may see."
    )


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


def check_depth(value: object, limit: int = MAX_DEPTH) -> None:
    """Raise ValueError if the dicts and lists of a decoded value nest deeper than `limit`."""
    pending = [(value, 1)] if isinstance(value, dict | list) else []
    while pending:
        container, depth = pending.pop()
        if depth > limit:
            raise ValueError(f"The JSON is nested more than {limit} levels deep.")
        for item in container.values() if isinstance(container, dict) else container:
            if isinstance(item, (dict, list)):
                pending.append((item, depth + 1))


def may_be_too_deep(text: str | bytes, limit: int = MAX_DEPTH) -> bool:
    """A quick test that spares most JSON text the cost of `check_depth`."""
    if len(text) <= 2 * limit:
        return False
    if isinstance(text, str):
        return text.count("[") + text.count("{") > limit
    return text.count(b"[") + text.count(b"{") > limit


def decode(text: str | bytes, limit: int = MAX_DEPTH) -> Any:
    """Return the value of JSON text. Raises one of `NOT_JSON`, also if it is nested too deeply."""
    value = msgspec.json.decode(text)
    if may_be_too_deep(text, limit):
        check_depth(value, limit)
    return value


def as_text(value: Any) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else encode(value).decode()


def mend_surrogates(text: str) -> str:
    """Join surrogate pairs into their characters, and turn orphans into U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
