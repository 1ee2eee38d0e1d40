"""Other UI protocols, each a pure translation of a turn's events."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from essessey_sync.core.event import Event
from essessey_sync.dialects import ai_sdk
from essessey_sync.dialects.ui_message import to_ui_message

__all__ = ["DIALECTS", "Dialect", "to_ui_message"]


class Dialect(NamedTuple):
    """`translator()` makes a function that takes one turn's events, each once and in order."""

    translator: Callable[[], Callable[[Event], list[Event]]]
    headers: Mapping[str, str]


DIALECTS = {
    "ai-sdk": Dialect(ai_sdk.UiChunks, ai_sdk.HEADERS),
    "ai-sdk-7": Dialect(partial(ai_sdk.UiChunks, resets_steps=True), ai_sdk.HEADERS),
}
