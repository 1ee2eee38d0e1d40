"""The parts of one pydantic-ai response, as blocks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from essessey_sync.message.parsed import ContentBlock
from essessey_sync.providers.round_writer import Part, RoundWriter
from essessey_sync.providers.translator import argument_text


def is_private(part: Any) -> bool:
    """Whether the application has told the framework to keep this call from the client."""
    return getattr(part, "ui_visibility", None) == "private"


@dataclass
class _Streamed:
    start: Any
    block: Part | None
    pieces: list[str]

    def write(self, piece: str | None) -> None:
        if piece:
            self.pieces.append(piece)
            if self.block is not None:
                self.block.write(piece)

    def so_far(self) -> Any:
        if not self.pieces:
            return self.start
        field = "args" if hasattr(self.start, "args") else "content"
        return replace(self.start, **{field: "".join(self.pieces)})


class ResponseParts:
    """The framework may replace a part. Unless that only adds to it, the round is written anew."""

    def __init__(self, begin_round: Callable[[], RoundWriter]) -> None:
        self.writer = begin_round()
        self._begin_round = begin_round
        self._parts: dict[int, _Streamed] = {}

    def take(self, event: Any) -> None:
        known = self._parts.get(event.index)
        if event.event_kind == "part_delta":
            if known is not None:
                self._add(event.index, known, event.delta)
        elif event.part.part_kind == "builtin-tool-call" and event.event_kind == "part_start":
            return  # It is published whole, at its end.
        elif known is None:
            self._start(event.index, event.part)
        else:
            self._replace(event.index, known, event.part)
        if event.event_kind == "part_end":
            self._cite(self._parts[event.index].block, event.part)

    def _start(self, index: int, part: Any) -> None:
        block: Part | None = None
        if part.part_kind in ("text", "thinking"):
            block = self.writer.prose(part.part_kind)
        elif is_private(part):
            pass
        elif part.part_kind == "tool-call":
            block = call = self.writer.call(part.tool_call_id)
            call.announce(part.tool_name)
        elif whole := _whole_block(part):
            self.writer.pass_through(whole)
        self._parts[index] = _Streamed(part, block, [])
        self._parts[index].write(_content(part))

    def _add(self, index: int, known: _Streamed, delta: Any) -> None:
        if delta.part_delta_kind in ("text", "thinking"):
            self._write(known, delta.content_delta)
        elif delta.part_delta_kind != "tool_call":
            return
        elif delta.tool_name_delta or isinstance(delta.args_delta, dict):
            so_far = known.start if isinstance(known.start.args, dict) else known.so_far()
            self._replace(index, known, delta.apply(so_far))
        else:
            known.write(delta.args_delta)

    def _write(self, known: _Streamed, piece: str | None) -> None:
        if piece and known.block is not None and known.block.closed:  # Another part came between.
            known.block = self.writer.prose(known.start.part_kind)
        known.write(piece)

    def _replace(self, index: int, known: _Streamed, part: Any) -> None:
        sent, whole = "".join(known.pieces), _content(part)
        if _identity(part) == _identity(known.start) and whole.startswith(sent):
            known.start = part
            self._write(known, whole[len(sent) :])
            return
        parts = {at: each.so_far() for at, each in self._parts.items()} | {index: part}
        self.writer.abandon()
        self.writer = self._begin_round()
        for at, each in parts.items():
            self._start(at, each)

    def _cite(self, block: Part | None, part: Any) -> None:
        for citation in getattr(part, "citations", None) or ():
            for source in citation.sources:
                if block is not None and source.kind == "web":
                    self.writer.cite(
                        {"type": "url_citation", "url": source.url, "title": source.title}
                    )


def _identity(part: Any) -> tuple[object, ...]:
    return tuple(getattr(part, name, None) for name in ("part_kind", "tool_name", "tool_call_id"))


def _content(part: Any) -> str:
    if part.part_kind == "tool-call":
        return argument_text(part.args or None)
    return str(part.content) if part.part_kind in ("text", "thinking") else ""


def _whole_block(part: Any) -> ContentBlock | None:
    match part.part_kind:
        case "builtin-tool-call":
            call = {"id": part.tool_call_id, "name": part.tool_name, "input": part.args_as_dict()}
            return {"type": "server_tool_use", **call}
        case "builtin-tool-return" if part.ui_visibility != "redacted":
            result = {"tool_use_id": part.tool_call_id, "content": part.model_response_str()}
            return {"type": "server_tool_result", **result}
        case "file":
            return {
                "type": "file",
                "media_type": part.content.media_type,
                "data": part.content.base64,
            }
    return None
