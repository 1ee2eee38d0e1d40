"""Other clients' protocols, each a translation of the changes to a message."""

from essessey_sync.dialects.ag_ui import AgUi
from essessey_sync.dialects.ag_ui_request import read_ag_ui_request
from essessey_sync.dialects.ai_sdk import AiSdk
from essessey_sync.dialects.base import Dialect, Reading, Translator
from essessey_sync.dialects.chat_request import ChatRequest, read_chat_request
from essessey_sync.dialects.html.dialect import Html
from essessey_sync.dialects.ui_message import to_ui_message
from essessey_sync.errors import UnsupportedFormat
from essessey_sync.message.changes import (
    BlocksRetracted,
    BlockStarted,
    BlockStopped,
    CallsMarked,
    Change,
    ContentAdded,
    EventPublished,
    TurnEnded,
    TurnStarted,
)

__all__ = [
    "DIALECTS",
    "AgUi",
    "BlockStarted",
    "BlockStopped",
    "BlocksRetracted",
    "CallsMarked",
    "Change",
    "ChatRequest",
    "ContentAdded",
    "Dialect",
    "EventPublished",
    "Html",
    "Reading",
    "Translator",
    "TurnEnded",
    "TurnStarted",
    "read_ag_ui_request",
    "read_chat_request",
    "to_ui_message",
]

DIALECTS: dict[str, Dialect] = {
    "ag-ui": AgUi(),
    "ai-sdk": AiSdk(),
    "ai-sdk-7": AiSdk(is_version_7=True),
}
"""The names that `dialect=` takes. An application may add its own."""


def find_dialect(dialect: str | Dialect | None) -> Dialect | None:
    """None stands for our own wire."""
    if dialect is None or isinstance(dialect, Dialect):
        return dialect
    if not isinstance(dialect, str) or dialect not in DIALECTS:
        known = ", ".join(map(repr, DIALECTS))
        raise UnsupportedFormat(
            f"{dialect!r} is not a dialect. Use {known}, an instance of a Dialect, "
            "or None for our wire."
        )
    return DIALECTS[dialect]
