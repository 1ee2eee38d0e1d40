"""A turn as text for a terminal. Nothing that the stream holds can act as a control code."""

import os
import re
from typing import TextIO

from essessey_sync.core.jsontext import encode
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.changes import (
    BlocksRetracted,
    BlockStopped,
    Change,
    ContentAdded,
    EventPublished,
)

# C0 but tab and newline, DEL, C1, and the overrides and isolates that reorder a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_DIM, _CYAN, _RED = "2", "36", "31"
_MAX_LINE = 400


def harmless(text: str) -> str:
    """Return `text` with its control characters spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


class Terminal:
    """Shows text as it comes, thinking behind a margin, and anything else as a line once whole."""

    def __init__(self, out: TextIO) -> None:
        self._out = out
        self._in_colour = out.isatty() and not os.environ.get("NO_COLOR")
        self._mid_line = False
        self._last_kind = ""
        self._tool_names: dict[str, str] = {}  # By call id.

    def show(self, change: Change) -> None:
        match change:
            case ContentAdded():
                self._prose(change.block, change.content)
            case BlockStopped(block):
                self._whole(block)
            case BlocksRetracted(blocks):
                for block in blocks:
                    self._retracted(block)
            case EventPublished(event):
                label = event.name if event.key is None else f"{event.name} {event.key}"
                self._line(f"[{label}] {encode(event.data).decode()}", _DIM)

    def end_line(self) -> None:
        if self._mid_line:
            self._write("\n")

    def _prose(self, block: BlockState, text: str) -> None:
        if block.type not in ("text", "thinking"):
            return
        self._turn_to(block.type)
        if block.type == "text":
            self._write(harmless(text))
            return
        for line in re.findall(r".*\n|.+", harmless(text)):
            self._write(line if self._mid_line else f"| {line}", _DIM)

    def _whole(self, block: BlockState) -> None:
        start = block.start
        if block.type.endswith("tool_use"):
            name = self._tool_names[str(start.get("id"))] = str(start.get("name"))
            self._line(f"[call] {name} {block.arguments}", _CYAN)
        elif block.type == "tool_result":
            id: str = start["tool_use_id"]
            name = self._tool_names.get(id, id)
            label, colour = ("error", _RED) if start.get("is_error") else ("result", _CYAN)
            self._line(f"[{label}] {name} {block.content}", colour)
        elif block.type not in ("text", "thinking"):
            self._line(f"[{block.type}]", _DIM)

    def _retracted(self, block: BlockState) -> None:
        """What was written may have scrolled away or gone down a pipe, so it is not erased."""
        if block.type.endswith("tool_use"):
            self._line(f"[retracted call] {block.start.get('name')} {block.content}", _RED)
        else:
            self._line(f"[retracted {block.type}] {block.content}".rstrip(), _RED)

    def _line(self, text: str, colour: str) -> None:
        self._turn_to("line")
        more = f" ... ({len(text) - _MAX_LINE} more)" if len(text) > _MAX_LINE else ""
        self._write(harmless(text[:_MAX_LINE]).replace("\n", "\\n") + more + "\n", colour)

    def _turn_to(self, kind: str) -> None:
        if self._last_kind not in ("", kind):
            self.end_line()
            self._write("\n")
        self._last_kind = kind

    def _write(self, text: str, colour: str = "") -> None:
        self._mid_line = not text.endswith("\n")
        self._out.write(f"\x1b[{colour}m{text}\x1b[0m" if colour and self._in_colour else text)
        self._out.flush()
