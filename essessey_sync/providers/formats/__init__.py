"""The formats. Each module reads its provider's stream and writes its request messages."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

from essessey_sync.errors import UnsupportedFormat
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.providers.formats import chat, gemini, messages, responses
from essessey_sync.providers.translator import Json, Translator


class Format(NamedTuple):
    translator: type[Translator]
    to_messages: Callable[[ParsedStream], list[Json]]


_FORMATS = {
    messages.NAME: Format(messages.MessagesTranslator, messages.to_messages),
    chat.NAME: Format(chat.ChatTranslator, chat.to_messages),
    responses.NAME: Format(responses.ResponsesTranslator, responses.to_messages),
    gemini.NAME: Format(gemini.GeminiTranslator, gemini.to_messages),
}
FORMATS = tuple(_FORMATS)


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise UnsupportedFormat(f"{name!r} is not a format. Use one of: {', '.join(FORMATS)}.")
    return _FORMATS[name]


def detect_format(payload: object) -> str | None:
    """Return the format that a decoded payload belongs to, or None if it does not tell.

    A ping or a bare error does not tell. Our own wire counts as `anthropic`.
    """
    if not isinstance(payload, dict):
        return None
    return next((name for name in FORMATS if _FORMATS[name].translator.recognises(payload)), None)


def to_messages(parsed: ParsedStream | Json, format: str) -> list[Any]:
    """Return a turn, or its `to_dict()`, as messages to add to the next request in `format`."""
    if isinstance(parsed, dict):
        parsed = ParsedStream.from_dict(parsed)
    if not isinstance(parsed, ParsedStream):
        raise TypeError(
            f"Expected a ParsedStream, such as pub.snapshot(), not {type(parsed).__name__}."
        )
    # Callers edit their messages, to mark a cache point for example.
    return deepcopy(format_named(format).to_messages(parsed))
