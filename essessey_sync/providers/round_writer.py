"""The block bookkeeping of one round, shared by every translator."""

import json
import secrets
from typing import Any

from essessey_sync.message.block import Block
from essessey_sync.message.parsed import ContentBlock, Usage
from essessey_sync.message.publisher import Publisher
from essessey_sync.message.wire import CUT_OFF, LOST_DELTA, MAX_DELTA_CHARS

PROVIDER = "provider"
"""The key under which a block keeps what only its own provider may be sent back."""


class Part:
    """A block that starts on the wire once it has something to say."""

    def __init__(self, writer: "RoundWriter", start: ContentBlock) -> None:
        self.start = start
        self.kept: dict[str, Any] = {}
        self.closed = False
        self._writer = writer
        self._block: Block | None = None

    def begin(self) -> Block:
        if self._block is None:
            kept = {PROVIDER: self.kept} if self.kept else {}
            self._block = self._writer.pub.open_block(self.start | kept)
            self._writer.indexes.append(self._block.index)
        return self._block

    def write(self, chunk: str) -> None:
        if chunk:
            (self._block or self.begin()).write(chunk)

    def keep(self, **data: Any) -> None:
        """Record what `to_messages` must hand back to this format, such as a signature."""
        data = {key: value for key, value in data.items() if value and self.kept.get(key) != value}
        if data:
            self.kept = {"format": self._writer.format, **self.kept, **data}
            if self._block is not None:
                self._block.delta({"type": "provider_delta", PROVIDER: self.kept})

    def close(self) -> None:
        self.closed = True
        if self._block is not None:
            self._block.close()


class Call(Part):
    """A tool call. Its arguments are held back only while it has no name."""

    def __init__(self, writer: "RoundWriter", given_id: str, fields: ContentBlock) -> None:
        super().__init__(writer, {**fields, "type": "tool_use", "id": given_id, "name": ""})
        self.given_id = given_id
        self.lost = False  # Some of the arguments may be missing.
        self._fragments: list[str] = []

    @property
    def id(self) -> str:
        """The id in the turn, which differs from `given_id` if that was empty or taken."""
        return str(self.start["id"])

    @property
    def name(self) -> str:
        return str(self.start["name"])

    @property
    def empty(self) -> bool:
        return not self._fragments

    @property
    def arguments(self) -> str:
        return "".join(self._fragments)

    @property
    def whole(self) -> bool:
        """Whether the arguments are a finished object, to which no fragment can add."""
        if self.empty or self._fragments[-1].rstrip()[-1:] not in ("}", ""):
            return False
        return isinstance(parse_json(self.arguments), dict)

    def announce(self, name: object) -> None:
        """Start the block, the first time that there is a name."""
        if name and self._block is None:
            self.start["name"] = str(name)
            self.begin()

    def begin(self) -> Block:
        if self._block is not None:
            return self._block
        if not self.id or self._writer.pub.has_tool_call(self.id):
            self.start["id"] = mint_call_id()
        block = super().begin()
        block.write(self.arguments)
        return block

    def write(self, chunk: str) -> None:
        if chunk:
            if type(chunk) is not str:
                raise TypeError("Arguments are text.")
            self._fragments.append(chunk)
            if self._block is not None:
                self._block.write(chunk)

    def report_loss(self) -> None:
        """Tell every reader that the call must not be run."""
        self.begin().delta({"type": LOST_DELTA})

    def close(self) -> None:
        if not self.closed and (self.lost if self.name else not self.empty):
            self.report_loss()
        super().close()


class RoundWriter:
    """Publishes one answer of the model. It is used by one thread at a time."""

    def __init__(self, pub: Publisher, format: str = "") -> None:
        self.pub = pub
        self.format = format
        self.indexes: list[int] = []
        self.calls: list[Call] = []
        self.usage = Usage()
        self._parts: list[Part] = []
        self._prose: Part | None = None
        self._ended = False

    def prose(self, kind: str) -> Part:
        """Return the running `text` or `thinking` block. A change of kind starts a new one."""
        part = self._prose
        if part is None or part.start["type"] != kind:
            part = self._prose = self.part({"type": kind})
        return part

    def end_prose(self) -> None:
        if self._prose is not None:
            self._prose.close()
            self._prose = None

    def cite(self, citation: dict[str, Any]) -> None:
        self.prose("text").begin().delta({"type": "citations_delta", "citation": citation})

    def part(self, start: ContentBlock) -> Part:
        self.end_prose()
        self._parts.append(Part(self, start))
        return self._parts[-1]

    def call(self, id: object, fields: ContentBlock | None = None) -> Call:
        """Return a new call, which `announce` starts."""
        self.end_prose()
        call = Call(self, "" if id is None else str(id), fields or {})
        self._parts.append(call)
        self.calls.append(call)
        return call

    def last_open(self) -> Part:
        """Return a block to carry what belongs to the round as a whole."""
        part = next((part for part in reversed(self._parts) if not part.closed), None)
        part = part or self.prose("thinking")
        part.begin()
        return part

    def pass_through(self, block: ContentBlock, **kept: Any) -> None:
        """Publish a finished block of the provider's own. Long strings follow as deltas."""
        long = {k: v for k, v in block.items() if isinstance(v, str) and len(v) > MAX_DELTA_CHARS}
        part = self.part(block | dict.fromkeys(long, ""))
        part.keep(format=self.format, **kept)
        opened = part.begin()
        for field, text in long.items():
            for at in range(0, len(text), MAX_DELTA_CHARS):
                opened.delta({"type": "field_delta", field: text[at : at + MAX_DELTA_CHARS]})
        part.close()

    def lose_frame(self) -> None:
        """Note that a frame was skipped, which any call under way may have needed."""
        for call in self.calls:
            if not (call.closed or call.lost or call.whole):
                call.lost = True

    def finish(self, stop_reason: str, stop_sequence: str | None = None) -> str:
        """End a round that the provider finished, and return its stop reason."""
        if stop_reason in ("end_turn", "tool_use"):  # Hosts give either for either.
            asked = any(call.name or not call.empty for call in self.calls)
            stop_reason = "tool_use" if asked else "end_turn"
        for part in self._parts:
            part.close()
        self._end(stop_reason, stop_sequence)
        return stop_reason

    def abandon(self) -> None:
        """End a round that failed. Its open blocks stay unfinished."""
        if self._ended:
            return
        for call in self.calls:
            if call.name and not call.closed and (call.lost or not call.whole):
                call.report_loss()  # Or one with no arguments yet would later close as `{}`.
        self._end(CUT_OFF, None)

    def _end(self, stop_reason: str, stop_sequence: str | None) -> None:
        self._ended = True
        usage = self.usage
        self.pub.usage(
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_input_tokens,
            usage.cache_creation_input_tokens,
        )
        self.pub.end_round(stop_reason, stop_sequence)


def mint_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def parse_json(text: str) -> Any:
    """Return the value of `text`, or None. Unlike msgspec, this allows half a surrogate pair."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None
