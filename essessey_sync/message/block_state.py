"""One content block as it is put together."""

from typing import Any

from essessey_sync.core.jsontext import NOT_JSON, as_text, decode, encode
from essessey_sync.message import wire
from essessey_sync.message.parsed import CONTENT_FIELDS, ID_FIELDS, ContentBlock, ToolCall

_RUN_FRAGMENTS = 32


class BlockState:
    """Collects a block's deltas. The whole is joined only when read, so the cost is linear."""

    __slots__ = (
        "_lists",
        "_strings",
        "closed",
        "damaged",
        "delta_type",
        "index",
        "max_parts",
        "parts",
        "round_stop",
        "start",
        "starts_round",
        "type",
    )

    def __init__(self, index: int, start: ContentBlock) -> None:
        """Raises ValueError if `start` lacks what its type needs."""
        for field in ("type", *ID_FIELDS.get(str(start.get("type")), ())):
            if not isinstance(start.get(field), str):
                raise ValueError(f"A content block's {field!r} must be a string.")
        self.index = index
        self.start = start  # Deltas change it, so `to_dict` hands out copies.
        self.type: str = start["type"]
        self.delta_type = wire.content_delta_type(start)
        self.parts: list[str] = []
        self.max_parts = _RUN_FRAGMENTS  # Past this, a publisher calls `join_fragments`.
        self.closed = False
        self.damaged = False  # A fragment that may have been this block's was skipped.
        self.starts_round = False
        self.round_stop: str | None = None  # How its round ended, once a later one has started.
        self._strings: dict[str, list[str]] = {}
        self._lists: dict[str, list[Any]] = {}
        if self.type in CONTENT_FIELDS and (carried := start.get(CONTENT_FIELDS[self.type])):
            self.parts.append(as_text(carried))

    @property
    def content(self) -> str:
        """The text, thinking, argument JSON or result so far."""
        if len(self.parts) > 1:
            self.parts[:] = ["".join(self.parts)]
            self.max_parts = _RUN_FRAGMENTS + 1
        return self.parts[0] if self.parts else ""

    @property
    def arguments(self) -> str:
        """A call's JSON text. A call with no fragment has the input that its start carried."""
        if self.content.strip() or not (self.closed or self.start.get("input")) or self.damaged:
            return self.content
        return encode(self.start.get("input") or {}).decode()

    @property
    def tool_call(self) -> ToolCall:
        arguments = self.arguments
        return ToolCall(self.start["id"], self.start["name"], arguments, _parse(arguments))

    def join_fragments(self) -> None:
        """Make one run of the newest parts: a fragment alone takes ten times its text's size."""
        runs = self.max_parts - _RUN_FRAGMENTS
        self.parts[runs:] = ["".join(self.parts[runs:])]
        self.max_parts += 1

    def add_detail(self, delta: dict[str, Any]) -> None:
        """Keep a delta that is not the block's content. Unknown text fields add up."""
        if delta["type"] == "citations_delta":
            self._lists.setdefault("citations", []).append(delta["citation"])
        elif delta["type"] == "signature_delta":
            self.start["signature"] = delta["signature"]
        elif delta["type"] == wire.LOST_DELTA:
            self.damaged = True
        else:
            for field, value in delta.items():
                if field in ("type", *ID_FIELDS.get(self.type, ())) or value is None:
                    continue
                if isinstance(value, str):
                    self._strings.setdefault(field, []).append(value)
                else:
                    self.start[field] = value

    def to_dict(self) -> ContentBlock:
        block = dict(self.start)
        for field, pieces in self._strings.items():
            carried = block.get(field)
            block[field] = (carried if isinstance(carried, str) else "") + "".join(pieces)
        for field, items in self._lists.items():
            carried = block.get(field)
            block[field] = (carried if isinstance(carried, list) else []) + items
        if self.type in CONTENT_FIELDS:
            block[CONTENT_FIELDS[self.type]] = self.content
        elif self.delta_type is not None:
            block["input"] = _parse(self.arguments)
        return block


def _parse(arguments: str) -> Any:
    try:
        return decode(arguments)
    except NOT_JSON:
        return None
