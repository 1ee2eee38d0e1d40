"""The formats. Each has a module that reads its stream, and one that writes its request."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

from essessey_sync.errors import UnsupportedFormat
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.providers.fields import Json
from essessey_sync.providers.formats import (
    bedrock,
    bedrock_request,
    chat,
    chat_request,
    gemini,
    gemini_request,
    messages,
    messages_request,
    responses,
    responses_request,
)
from essessey_sync.providers.history import History
from essessey_sync.providers.translator import Translator


class Format(NamedTuple):
    translator: type[Translator]
    to_messages: Callable[[History], list[Json]]


_FORMATS = {
    messages.NAME: Format(messages.MessagesTranslator, messages_request.to_messages),
    chat.NAME: Format(chat.ChatTranslator, chat_request.to_messages),
    responses.NAME: Format(responses.ResponsesTranslator, responses_request.to_messages),
    gemini.NAME: Format(gemini.GeminiTranslator, gemini_request.to_messages),
    bedrock.NAME: Format(bedrock.BedrockTranslator, bedrock_request.to_messages),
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


def to_messages(parsed: ParsedStream | Json, format: str, *, model: str = "") -> list[Any]:
    """Return a turn, or its `to_dict()`, as messages to add to the next request in `format`.

    `model` names the one that will be asked, for a chat that moves between Chat hosts.
    """
    if isinstance(parsed, dict):
        parsed = ParsedStream.from_dict(parsed)
    if not isinstance(parsed, ParsedStream):
        raise TypeError(
            f"Expected a ParsedStream, such as pub.snapshot(), not {type(parsed).__name__}."
        )
    # Callers edit their messages, to mark a cache point for example.
    return deepcopy(format_named(format).to_messages(History(parsed, format, model)))
