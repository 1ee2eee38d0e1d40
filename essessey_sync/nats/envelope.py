"""How an event is spelled in a subject and headers. No text can add a wildcard or a token."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, unquote
from uuid import UUID

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON
from essessey_sync.errors import ConfigurationError
from essessey_sync.message.outbox import split_event_id
from essessey_sync.message.wire import ERROR

Prefix = str | Sequence[str | int | UUID]
Headers = dict[str, str]

ID_HEADER = "Essessey-Id"
SEQUENCE_HEADER = "Essessey-Seq"
"""Counts a turn's messages from 1. Ids cannot serve: a producer may filter events, or set none."""

# The server drops a client whose protocol line is over 4,096 bytes. These leave room for the
# longest name that `Publisher.event` allows, with every byte escaped.
_MAX_SUBJECT_BYTES = 3072
_MAX_PREFIX_BYTES = 1024
_MIN_EPOCH_LENGTH = 22  # A publisher's is 128 random bits.

_is_literal = re.compile(r"[^ .*>]+(?:\.[^ .*>]+)*").fullmatch
_needs_escape = re.compile(r"[^A-Za-z0-9_.~-]").search
_own_lines = re.compile(rf"{ID_HEADER}: ([!-~]+)\r\n{SEQUENCE_HEADER}: ([0-9]+)\r\n\r\n").fullmatch


@lru_cache(maxsize=1024)
def check_subject(subject: str, max_bytes: int = _MAX_SUBJECT_BYTES) -> str:
    """Return `subject` if it names exactly one subject that the server will take."""
    if not (subject.isprintable() and _is_literal(subject)):
        raise ConfigurationError(
            "A NATS subject is tokens joined by dots, none empty, with no wildcard, space or "
            'control character. Give a prefix as a tuple, like ("chat", chat_id), to escape it.'
        )
    if len(subject.encode()) > max_bytes:
        raise ConfigurationError(f"This NATS subject or prefix is over {max_bytes} bytes.")
    return subject


def spell_prefix(prefix: Prefix) -> str:
    """Check a string, or make one token of each part of a tuple."""
    if not isinstance(prefix, str):
        if not isinstance(prefix, tuple | list) or not all(
            isinstance(part, str | int | UUID) for part in prefix
        ):
            raise TypeError("A NATS prefix is a string, or a tuple of str, int or UUID parts.")
        prefix = ".".join(_token(str(part)) for part in prefix)
    return check_subject(prefix, _MAX_PREFIX_BYTES)


@lru_cache(maxsize=1024)
def subject_for(prefix: str, name: str) -> str:
    if not name:
        raise ValueError("An event needs a name to travel over NATS.")
    return check_subject(f"{prefix}.{_token(name)}")


def headers_for(event_id: str | None, number: int) -> Headers:
    if event_id is None:
        return {SEQUENCE_HEADER: str(number)}
    spelled = quote(event_id, safe="") if _needs_escape(event_id) else event_id
    return {ID_HEADER: spelled, SEQUENCE_HEADER: str(number)}


def own_headers(lines: bytes) -> Headers | None:
    """Return the headers if they are exactly as `headers_for` writes them for an event's id."""
    found = _own_lines(lines.decode("latin-1"))
    return found and {ID_HEADER: found[1], SEQUENCE_HEADER: found[2]}


def read(subject: str, data: bytes, headers: Headers | None) -> tuple[Event, int | None]:
    """Return a message's event, and its number if it has one."""
    name = _name_in(subject)
    if not headers:
        return Event(name, data), None
    event_id = headers.get(ID_HEADER)
    number = headers.get(SEQUENCE_HEADER, "")
    return (
        Event(name, data, event_id and unquote(event_id)),
        int(number) if number.isdecimal() and len(number) < 20 else None,
    )


@lru_cache(maxsize=1024)
def _name_in(subject: str) -> str:
    return unquote(subject.rpartition(".")[2])


def turn_of(event: Event) -> str:
    """Return the epoch of a publisher's event. All other events count as one turn, `""`."""
    epoch, _ = split_event_id(event.id or "")
    if event.id is None and event.event == ERROR:  # One from a hub names its turn in the payload.
        with suppress(*NOT_JSON, LookupError, TypeError):
            epoch = str(event.json()["epoch"])
    return epoch if len(epoch) >= _MIN_EPOCH_LENGTH else ""


def _token(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")
