"""The public face of the HTML dialect."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from essessey_sync.core.event import Event
from essessey_sync.dialects.base import Dialect, Reading, Translator
from essessey_sync.dialects.html import approvals
from essessey_sync.dialects.html.templates import Template, Templates
from essessey_sync.dialects.ui_message import shown_message
from essessey_sync.errors import ConfigurationError
from essessey_sync.message.hidden import Hide
from essessey_sync.message.parsed import ParsedStream

_DONE = Event("done", b"done")  # Both versions of htmx reconnect until they get a named event.


class Html(Dialect):
    """Draws messages for htmx 2 or 4, live and saved. Make one, and use it for every request.

    `templates` replace ours by name. An approval form posts to `approval_url`, in which
    `{stream_id}` and `{message_id}` are filled in. A message that is not on the page is added to
    the element whose id is `append_to`.
    """

    resumes = True
    interval = 0.05

    def __init__(
        self,
        *,
        templates: Mapping[str, Template] | None = None,
        approval_url: object = "",
        append_to: str | None = None,
    ) -> None:
        from essessey_sync.dialects.html.drawing import Drawing  # It needs the extra.

        if append_to is not None and not re.fullmatch(r"[A-Za-z][\w-]*", append_to):
            raise ConfigurationError(
                f"append_to is an element's id, such as 'messages', and {append_to!r} is not."
            )
        self._drawing = Drawing(Templates(templates or {}), approval_url)
        self._append_to = append_to
        self.markdown = self._drawing.markdown

    def draw(
        self, message: ParsedStream | dict[str, Any], /, *, hide: Hide = (), **context: object
    ) -> str:
        """Return a message or its `to_dict()` as HTML. The `message` template gets `context`."""
        return self._drawing.saved(shown_message(message, hide), context)

    read_approvals = staticmethod(approvals.read_approvals)

    def translator(self, reading: Reading) -> Translator:
        from essessey_sync.dialects.html.live import Fragments

        closing = () if reading.in_watch else (_DONE,)
        return Fragments(self._drawing, reading, self._append_to, closing)

    def nothing_to_send(self) -> Sequence[Event]:
        return (_DONE,)
