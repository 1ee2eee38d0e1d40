"""The many places where Chat hosts put reasoning."""

from typing import Any

from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.translator import Json

_TEXT_FIELDS = ("reasoning_content", "reasoning", "reasoning_text")
_FIELDS = frozenset({*_TEXT_FIELDS, "reasoning_details", "reasoning_opaque"})
_SENT_BACK = ("reasoning_content", "reasoning_text")
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_content")
_READABLE = ("text", "summary")


class Reasoning:
    """Publishes reasoning once, however many fields carry it, and keeps what signs it."""

    def __init__(self, writer: RoundWriter) -> None:
        self._writer = writer
        self._field = ""  # The one that was last published.
        self._pieces: list[str] = []
        self._details: list[list[Json]] = []  # The fragments of each.
        self._opaque: object = None

    def feed(self, delta: Json) -> None:
        if _FIELDS.isdisjoint(delta):
            return
        details = delta.get("reasoning_details") or []
        details = [details] if isinstance(details, dict) else details
        for detail in details:
            self._add_detail(detail)
        self._opaque = delta.get("reasoning_opaque") or self._opaque
        for field in _TEXT_FIELDS:
            if text := readable(delta.get(field)):
                self._write(field, text)
                return
        if text := readable(details):
            self._write("reasoning_details", text)

    def conclude(self) -> None:
        details = [_merged(fragments) for fragments in self._details]
        message: Json = {"reasoning_opaque": self._opaque} if self._opaque else {}
        signed = any(detail.get("signature") or detail.get("data") for detail in details)
        if signed or (details and self._writer.calls):
            message["reasoning_details"] = details
        if message:
            self._writer.last_open().keep(message=message)

    def _write(self, field: str, text: str) -> None:
        pieces = self._pieces
        if field != self._field and pieces and text in (pieces[-1], "".join(pieces)):
            return  # The same again, in another field of a later chunk.
        self._field = field
        pieces.append(text)
        part = self._writer.prose("thinking")
        if field in _SENT_BACK and not part.kept:
            part.keep(field=field)
        part.write(text)

    def _add_detail(self, detail: Json) -> None:
        """A signature covers its whole text, so fragments must go back joined."""
        last = self._details[-1][-1] if self._details else None
        if (
            last is not None
            and not (last.get("signature") or last.get("data"))
            and (last.get("type"), last.get("index")) == (detail.get("type"), detail.get("index"))
        ):
            self._details[-1].append(detail)
        else:
            self._details.append([{**detail}])


def write_content(writer: RoundWriter, content: Any) -> None:
    """Publish `content`, which is text or a list of text and thinking parts."""
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else "text"
        if kind in _THINKING_PARTS:
            if text := readable(part):
                writer.prose("thinking").write(text)
        elif kind in ("text", "output_text", "refusal", None) and (text := readable(part)):
            writer.prose("text").write(text)


def readable(value: Any) -> str:
    """Return the text of a string, a part or a list of parts."""
    if isinstance(value, list):
        return "".join(map(readable, value))
    if isinstance(value, dict):
        found = (value.get(field) for field in (*_READABLE, *_THINKING_PARTS, "refusal"))
        return readable(next(filter(None, found), ""))
    if value and not isinstance(value, str):
        raise TypeError("Content is text or parts.")
    return value or ""


def _merged(fragments: list[Json]) -> Json:
    detail = {k: v for fragment in fragments for k, v in fragment.items() if v not in (None, "")}
    for field in _READABLE:
        pieces = [each[field] for each in fragments if isinstance(each.get(field), str)]
        if pieces:
            detail[field] = "".join(pieces)
    return detail
