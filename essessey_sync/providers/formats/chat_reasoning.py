"""The many places where Chat hosts put reasoning."""

from typing import Any

from essessey_sync.core.packed_list import PackedList
from essessey_sync.providers.fields import Json, mappings, string, without
from essessey_sync.providers.round_writer import RoundWriter

_TEXT_FIELDS = ("reasoning_content", "reasoning", "reasoning_text", "thinking")
_FRAGMENT_FIELDS = ("reasoning_details", "thinking_blocks")
_OPAQUE_FIELDS = ("reasoning_opaque", "extra_content")
REASONING_FIELDS = frozenset({*_TEXT_FIELDS, *_FRAGMENT_FIELDS, *_OPAQUE_FIELDS, "reasoning_items"})
SENT_BACK = ("reasoning_content", "reasoning_text")
_THINKING_PARTS = ("thinking", "reasoning", "reasoning_content")
_TEXT_PARTS = ("text", "output_text", "refusal", None)
PROSE_PARTS = (*_THINKING_PARTS, *_TEXT_PARTS)
_READABLE = ("text", "summary", "thinking")


class Reasoning:
    """Publishes reasoning once, however many fields carry it, and keeps what signs it."""

    def __init__(self, writer: RoundWriter) -> None:
        self._writer = writer
        self._field = ""  # The one that was last published.
        self._pieces = PackedList(str)
        self._size = 0  # Of the pieces together.
        self._fragments: dict[str, list[list[Json]]] = {field: [] for field in _FRAGMENT_FIELDS}
        self._message: Json = {}  # What goes back as it came.

    def feed(self, delta: Json) -> None:
        if REASONING_FIELDS.isdisjoint(delta):
            return
        for field, entries in self._fragments.items():
            if given := delta.get(field):
                fragments = [given] if isinstance(given, dict) else mappings(given)
                delta = delta | {field: [_add_fragment(entries, each) for each in fragments]}
        for field in _OPAQUE_FIELDS:
            if delta.get(field):
                self._message[field] = delta[field]
        if items := mappings(delta.get("reasoning_items")):
            self._message.setdefault("reasoning_items", []).extend(items)
        for field in (*_TEXT_FIELDS, *_FRAGMENT_FIELDS):
            if text := readable(delta.get(field)):
                self._write(field, text)
                return
        if not self._field and delta.get("reasoning_content") == "":
            self._field = "reasoning_content"  # DeepSeek wants even an empty one back.
            self._writer.for_next_block = {"field": self._field}

    def conclude(self) -> None:
        details, blocks = ([*map(_merged, entries)] for entries in self._fragments.values())
        if any(map(_is_signed, details)) or (details and self._writer.calls):
            self._message["reasoning_details"] = details
        if signed := list(filter(_is_signed, blocks)):
            self._message["thinking_blocks"] = signed
        if self._message:
            self._writer.last_open().keep(message=self._message)

    def _write(self, field: str, text: str) -> None:
        if field != self._field and self._pieces and self._was_written(text):
            return
        self._field = field
        self._pieces.append(text)
        self._size += len(text)
        part = self._writer.prose("thinking")
        if field in SENT_BACK and not part.kept:
            part.keep(field=field)
        part.write(text)

    def _was_written(self, text: str) -> bool:
        """Some hosts give the last piece, or all of them, again in another field."""
        pieces = self._pieces
        return text == pieces[-1] or (len(text) == self._size and text == "".join(pieces))


def write_content(writer: RoundWriter, content: Any) -> None:
    """Publish `content`, which is text or a list of text and thinking parts."""
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else "text"
        if kind in _THINKING_PARTS:
            if text := readable(part):
                writer.prose("thinking").write(text)
        elif kind in _TEXT_PARTS and (text := readable(part)):
            writer.write_text(text)


def readable(value: Any) -> str:
    """Return the text of a string, a part or a list of parts."""
    if isinstance(value, list):
        return "".join(map(readable, value))
    if isinstance(value, dict):
        found = (value.get(field) for field in (*_READABLE, *_THINKING_PARTS, "refusal"))
        return readable(next(filter(None, found), ""))
    return string(value)


def _add_fragment(entries: list[list[Json]], fragment: Json) -> Json:
    """Return what is new in the fragment. A signature covers a whole text, so they are joined."""
    last = entries[-1][-1] if entries else None
    if (
        last is None
        or _is_signed(last)
        or (last.get("type"), last.get("index")) != (fragment.get("type"), fragment.get("index"))
    ):
        entries.append([])
    elif _is_signed(fragment) and readable(fragment) == readable(entries[-1]):
        fragment = without(fragment, *_READABLE)  # The signature came with the whole text again.
    entries[-1].append(fragment)
    return fragment


def _is_signed(entry: Json) -> bool:
    return bool(entry.get("signature") or entry.get("data"))


def _merged(fragments: list[Json]) -> Json:
    entry = {k: v for fragment in fragments for k, v in fragment.items() if v not in (None, "")}
    for field in _READABLE:
        pieces = [each[field] for each in fragments if isinstance(each.get(field), str)]
        if pieces:
            entry[field] = "".join(pieces)
    return entry
