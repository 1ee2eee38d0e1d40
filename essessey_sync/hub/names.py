"""Owners, ids and metadata, as users give them."""

import enum
import re
from uuid import UUID

from essessey_sync.core.jsontext import encode
from essessey_sync.errors import TooLong
from essessey_sync.stores.turns import key_for


class Anyone(enum.Enum):
    ANYONE = "anyone"

    def __repr__(self) -> str:
        return "ANYONE"


ANYONE = Anyone.ANYONE
"""The owner of public streams."""

Name = str | int | UUID
Owner = Name | Anyone | None
"""None is refused. It is here because type checkers allow it for `request.user.pk`."""

MAX_NAME_BYTES = 1024
MAX_METADATA_BYTES = 16 * 1024

is_turn_id = re.compile(r"[A-Za-z0-9_-]{22}").fullmatch


def owner_text(owner: Owner) -> str | None:
    """Return the owner as it is compared and stored, with None for `ANYONE`."""
    if owner is None:
        raise TypeError(
            "owner is None, which would let every anonymous visitor share the stream. "
            "Pass the user's or the session's id, or ANYONE for a public stream."
        )
    return None if owner is ANYONE else name_text("owner", owner)


def owner_key(owner: Owner) -> str:
    return key_for(owner_text(owner))


def stream_key(owner: Owner, stream_id: Name) -> str:
    return key_for(owner_text(owner), name_text("stream_id", stream_id))


def name_text(what: str, name: object) -> str:
    if isinstance(name, bool) or not isinstance(name, str | int | UUID):
        raise TypeError(
            f"{what} must be a str, an int or a UUID, not {type(name).__name__}. "
            "For a user or a row, pass its id."
        )
    text = str(name)
    if len(text) > MAX_NAME_BYTES or len(text.encode(errors="surrogatepass")) > MAX_NAME_BYTES:
        raise TooLong(f"{what} is over the limit of {MAX_NAME_BYTES} bytes.")
    return text


def metadata_text(metadata: object) -> str:
    data = encode({} if metadata is None else metadata)
    if len(data) > MAX_METADATA_BYTES:
        raise TooLong(
            f"metadata is {len(data)} bytes of JSON, and the limit is {MAX_METADATA_BYTES}. "
            "Keep the data in your database, and pass its id."
        )
    return data.decode()
