"""The names and payloads of a turn's events. docs/wire.md is the specification."""

from typing import Any

import msgspec

from essessey_sync.core.jsontext import MAX_DEPTH, decode, encode, may_be_too_deep
from essessey_sync.errors import ProtocolError, PublicError, UpstreamError
from essessey_sync.message.parsed import ContentBlock, ErrorInfo, Usage

MESSAGE_START = "message_start"
PING = "ping"
BLOCK_START = "content_block_start"
BLOCK_DELTA = "content_block_delta"
BLOCK_STOP = "content_block_stop"
BLOCK_RETRACT = "content_block_retract"
BLOCK_STATUS = "content_block_status"
MESSAGE_DELTA = "message_delta"
MESSAGE_STOP = "message_stop"
ERROR = "error"

TERMINAL = frozenset({MESSAGE_STOP, ERROR})
PROTOCOL_NAMES = TERMINAL.union(
    {MESSAGE_START, PING, MESSAGE_DELTA},
    {BLOCK_START, BLOCK_DELTA, BLOCK_STOP, BLOCK_RETRACT, BLOCK_STATUS},
)
STOP_REASONS = frozenset(
    {"end_turn", "tool_use", "max_tokens", "stop_sequence", "refusal", "pause_turn", "cancelled"}
)
FRAMES_SKIPPED = "frames_skipped"  # The event that counts a provider's unreadable frames.
LOST_DELTA = "lost_delta"  # The delta that says a call lacks some of its arguments.
CUT_OFF = "error"
"""How a round ended when its provider failed. It is never a turn's stop reason."""

# Escaping makes a character up to six bytes, and thinking is sent twice: this stays under 64 KiB.
MAX_DELTA_CHARS = 5000

MAX_PAYLOAD_DEPTH = MAX_DEPTH + 4  # A `message_start` wraps a call's input in four more levels.

DELTA_FIELDS = {
    "text_delta": ("text",),
    # Anthropic's clients read the first, and the Go library the second.
    "thinking_delta": ("thinking", "text"),
    "input_json_delta": ("partial_json",),
    "json_partial": ("text",),
}
_CONTENT_DELTAS = {
    "text": "text_delta",
    "thinking": "thinking_delta",
    "tool_result": "json_partial",
}


def content_delta_type(block: ContentBlock) -> str | None:
    """Return the type of the deltas that carry this block's content, if we know it."""
    kind: str = block["type"]
    return "input_json_delta" if kind.endswith("tool_use") else _CONTENT_DELTAS.get(kind)


def delta_template(index: int, delta_type: str) -> list[bytes]:
    """Return a delta's payload in pieces, to be joined by its content as a JSON string."""
    delta = {"type": delta_type, **dict.fromkeys(DELTA_FIELDS[delta_type])}
    return payload(BLOCK_DELTA, index=index, delta=delta).split(b"null")


def payload(name: str, /, **fields: Any) -> bytes:
    return encode({"type": name, **fields})


def encode_value(value: Any, what: str) -> bytes:
    """Return a value of the producer's as JSON, unless it is nested too deeply to publish."""
    too_deep = f"{what} cannot be nested more than {MAX_DEPTH} levels deep."
    try:
        data = encode(value)
    except RecursionError:
        raise ProtocolError(too_deep) from None
    if may_be_too_deep(data):
        try:
            decode(data)
        except (ValueError, RecursionError):
            raise ProtocolError(too_deep) from None
    return data


def content_of(value: Any, what: str) -> str:
    """Return text as it is, and any other value as JSON."""
    return value if isinstance(value, str) else encode_value(value, what).decode()


def message_start(
    message_id: str, stream_id: str, model: str, usage: Usage | None = None, **more: Any
) -> bytes:
    message: dict[str, Any] = {
        "id": message_id,
        "stream_id": stream_id,
        "type": "message",
        "role": "assistant",
        "content": [],
        "model": model,
        "stop_reason": None,
        "stop_sequence": None,
        "usage": counts(usage or Usage()),
        **more,
    }
    return payload(MESSAGE_START, message=message)


class Ending(msgspec.Struct, frozen=True):
    """How a turn ends: with a stop reason, or with an error."""

    stop_reason: str | None = None
    stop_sequence: str | None = None
    error: ErrorInfo | None = None

    def payloads(self, usage: Usage, model: str = "") -> list[tuple[str, bytes]]:
        """Return the names and payloads of the turn's last events. `model` corrects the start's."""
        named = {"model": model} if model else {}
        if self.error is not None:
            spent = {"usage": counts(usage)} if usage else {}
            return [(ERROR, payload(ERROR, error=self.error, **spent, **named))]
        delta = {"stop_reason": self.stop_reason, "stop_sequence": self.stop_sequence, **named}
        return [
            (MESSAGE_DELTA, payload(MESSAGE_DELTA, delta=delta, usage=counts(usage))),
            (MESSAGE_STOP, payload(MESSAGE_STOP)),
        ]


def public_error(exception: BaseException) -> ErrorInfo:
    """Return what a client may be told of `exception`."""
    if isinstance(exception, PublicError):
        return ErrorInfo(exception.code, str(exception))
    if isinstance(exception, UpstreamError):
        return ErrorInfo(exception.code, "The model's answer failed or was cut off.")
    return ErrorInfo("internal_error", "Something went wrong while producing the answer.")


def counts(usage: Usage) -> dict[str, int]:
    named = msgspec.structs.asdict(usage)
    return {name: n for name, n in named.items() if n or not name.startswith("cache_")}
