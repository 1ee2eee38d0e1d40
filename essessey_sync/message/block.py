"""The writing end of one content block."""

import re
from functools import lru_cache
from typing import Any

from msgspec import Raw

from essessey_sync.core.jsontext import encode, encode_plain, mend_surrogates
from essessey_sync.core.protocols import Closing
from essessey_sync.errors import ProtocolError
from essessey_sync.message import wire
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.outbox import Outbox
from essessey_sync.message.wire import BLOCK_DELTA, MAX_DELTA_CHARS

_has_surrogate = re.compile("[\ud800-\udfff]").search
_delta_template = lru_cache(256)(wire.delta_template)  # Shared, to stay in the CPU's cache.


class Block(Closing):
    """An open block, from `pub.open_block()` or `pub.open_tool_call()`. It is thread-safe."""

    __slots__ = ("_half_pair", "_outbox", "_state", "_template")

    def __init__(self, outbox: Outbox, state: BlockState) -> None:
        self._outbox = outbox
        self._state = state
        self._template = state.delta_type and _delta_template(state.index, state.delta_type)
        self._half_pair = ""  # A high surrogate that waits for the next chunk.

    @property
    def index(self) -> int:
        return self._state.index

    @property
    def closed(self) -> bool:
        return self._state.closed

    def write(self, chunk: str) -> None:
        """Publish more of the block's text, thinking, argument JSON or result."""
        with self._outbox.lock:
            self.write_locked(chunk)

    def write_locked(self, chunk: str) -> None:
        outbox, state, template = self._outbox, self._state, self._template
        if outbox.cancelled or outbox.ended or state.closed or not template:
            self._require_open()
            raise ProtocolError(f"A {state.type!r} block has no content to write. Use delta().")
        if type(chunk) is str and 0 < len(chunk) <= MAX_DELTA_CHARS and not self._half_pair:
            if chunk.isascii():
                outbox.send(BLOCK_DELTA, encode_plain(chunk).join(template))
                state.parts.append(chunk)
            elif _has_surrogate(chunk):
                self.write_unchecked(chunk)
            else:
                self._send(chunk)
        else:
            self.write_unchecked(chunk)
        if len(state.parts) > state.max_parts:
            state.join_fragments()

    def write_unchecked(self, chunk: str) -> None:
        """Write with the lock held, even if a cancel is waiting for it."""
        if has_content(chunk):
            text = "".join((self._half_pair, chunk))
            self._half_pair = text[-1] if "\ud800" <= text[-1] <= "\udbff" else ""
            text = mend_surrogates(text.removesuffix(self._half_pair))
            for start in range(0, len(text), MAX_DELTA_CHARS):
                self._send(text[start : start + MAX_DELTA_CHARS])

    def delta(self, delta: dict[str, Any]) -> None:
        """Publish any delta, such as a `signature_delta` or a `citations_delta`."""
        if not isinstance(delta, dict) or not isinstance(delta.get("type"), str):
            raise ProtocolError("A delta is a dict with a string 'type'.")
        with self._outbox.lock:
            self._require_open()
            if delta["type"] == self._state.delta_type:
                fields = wire.DELTA_FIELDS[delta["type"]]
                self.write_locked(next(filter(None, map(delta.get, fields)), ""))
            else:
                checked = Raw(wire.encode_value(delta, "A delta"))
                payload = wire.payload(BLOCK_DELTA, index=self.index, delta=checked)
                self._outbox.record(BLOCK_DELTA, payload)

    def close(self) -> None:
        """End the block. Safe to repeat, and after the turn has ended."""
        with self._outbox.lock:
            if self._state.closed or self._outbox.ended:
                return
            if self._half_pair:
                self._half_pair = ""
                self._send("\ufffd")
            if self._outbox.cancelled and self._state.type == "tool_use":
                self._disown_if_empty()
            self._outbox.record(wire.BLOCK_STOP, wire.payload(wire.BLOCK_STOP, index=self.index))

    def _disown_if_empty(self) -> None:
        """A call that is stopped before its arguments would read as a whole one with none."""
        if not (self._state.arguments.strip() or self._state.damaged):
            payload = wire.payload(BLOCK_DELTA, index=self.index, delta={"type": wire.LOST_DELTA})
            self._outbox.record(BLOCK_DELTA, payload)

    def _send(self, text: str) -> None:
        self._outbox.send(BLOCK_DELTA, encode(text).join(self._template or ()))
        self._state.parts.append(text)

    def _require_open(self) -> None:
        self._outbox.require_live()
        if self._state.closed:
            raise ProtocolError(f"Block {self.index} is closed.")


def has_content(chunk: object) -> bool:
    """False for `""`, and for the None that SDKs give as an empty delta."""
    if chunk is not None and not isinstance(chunk, str):
        raise TypeError(f"Expected text as str, and got {type(chunk).__name__}.")
    return bool(chunk)
