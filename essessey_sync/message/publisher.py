"""The producer's side of a turn."""

import copy
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import TracebackType
from typing import Any, Self, TypeVar, get_args

from msgspec import Raw

from essessey_sync.core import loop
from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import decode, mend_surrogates
from essessey_sync.core.protocols import Sink
from essessey_sync.errors import ProtocolError, PublicError, TurnCancelled
from essessey_sync.message import wire
from essessey_sync.message.block import Block, has_content
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.ledger import Ledger
from essessey_sync.message.outbox import Lock, Outbox
from essessey_sync.message.parsed import CallState, ContentBlock, ErrorInfo, ParsedStream, Usage
from essessey_sync.message.wire import Ending

logger = logging.getLogger(__name__)

T = TypeVar("T")

Context = Callable[[], AbstractContextManager[object]]
"""Call it on the thread that hands work over, and enter the result on the one that does it."""

Producer = Callable[["Publisher"], object]

_EMPTY_FIELDS: dict[str, ContentBlock] = {
    "text": {"text": ""},
    "thinking": {"thinking": "", "signature": ""},
    "tool_use": {"input": {}},
}
# An EventSource gives its own meaning to "message" and "open".
_RESERVED_NAMES = wire.PROTOCOL_NAMES | {"message", "open"}
_MAX_NAME_LENGTH = 128


def mint_id(prefix: str = "") -> str:
    """Return 128 random bits, spelled so that they are safe in a URL, a key or a subject."""
    return prefix + secrets.token_urlsafe(16)


class ToolGuard:
    """What a hub has to say before tools run. With no hub there is nothing to wait for."""

    def round(self) -> AbstractContextManager[bool]:
        """Return what to enter around a round's tools. It gives whether they may start."""
        return nullcontext(True)

    def hand_over(self) -> None:
        """In a round that may not start, wait for the turn's end and raise `TurnCancelled`."""

    def store_calls(self) -> None:
        """Wait until the turn so far would survive this process."""

    def tool(self) -> AbstractContextManager[None]:
        """Return what to enter around one tool, or raise `TurnCancelled` if it must not start."""
        return nullcontext()


class Publisher:
    """Publishes one turn to `sink`, and owns its event ids and block indexes. It is thread-safe.

    As a context manager it starts the turn, and ends it with `finish()`, or with an `error` event
    if an exception passes through. `context` is entered by each thread that runs a tool.

    The sink is called under the publisher's lock. It may take a snapshot, but to stop the turn it
    raises: it must not publish or cancel from inside `emit`.

    The keywords from `epoch` on are for a hub. `epoch` starts each event id, `lock` is a reentrant
    lock to use, and `opening` holds the events that a continuing turn already has.
    `on_ending` is called once, without the lock, when the blocks are closed and the ending is
    known. It then owes the publisher a call of `send_ending`.
    """

    def __init__(
        self,
        sink: Sink,
        *,
        stream_id: object = None,
        message_id: str | None = None,
        model: str = "",
        context: Context = nullcontext,
        epoch: str | None = None,
        lock: Lock | None = None,
        opening: Sequence[Event] = (),
        on_ending: Callable[[Ending], None] | None = None,
        tool_guard: ToolGuard | None = None,
    ) -> None:
        self.stream_id = mint_id() if stream_id is None else str(stream_id)
        self.message_id = mint_id("msg_") if message_id is None else str(message_id)
        self.model = str(model or "")
        self.context = context
        self.may_block = True  # Whether the sink can wait, which keeps it off the shared loop.
        self.eager = False  # Whether tools run on the producer's own thread, for tests.
        self.first_block_at: float | None = None  # By `time.monotonic()`. A result is not one.
        self._outbox = Outbox(sink, epoch or mint_id(), lock)
        self._on_ending = on_ending
        self.tool_guard = tool_guard or ToolGuard()
        self.lock = self._outbox.lock  # Guards everything below.
        self._message = self._outbox.message
        self._open: dict[int, Block] = {}
        self._text: Block | None = None  # Where `text()` writes.
        self._thinking: Block | None = None  # Where `thinking()` writes.
        self._passing_thoughts: list[Block] = []  # Thinking that text or a call will close.
        self._ledger = Ledger()
        self._before_finish: dict[Callable[[], None], None] = {}
        self._cancel_callbacks: list[Callable[[], object]] = []
        self._stops: list[Ending] = []  # What each `cancel()` asked for. The first one counts.
        self._outbox.restore(opening)
        self.carried = self._message.carried  # If the turn continues a message.
        if (carried := self.carried) is not None:
            for index, block in self._message.blocks.items():
                self._ledger.add(index, block.start)
            self._ledger.carry_over(carried.round if carried.blocks else None)

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(
        self, kind: object, exception: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if exception is not None:
            self.fail(exception)
            return
        try:
            self.finish()
        except Exception as failure:
            self.fail(failure)
            raise

    # Content

    def start(self) -> None:
        """Send `message_start` and `ping`. Anything that publishes does this if needed."""
        with self.lock:
            self._outbox.require_live()
            self._send_start()

    def text(self, chunk: str) -> None:
        """Publish more of the answer."""
        with self.lock:
            block = self._text
            if block is None:
                if not self._has_content(chunk):
                    return
                block = self._text = self.open_block({"type": "text"})
            block.write_locked(chunk)

    def thinking(self, chunk: str) -> None:
        """Publish more of the model's reasoning."""
        with self.lock:
            block = self._thinking
            if block is None:
                if not self._has_content(chunk):
                    return
                block = self._thinking = self.open_block({"type": "thinking"})
            block.write_locked(chunk)

    def tool_call(self, id: str, name: str, input: Any = None) -> None:
        """Publish a whole call. `input` is its arguments, as a value or as JSON text."""
        arguments = wire.content_of({} if input is None else input, "A tool's input")
        with self.lock, self.open_tool_call(id, name) as call:
            call.write_unchecked(arguments)  # A cancel must not cut the call in two.

    def open_tool_call(self, id: str, name: str) -> Block:
        """Start a call whose argument JSON is written in fragments. Several may be open."""
        return self.open_block({"type": "tool_use", "id": id, "name": name})

    def has_tool_call(self, id: str) -> bool:
        return mend_surrogates(id) in self._ledger.answered

    def has_tool_result(self, id: str) -> bool:
        return self._ledger.answered.get(mend_surrogates(id), False)

    def tool_result(self, id: str, result: Any, *, is_error: bool = False) -> None:
        """Answer a call. Text is sent as it is, and any other value as JSON."""
        text = wire.content_of(result, "A tool's result")
        flag = {"is_error": True} if is_error else {}
        start = {"type": "tool_result", "tool_use_id": id, **flag}
        with self.lock, self.open_block(start) as block:
            block.write_unchecked(text)

    def mark_calls(self, states: Mapping[str, CallState]) -> None:
        """Publish what becomes of these calls, by id. `run_tools` does this.

        One in `"approval"` or `"result"` is pending, and one in `"running"` is never run again.
        """
        if unknown := set(states.values()) - set(get_args(CallState)):
            raise ProtocolError(f"{unknown.pop()!r} is not one of {get_args(CallState)}.")
        with self.lock:
            self.start()
            for id in states:
                if not self.has_tool_call(id) or self.has_tool_result(id):
                    raise ProtocolError(f"This turn has no unanswered call with the id {id!r}.")
            # With the usage so far, which the next part would otherwise lose with this process.
            usage = wire.counts(self._message.usage)
            payload = wire.payload(wire.BLOCK_STATUS, calls=states, usage=usage)
            self._outbox.record(wire.BLOCK_STATUS, payload)
            for id in states:
                self._ledger.settle(mend_surrogates(id))

    def call_state(self, id: str) -> CallState | None:
        return self._message.call_states.get(mend_surrogates(id))

    @property
    def has_pending(self) -> bool:
        """Whether a call waits for the client."""
        with self.lock:
            return not {"approval", "result"}.isdisjoint(self._message.call_states.values())

    def open_block(self, content_block: ContentBlock) -> Block:
        """Start any block. It stays open until it is closed or the turn ends."""
        try:
            kind = BlockState(0, content_block).type
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        # As readers will decode it, so that the ledger's ids are theirs even if one was mended.
        start = decode(wire.encode_value(content_block, "A block"))
        for field, empty in _EMPTY_FIELDS.get(kind, {}).items():
            if start.get(field) is None:
                start[field] = empty
        with self.lock:
            self.start()
            previous_round = self._ledger.check(start)
            index = len(self._message.blocks) + len(self._message.retracted)
            mark = {"previous_round": previous_round} if previous_round else {}
            payload = wire.payload(wire.BLOCK_START, index=index, content_block=start, **mark)
            self._close_implicit_blocks(kind)
            self._outbox.record(wire.BLOCK_START, payload)
            self._ledger.add(index, start)
            if self.first_block_at is None and kind != "tool_result":
                self.first_block_at = time.monotonic()
            if previous_round:
                self._message.stop_reason = None
            if len(self._open) > 2 * len(self._message.open_blocks):
                self._open = {at: block for at, block in self._open.items() if not block.closed}
            block = self._open[index] = Block(self._outbox, self._message.blocks[index])
            return block

    def open_passing_thought(self) -> Block:
        """Start a thinking block that the next text or tool call closes."""
        with self.lock:
            block = self.open_block({"type": "thinking"})
            self._passing_thoughts.append(block)
            return block

    def event(self, name: str, data: Any = None, key: object = None) -> None:
        """Publish an event of the application's own, with any JSON value.

        In the message, one with a `key` replaces the earlier event of that name and key.
        """
        if name in _RESERVED_NAMES:
            raise ProtocolError(f"{name!r} is a name of the protocol. Choose another.")
        if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()):
            raise ProtocolError(f"An event name is 1 to {_MAX_NAME_LENGTH} printable characters.")
        keyed = {} if key is None else {"key": str(key)}
        payload = wire.payload(name, data=Raw(wire.encode_value(data, "An event's data")), **keyed)
        with self.lock:
            self.start()
            self._outbox.record(name, payload)

    def usage(
        self,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cache_read_input_tokens: int = 0,
        cache_creation_input_tokens: int = 0,
    ) -> None:
        """Add to the turn's token counts, which go out with its ending."""
        counts = input_tokens, output_tokens, cache_read_input_tokens, cache_creation_input_tokens
        spent = Usage(*(int(count or 0) for count in counts))
        with self.lock:
            self.start()
            self._message.usage += spent

    def note_model(self, name: str) -> None:
        """Record which model is answering, to go out with the ending. `relay` calls it."""
        with self.lock:
            if name and not self._outbox.ended:
                self.start()
                self._message.model = mend_surrogates(name)

    def begin_round(self) -> None:
        """Record that an answer of the model begins. It replaces any round that failed.

        `relay` calls it.
        """
        with self.lock:
            self.start()
            self._close_implicit_blocks("text")
            if indexes := self._ledger.begin_round():
                self._retract(indexes)

    def end_round(
        self,
        stop_reason: str,
        stop_sequence: str | None = None,
        *,
        indexes: Collection[int] | None = None,
    ) -> None:
        """Record how one answer of the model ended: a stop reason, or `"error"` if it was cut off.

        The turn stays open, and its stop reason defaults to this one. `relay` calls it.
        `indexes` names the round's blocks, for when other threads publish at the same time.
        """
        if stop_reason != wire.CUT_OFF:
            _check_stop_reason(stop_reason)
        with self.lock:
            self.start()
            self._close_implicit_blocks("text")
            ending = Ending(stop_reason, stop_sequence)
            self._message.stop_reason = self._ledger.end_round(ending, indexes)

    def retract_round(self) -> None:
        """Take back the newest round, whether it failed, finished or is under way.

        Its usage stays. So does a call that has a result, with the blocks before that result.
        """
        with self.lock:
            self.start()
            if indexes := self._ledger.retract_round():
                self._retract(indexes)
                self._message.stop_reason = None
            self._close_implicit_blocks("text")

    def run_async(self, awaitable: Awaitable[T]) -> T:
        """Run `awaitable` on the process's event loop, and wait for its result.

        It gets a copy of the caller's context variables. A stop cancels it, and raises
        `TurnCancelled` here without waiting for its cleanup.
        """
        try:
            loop.require_off_loop()
            self.raise_if_cancelled()
        except Exception:
            loop.discard(awaitable)
            raise
        future = loop.submit(awaitable)
        try:
            with self.on_cancel(future.cancel):
                return future.result()
        except Exception:
            self.raise_if_cancelled()
            raise
        finally:
            future.cancel()  # In case it was the wait that was interrupted.

    def snapshot(self, indexes: Collection[int] | None = None) -> ParsedStream:
        """Return the turn so far, or only the blocks with these indexes."""
        with self.lock:
            return self._message.snapshot(indexes)

    # Endings. The first one counts, and later ones do nothing.

    def finish(self, stop_reason: str | None = None, stop_sequence: str | None = None) -> None:
        """Close what is open and end the turn.

        The reason defaults to the last round's, else `tool_use` if a call has no result, else
        `end_turn`. A turn that the sink or the last round left incomplete fails instead.
        """
        if stop_reason is not None:
            _check_stop_reason(stop_reason)
        stop_sequence = None if stop_sequence is None else str(stop_sequence)
        with suppress(TurnCancelled):
            for flush in list(self._before_finish):
                flush()
        with self.lock:
            if self._outbox.cancelled:
                return
            if self._outbox.failure is not None:
                ending = Ending(error=wire.public_error(self._outbox.failure))
            elif stop_reason is not None:
                ending = Ending(stop_reason, stop_sequence)
            elif self.has_pending:
                ending = Ending("tool_use")
            else:
                ending = self._ledger.default_ending()
        self._end(ending)

    def fail(self, exception: BaseException) -> None:
        """End the turn with an `error`. Only a `PublicError` shows its text to the client."""
        if isinstance(exception, TurnCancelled):
            self.cancel()
        elif not self._outbox.cancelled:
            if not isinstance(exception, PublicError):
                logger.error("The producer of %s failed.", self.message_id, exc_info=exception)
            with suppress(Exception):  # The sink may be what failed, and the first cause matters.
                self._end(Ending(error=wire.public_error(exception)))

    def cancel(self, error: ErrorInfo | None = None, *, wake: bool = True) -> None:
        """Stop the turn from any thread: as `cancelled`, or as failed with `error`.

        Without `wake` it skips the callbacks of `on_cancel`, for when one of them is stuck.
        """
        if not isinstance(error, ErrorInfo | None):
            raise TypeError(f"cancel() takes an ErrorInfo or nothing, not {type(error).__name__}.")
        if self._outbox.ended:
            return
        self._stops.append(Ending(error=error) if error else Ending("cancelled"))
        self._outbox.cancelled = True  # Without the lock, which a busy producer may hog.
        for callback in list(self._cancel_callbacks) if wake else ():
            try:
                callback()
            except Exception:
                logger.exception("A cancel callback failed.")
        self._end(self._stops[0])

    @property
    def cancelled(self) -> bool:
        """Whether the turn was stopped from outside. Publishing then raises `TurnCancelled`."""
        return self._outbox.cancelled

    def raise_if_cancelled(self) -> None:
        if self._outbox.cancelled:
            self._outbox.require_live()

    @contextmanager
    def on_cancel(self, callback: Callable[[], object]) -> Iterator[None]:
        """Within the `with`, have a cancel call `callback` on the cancelling thread.

        Use it to wake a producer that is blocked. It may be called more than once.
        """
        self._cancel_callbacks.append(callback)
        try:
            self.raise_if_cancelled()
            yield
        finally:
            self._cancel_callbacks.remove(callback)

    def before_finish(self, flush: Callable[[], None]) -> Callable[[], object]:
        """Have `finish()` call `flush` first. Returns a function that withdraws the request."""
        self._before_finish[flush] = None
        return lambda: self._before_finish.pop(flush, None)

    def preview(self, ending: Ending) -> ParsedStream:
        """Return the message that readers will have if the turn ends this way."""
        with self.lock:
            message = copy.copy(self._message)  # An ending changes no block.
            for name, payload in self._last_payloads(ending):
                message.feed(Event(name, payload))
            return message.snapshot()

    def send_ending(self, ending: Ending) -> None:
        """Send the turn's last events. Only `on_ending` has cause to call this."""
        with self.lock:
            for name, payload in self._last_payloads(ending):
                self._outbox.record(name, payload)

    def _last_payloads(self, ending: Ending) -> list[tuple[str, bytes]]:
        message = self._message
        return ending.payloads(message.usage, "" if message.model == self.model else message.model)

    def _end(self, ending: Ending) -> None:
        with self.lock:
            if self._outbox.ended:
                return
            try:
                self._send_start()
                if ending.error is None:  # A failed turn's open blocks stay unfinished.
                    for block in self._open.values():
                        block.close()
            except Exception as failure:
                logger.exception("The sink of %s failed as the turn ended.", self.message_id)
                ending = Ending(error=wire.public_error(failure))
            self._outbox.ended = True
            # Forgotten, so that no reference cycle keeps the turn in memory.
            conclude, self._on_ending = self._on_ending or self.send_ending, None
        conclude(ending)

    def _send_start(self) -> None:
        if not self._message.started:
            start = wire.message_start(self.message_id, self.stream_id, self.model)
            self._outbox.record(wire.MESSAGE_START, start)
            self._outbox.send(wire.PING, wire.payload(wire.PING))

    def _retract(self, indexes: list[int]) -> None:
        self._outbox.record(wire.BLOCK_RETRACT, wire.payload(wire.BLOCK_RETRACT, indexes=indexes))

    def _has_content(self, chunk: object) -> bool:
        self._outbox.require_live()
        return has_content(chunk)

    def _close_implicit_blocks(self, next_kind: str) -> None:
        closing = [block for block in (self._thinking, self._text) if block is not None]
        self._text = self._thinking = None
        if next_kind in ("text", "tool_use"):
            closing += self._passing_thoughts
            self._passing_thoughts = []
        for block in closing:
            block.close()


def _check_stop_reason(stop_reason: str) -> None:
    if stop_reason not in wire.STOP_REASONS:
        known = ", ".join(sorted(wire.STOP_REASONS))
        raise ProtocolError(f"{stop_reason!r} is not a stop reason. Use one of: {known}.")
