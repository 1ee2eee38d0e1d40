"""Reasoning that a host leaves at the start of the answer's text, between tags."""

import re

_TAGS = ("<think>", "<thinking>", "<thought>")
_MAX_INDENT = 64  # Bounds the white space that is held back in case a tag follows.
_opening = re.compile(rf"\s{{0,{_MAX_INDENT}}}({'|'.join(_TAGS)})").match

Piece = tuple[str, str]
"""The kind, `thinking` or `text`, and the content."""


class ThinkTags:
    """Splits text however it is cut into chunks. It holds back only what may be part of a tag."""

    def __init__(self) -> None:
        self.tag = ""  # The name of the tag that opened the text, if one did.
        self.passed = False  # From here on everything is plain text.
        self._closing = ""  # The tag that is awaited, while inside the section.
        self._held = ""

    def feed(self, chunk: str) -> list[Piece]:
        text, self._held = self._held + chunk, ""
        if not self.tag:
            if found := _opening(text):
                self.tag = found[1][1:-1]
                self._closing, text = f"</{self.tag}>", text[found.end() :]
            elif _may_open(text):
                self._held = text
                return []
        thought = ""
        if self._closing:
            thought, closed, text = text.partition(self._closing)
            if closed:
                self._closing = ""
            elif (at := thought.rfind("<")) >= 0 and self._closing.startswith(thought[at:]):
                thought, self._held = thought[:at], thought[at:]
        if self.tag:
            text = text.lstrip()  # What parts the section from the answer.
        self.passed = bool(text)
        return [piece for piece in (("thinking", thought), ("text", text)) if piece[1]]

    def flush(self) -> list[Piece]:
        """Give up what is held, since no more text follows it."""
        held, self._held = self._held, ""
        return [("thinking" if self._closing else "text", held)] if held else []


def _may_open(text: str) -> bool:
    start = text.lstrip()
    return len(text) - len(start) <= _MAX_INDENT and any(tag.startswith(start) for tag in _TAGS)
