"""The block bookkeeping of one round, shared by every translator."""

import json
import secrets
from base64 import b64encode
from typing import Any

from essessey_sync.core.jsontext import as_text, mend_surrogates
from essessey_sync.message.block import Block
from essessey_sync.message.parsed import ContentBlock, Usage
from essessey_sync.message.publisher import Publisher
from essessey_sync.message.wire import CUT_OFF, LOST_DELTA, MAX_DELTA_CHARS
from essessey_sync.providers.arguments import Arguments, parse_json
from essessey_sync.providers.think_tags import Piece, ThinkTags

PROVIDER = "provider"
"""The key under which a block keeps what only its own provider may be sent back."""

GIVEN_ID = "given_id"
"""Under `PROVIDER`, the id by which a framework knows a call that the turn had to rename."""

_OUR_TYPES = ("text", "thinking", "tool_use", "tool_result")


class Part:
    """A block that starts on the wire once it has something to say."""

    def __init__(self, writer: "RoundWriter", start: ContentBlock) -> None:
        self.start = start
        self.kept: dict[str, Any] = {}
        self.closed = False
        self.held = False  # It may never be published.
        self._writer = writer
        self.block: Block | None = None

    def begin(self) -> Block:
        if self.block is None:
            self.keep(**self._writer.for_next_block)
            self._writer.for_next_block = {}
            kept = {PROVIDER: self.kept} if self.kept else {}
            self.block = self._writer.pub.open_block(self.start | kept)
            self._writer.indexes.append(self.block.index)
        return self.block

    def write(self, chunk: str) -> None:
        if chunk:
            (self.block or self.begin()).write(chunk)

    def extend(self, field: str, text: str) -> None:
        """Append to a string field of a provider's own block, in events of a bounded size."""
        for at in range(0, len(text), MAX_DELTA_CHARS):
            self.begin().delta({"type": "field_delta", field: text[at : at + MAX_DELTA_CHARS]})

    def keep(self, **data: Any) -> None:
        """Record what `to_messages` must hand back to this format, such as a signature."""
        data = {key: value for key, value in data.items() if value and self.kept.get(key) != value}
        if data:
            model = {"model": self._writer.model} if self._writer.model else {}
            self.kept = {"format": self._writer.format, **model, **self.kept, **data}
            if self.block is not None:
                self.block.delta({"type": "provider_delta", PROVIDER: self.kept})

    def close(self) -> None:
        self.closed = True
        if self.block is not None:
            self.block.close()


class Call(Part):
    """A tool call. It is held back while it has no name, or while it may repeat another.

    `first` is the round's earlier call with the same id. Some hosts send a call twice, and others
    give one id to all their calls, so only this one's end tells which it is.
    """

    def __init__(
        self, writer: "RoundWriter", given_id: str, fields: ContentBlock, first: "Call | None"
    ) -> None:
        super().__init__(writer, {**fields, "type": "tool_use", "id": given_id, "name": ""})
        self.given_id = given_id
        self.held = first is not None
        self.lost = False  # Some of the arguments may be missing, or the provider withdrew it.
        self._arguments = Arguments()
        self._first = first
        self._requests: set[tuple[str, str]] = set()  # Of all the calls with this one's id.

    @property
    def id(self) -> str:
        """The id in the turn, which differs from `given_id` if that was empty or taken."""
        return str(self.start["id"])

    @property
    def name(self) -> str:
        return str(self.start["name"])

    @property
    def empty(self) -> bool:
        return not self._arguments.size

    @property
    def arguments(self) -> str:
        return self._arguments.text

    @property
    def whole(self) -> bool:
        """Whether the arguments are a finished object, to which no fragment can add."""
        return self._arguments.whole

    def announce(self, name: object) -> None:
        """Start the block, the first time that there is a name."""
        if name and self.block is None:
            self.start["name"] = str(name)
            if not self.held:
                self.begin()

    def begin(self) -> Block:
        if self.block is not None:
            return self.block
        self.held = False
        self.start["id"] = mend_surrogates(self.id)
        if not self.id or self._writer.pub.has_tool_call(self.id):
            self.start["id"] = mint_call_id()
            if self._writer.is_for_framework:
                self.keep(**{GIVEN_ID: self.given_id})
        block = super().begin()
        block.write(self.arguments)
        return block

    def write(self, chunk: str) -> None:
        if chunk:
            if type(chunk) is not str:
                raise TypeError("Arguments are text.")
            if self._arguments.add(chunk) and self.block is not None:
                self.block.write(chunk)

    def report_loss(self) -> None:
        """Tell every reader that the call must not be run."""
        self.begin().delta({"type": LOST_DELTA})

    def close(self) -> None:
        if self.closed:
            return
        rest = self._arguments.settle()
        if self.block is not None:
            self.block.write(rest)
        if not (self.held and self._repeats()):
            if self.lost if self.name else not self.empty:
                self.report_loss()
            elif self.name:
                self.begin()
        super().close()

    def _repeats(self) -> bool:
        """Whether an earlier call with this id asked for the same, or this is just its name."""
        first = self._first or self
        first._requests = first._requests or {first._request(), (first.name, "{}")}
        request = self._request()
        repeats = request in first._requests
        first._requests.add(request)
        return repeats

    def _request(self) -> tuple[str, str]:
        text = self.arguments or as_text(self.start.get("input") or {})
        value = parse_json(text)
        return self.name, text if value is None else json.dumps(value, sort_keys=True)


class RoundWriter:
    """Publishes one answer of the model. It is used by one thread at a time."""

    def __init__(self, pub: Publisher, format: str = "", *, is_for_framework: bool = False) -> None:
        self.pub = pub
        self.is_for_framework = is_for_framework  # Which runs the calls, and knows them by its ids.
        self.format = format
        self.model = ""  # Set where a format's hosts differ in what they take back.
        self.for_next_block: dict[str, Any] = {}  # For its `keep`, whichever block that is.
        self.indexes: list[int] = []
        self.calls: list[Call] = []
        self.usage = Usage()
        self._parts: list[Part] = []
        self._prose: Part | None = None
        self._tags = ThinkTags()
        self._first_by_id: dict[str, Call] = {}
        self._calls_judged = 0  # By `lose_frame`.
        self._earlier_blocks = 0  # How many of `indexes` belong to rounds that have ended.
        self._ended = False

    def write_text(self, chunk: str) -> None:
        """Publish more of the answer. A section in think tags at its start is thinking."""
        if not chunk:
            return
        if self._tags.passed:
            self.prose("text").write(chunk)
        else:
            self._write_pieces(self._tags.feed(chunk))

    def running_text(self) -> Block | None:
        """Return the block that `write_text` would write to as things stand, if it has begun."""
        part = self._prose
        return part.block if part and self._tags.passed and part.start["type"] == "text" else None

    def flush_text(self) -> None:
        """Publish the text that was held back in case it began a tag."""
        self._write_pieces(self._tags.flush())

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
        self.flush_text()
        self.end_prose()
        given_id = "" if id is None else str(id)
        call = Call(self, given_id, fields or {}, self._first_by_id.get(given_id))
        if given_id:
            self._first_by_id.setdefault(given_id, call)
        self._parts.append(call)
        self.calls.append(call)
        return call

    def last_open(self) -> Part:
        """Return a block to carry what belongs to the round as a whole."""
        self.flush_text()
        usable = (part for part in reversed(self._parts) if not (part.closed or part.held))
        part = next(usable, None) or self.prose("thinking")
        part.begin()
        return part

    def pass_through(self, block: ContentBlock, **kept: Any) -> None:
        """Publish a finished block of the provider's own. Long strings follow as deltas."""
        self.flush_text()
        block = {field: _jsonable(value) for field, value in block.items()}
        if block["type"] in _OUR_TYPES:
            block["type"] = f"provider_{block['type']}"
        long = {k: v for k, v in block.items() if isinstance(v, str) and len(v) > MAX_DELTA_CHARS}
        part = self.part(block | dict.fromkeys(long, ""))
        for field, text in long.items():
            part.extend(field, text)
        part.keep(format=self.format, **kept)  # Last, so that a block cut short is not sent back.
        part.begin()
        part.close()

    def lose_frame(self) -> None:
        """Note that a frame was skipped, which any call under way may have needed."""
        for call in self.calls[self._calls_judged :]:
            if not (call.closed or call.whole):
                call.lost = True
        self._calls_judged = len(self.calls)

    def next_round(self, stop_reason: str) -> None:
        """End one answer of the model, where the same stream goes on to another."""
        self._close_parts()
        self._end_round(stop_reason)
        self.calls, self._first_by_id, self._calls_judged = [], {}, 0

    def finish(self, stop_reason: str, stop_sequence: str | None = None) -> str:
        """End a round that the provider finished, and return its stop reason."""
        if stop_reason in ("end_turn", "tool_use"):  # Hosts give either for either.
            asked = any(call.name or not call.empty for call in self.calls)
            stop_reason = "tool_use" if asked else "end_turn"
        self._close_parts()
        self._end(stop_reason, stop_sequence)
        return stop_reason

    def abandon(self) -> None:
        """End a round that failed. Its open blocks stay unfinished."""
        if self._ended:
            return
        self.flush_text()
        for call in self.calls:
            if call.name and not (call.closed or call.held) and (call.lost or not call.whole):
                call.report_loss()  # Or one with no arguments yet would later close as `{}`.
        self._end(CUT_OFF, None)

    def _write_pieces(self, pieces: list[Piece]) -> None:
        for kind, content in pieces:
            part = self.prose(kind)
            if kind == "thinking":
                part.keep(tag=self._tags.tag)
            part.write(content)

    def _close_parts(self) -> None:
        self.flush_text()
        for part in self._parts:
            part.close()
        self._parts, self._prose = [], None
        self.calls = [call for call in self.calls if not call.held]

    def _end(self, stop_reason: str, stop_sequence: str | None) -> None:
        self._ended = True
        usage = self.usage
        self.pub.usage(
            usage.input_tokens,
            usage.output_tokens,
            usage.cache_read_input_tokens,
            usage.cache_creation_input_tokens,
        )
        self._end_round(stop_reason, stop_sequence)

    def _end_round(self, stop_reason: str, stop_sequence: str | None = None) -> None:
        """Name the round's own blocks, since those of a parallel round may lie among them."""
        own, self._earlier_blocks = self.indexes[self._earlier_blocks :], len(self.indexes)
        self.pub.end_round(stop_reason, stop_sequence, indexes=own)


def mint_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


def _jsonable(value: object) -> Any:
    return b64encode(value).decode() if isinstance(value, bytes | bytearray) else value
