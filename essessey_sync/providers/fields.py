"""Reading a payload's fields, so that a provider's bad frame is told from a bug of ours.

A field that is missing or null reads as empty. One of the wrong kind is a `MalformedFrame`.
"""

from base64 import b64decode
from collections.abc import Hashable
from typing import Any

Json = dict[str, Any]


class MalformedFrame(TypeError):
    """A payload does not fit its format. The message never quotes it, as it may be private."""


def string(value: object) -> str:
    if isinstance(value, str):
        return value
    if value:
        raise _expected("a string", value)
    return ""


def blob(value: object) -> bytes:
    """Decode base64. Each piece of a stream is padded, so only the bytes can be joined."""
    try:
        return b64decode(string(value))
    except ValueError:
        raise MalformedFrame("Expected base64.") from None


def mapping(value: object) -> Json:
    if isinstance(value, dict):
        return value
    if value:
        raise _expected("an object", value)
    return {}


def mappings(value: object) -> list[Json]:
    if not isinstance(value, list):
        if not value:
            return []
        raise _expected("a list", value)
    for item in value:
        if not isinstance(item, dict):
            raise _expected("a list of objects", item)
    return value


def key(value: object) -> Hashable:
    """Return an id or an index. Hosts give either as a string or as a number."""
    if isinstance(value, (dict, list)):
        raise _expected("an id or an index", value)
    return value


def required(fields: Json, name: str) -> str:
    """Return a string that the payload means nothing without."""
    value = fields.get(name)
    if not isinstance(value, str):
        raise _expected(f"a string as {name!r}", value)
    return value


def without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def only(fields: Json, *names: str) -> Json:
    """Return those of the named fields that are set."""
    return {name: fields[name] for name in names if fields.get(name)}


def _expected(what: str, value: object) -> MalformedFrame:
    return MalformedFrame(f"Expected {what}, and got {type(value).__name__}.")
