"""The parts of the wire's payloads that a reader needs, as types to decode them into."""

from typing import Any

from msgspec import Struct, json

from essessey_sync.message.parsed import CallState


class Content(Struct, gc=False):
    type: str
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None


class BlockDelta(Struct, gc=False):
    index: int
    delta: Content


decode_delta = json.Decoder(BlockDelta).decode


class BlockStart(Struct):
    index: int
    content_block: dict[str, Any]
    previous_round: str | None = None


class BlockStop(Struct):
    index: int


class BlockRetract(Struct):
    indexes: set[int]


class BlockStatus(Struct):
    calls: dict[str, CallState]
    usage: dict[str, Any] | None = None


class Carried(Struct):
    """How much of a continuing turn's start repeats the turns before it."""

    events: int
    blocks: int
    round: str  # How the last round among them ended.
    # By call id, what the last pause was answered with: "approval", or a result's "text" or "json".
    answered: dict[str, str] = {}
    interrupted: bool = False  # The turn before did not complete.


class Message(Struct):
    id: str | None = None
    content: list[dict[str, Any]] | None = None
    stream_id: str | None = None
    model: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None
    usage: dict[str, Any] | None = None
    carried: Carried | None = None


class MessageStart(Struct):
    message: Message


class MessageDelta(Struct):
    delta: Message
    usage: dict[str, Any] | None = None
