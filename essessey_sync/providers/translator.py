"""What the formats' translators have in common."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from essessey_sync.core.jsontext import as_text
from essessey_sync.message.parsed import Usage
from essessey_sync.providers.fields import Json as Json
from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.shortcuts import Shortcut


class Translator(ABC):
    """Turns one format's payloads into calls on a `RoundWriter`.

    `feed` raises `MalformedFrame` for a payload that does not fit the format, and can then take
    the next. Any other exception is the publisher's, the sink's or a bug of ours.
    """

    id_field: ClassVar[str] = "id"
    model_field: ClassVar[str] = "model"

    def __init__(self, writer: RoundWriter) -> None:
        self.writer = writer
        self.provider_stop: str | None = None
        self.stop_sequence: str | None = None
        self.provider_id = ""
        self.model = ""
        self.error: Any = None  # The provider's own error object.
        self.ended = False  # The format's end marker came.

    @staticmethod
    @abstractmethod
    def recognises(payload: Json) -> bool: ...

    @abstractmethod
    def feed(self, payload: Json) -> None: ...

    @abstractmethod
    def conclude(self) -> str:
        """Publish what was held back, and return the stop reason, or `"error"`."""

    def finished(self, *, done: bool, torn: bool) -> bool:
        """Whether the answer is all here. `done`: `[DONE]` came; `torn`: it ended in mid-frame."""
        return self.ended or self.provider_stop is not None

    def shortcut(self) -> Shortcut | None:
        """Return a short way for more of the block that is being written, if there is one."""
        return None

    def identify(self, response: Json) -> None:
        self.provider_id = self.provider_id or str(response.get(self.id_field) or "")
        if not self.model and (model := response.get(self.model_field)):
            self.model = str(model)
            self.writer.pub.note_model(self.model)  # Now, so that a stopped turn has it too.


def count(counts: object, *names: str) -> int:
    """Return the first of these token counts that is there and not zero."""
    values = map(counts.get, names) if isinstance(counts, dict) else ()
    return next((int(n) for n in values if isinstance(n, int | float) and 0 < n < 2**53), 0)


def inclusive_usage(prompt: int, output: int, total: int, read: int, written: int = 0) -> Usage:
    """Convert counts whose `prompt` includes the cache, as all but Anthropic's do."""
    unexplained = total - prompt - output
    if read + written > prompt and unexplained == read + written:
        prompt += unexplained  # A gateway passed on Anthropic's count.
    elif unexplained > 0:
        output += unexplained  # Some hosts count reasoning only in the total.
    read = min(read, prompt)
    written = min(written, prompt - read)
    return Usage(prompt - read - written, output, read, written)


def argument_text(arguments: object) -> str:
    """Return arguments as JSON text. Some hosts send the value itself."""
    return "" if arguments is None else as_text(arguments)
