"""The events with which a turn continues the message of an earlier one. It does no I/O.

The rules that it keeps:

- Finished rounds are carried over, each block in as few deltas as fit. An unfinished round is left
  out. A round is finished if the turn completed, or if any of its calls has a state or a result.
- Only calls that wait for an answer take one, and they take nothing but a decision or a result.
- Afterwards every call has a result, is ready to run or still waits. So one that may have started
  is never started again.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import encode, mend_surrogates
from essessey_sync.errors import BadAnswer, ProtocolError, PublicError
from essessey_sync.message import wire
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.changes import BlockStarted, EventPublished
from essessey_sync.message.outbox import join_event_id
from essessey_sync.message.parsed import CONTENT_FIELDS, AppEvent, ContentBlock, Pending

MAY_HAVE_RUN = (
    "The tool call was interrupted and has no result. It may or may not have taken effect, "
    "so do not repeat it without checking."
)
NOT_RUN = "The tool was not run."
_DENIED = "The user denied this call, so it was not run."
_CAN_GO_ON = ("tool_use", "max_tokens", "pause_turn")

_Payload = tuple[str, bytes]


class Answers(NamedTuple):
    """By call id, as the client gave them."""

    approvals: Mapping[str, object] = {}
    results: Mapping[str, object] = {}


class Ids(NamedTuple):
    """Of the turn that continues."""

    epoch: str
    message_id: str
    stream_id: str
    model: str
    part: int


def opening_events(earlier: Sequence[Event], ids: Ids, answers: Answers | None) -> list[Event]:
    """`earlier` is a whole turn. Raises `BadAnswer` unless any `answers` fit its calls."""
    past = _Past(earlier)
    if answers is not None:
        _check(past.message, answers)
    answers = answers or Answers()
    carried = [(wire.PING, wire.payload(wire.PING)), *past.payloads()]
    header = {"events": len(carried) + 1, "blocks": len(past.blocks), "round": past.last_round}
    header |= _about_the_pause(past.message, answers)
    model = past.message.model or ids.model
    start = wire.message_start(
        ids.message_id, ids.stream_id, model, past.message.usage, part=ids.part, carried=header
    )
    payloads = [(wire.MESSAGE_START, start), *carried, *past.settle_calls(answers)]
    return [
        Event(name, data, join_event_id(ids.epoch, number))
        for number, (name, data) in enumerate(payloads, 1)
    ]


def _about_the_pause(earlier: Accumulator, answers: Answers) -> dict[str, object]:
    """Name the answered calls, and go on naming them until a turn completes."""
    about: dict[str, object] = {}
    answered = dict.fromkeys(answers.approvals, "approval")
    for id, result in answers.results.items():
        answered[id] = "text" if isinstance(result, str | PublicError) else "json"
    if earlier.status != "completed":
        about["interrupted"] = True
        answered = earlier.carried.answered if earlier.carried else {}
    return about | ({"answered": answered} if answered else {})


def _check(message: Accumulator, answers: Answers) -> None:
    pending = message.snapshot().pending
    for name, kind, given in zip(Answers._fields, ("approval", "result"), answers, strict=True):
        if not isinstance(given, Mapping):
            raise BadAnswer(f"{name} maps the ids of calls to answers, not {type(given).__name__}.")
        _check_ids(kind, given, pending)
    for id, decision in answers.approvals.items():
        if not isinstance(decision, bool | str):
            raise BadAnswer(
                f"The approval of {id!r} is true, false, or text as the reason for a denial, "
                f"not {type(decision).__name__}."
            )
    if message.status == "completed" and message.stop_reason not in _CAN_GO_ON and not pending:
        raise BadAnswer("The answer is complete, so there is nothing to continue.")


def _check_ids(kind: str, given: Mapping[str, object], pending: list[Pending]) -> None:
    wanted = dict.fromkeys(each.call.id for each in pending if each.kind == kind)
    for id in given:
        if id not in wanted:
            raise BadAnswer(f"No call with the id {id!r:.100} waits for its {kind}.")
    for id in wanted:
        if id not in given:
            raise BadAnswer(f"The call {id!r:.100} waits for its {kind}, and got none.")


class _Past:
    """The earlier turn, and what is kept of it."""

    def __init__(self, events: Sequence[Event]) -> None:
        self.message = Accumulator(quiet=True)
        self._order: dict[object, BlockState | AppEvent] = {}
        self._starts: dict[int, ContentBlock] = {}
        self._details: defaultdict[int, list[Any]] = defaultdict(list)
        for event in events:
            self._take(event)
        self.blocks = self._finished_blocks()
        self._answered = {b.start["tool_use_id"] for b in self.blocks if b.type == "tool_result"}
        self._unanswered = [
            block.start["id"]
            for block in self.blocks
            if block.type == "tool_use" and block.start["id"] not in self._answered
        ]

    @property
    def last_round(self) -> str:
        """How the last round that is kept ended."""
        last = next((b for b in reversed(self.blocks) if b.type != "tool_result"), None)
        if last is not None and last.round_stop is not None:
            return last.round_stop
        if self.message.status == "completed":
            return self.message.stop_reason or "end_turn"
        if self.message.carried and len(self.blocks) == self.message.carried.blocks:
            return self.message.carried.round
        return "tool_use"

    def payloads(self) -> Iterator[_Payload]:
        indexes = {block: index for index, block in enumerate(self.blocks)}
        round_stop = None
        for item in self._order.values():
            if isinstance(item, AppEvent):
                keyed = {} if item.key is None else {"key": item.key}
                yield item.name, wire.payload(item.name, data=item.data, **keyed)
            elif item in indexes:
                mark = round_stop if item.starts_round else None
                details = self._details[item.index]
                yield from _block(
                    indexes[item], self._starts[item.index], item.content, details, mark
                )
                round_stop = item.round_stop
        states = self.message.call_states
        if kept := {id: states[id] for id in self._unanswered if id in states}:
            yield wire.BLOCK_STATUS, wire.payload(wire.BLOCK_STATUS, calls=kept)

    def settle_calls(self, answers: Answers) -> Iterator[_Payload]:
        index, states = len(self.blocks), self.message.call_states
        if approved := {id: "ready" for id, given in answers.approvals.items() if given is True}:
            yield wire.BLOCK_STATUS, wire.payload(wire.BLOCK_STATUS, calls=approved)
        for id in self._unanswered:
            flags = {"is_error": True}
            if id in answers.results:
                text, flags = _client_result(id, answers.results[id])
            elif (reason := answers.approvals.get(id, True)) is not True:
                text = f"{_DENIED} The reason: {reason}" if reason else _DENIED
                flags["denied"] = True
            elif states.get(id, "running") != "running":
                continue
            elif id not in states and self.message.status == "completed":
                text = NOT_RUN
            else:
                text = MAY_HAVE_RUN
            start = {"type": "tool_result", "tool_use_id": id, **flags}
            yield from _block(index, start, mend_surrogates(text))
            index += 1

    def _take(self, event: Event) -> None:
        changes = self.message.feed(event)
        for change in changes:
            if isinstance(change, BlockStarted):
                block = self._order[change.block] = change.block
                self._starts[block.index] = dict(block.start)
            elif isinstance(change, EventPublished):
                name, key = change.event.name, change.event.key
                self._order[len(self._order) if key is None else (name, key)] = change.event
        if event.event == wire.BLOCK_DELTA and not changes:
            payload = event.json()
            self._details[payload["index"]].append(payload["delta"])

    def _finished_blocks(self) -> list[BlockState]:
        message = self.message
        blocks = list(message.blocks.values())
        if message.status != "completed":
            settled = {b.start["tool_use_id"] for b in blocks if b.type == "tool_result"}
            settled |= message.call_states.keys()
            first_own = message.carried.blocks if message.carried else 0
            start = max((at for at, b in enumerate(blocks) if b.starts_round), default=0)
            start = max(start, first_own)
            if not any(b.type == "tool_use" and b.start["id"] in settled for b in blocks[start:]):
                blocks[start:] = [block for block in blocks[start:] if block.type == "tool_result"]
        return [block for block in blocks if block.closed]


def _client_result(id: str, result: object) -> tuple[str, dict[str, bool]]:
    if isinstance(result, PublicError):
        return str(result), {"is_error": True}
    try:
        return wire.content_of(result, "A result"), {}
    except (ProtocolError, TypeError) as error:
        raise BadAnswer(f"The result of {id!r:.100} cannot be used: {error}") from None


def _block(
    index: int,
    start: ContentBlock,
    content: str,
    details: Sequence[Any] = (),
    previous_round: str | None = None,
) -> Iterator[_Payload]:
    if (field := CONTENT_FIELDS.get(start["type"])) in start:  # `content` has what it carried.
        start = {**start, str(field): ""}
    mark = {"previous_round": previous_round} if previous_round else {}
    yield wire.BLOCK_START, wire.payload(wire.BLOCK_START, index=index, content_block=start, **mark)
    if (delta_type := wire.content_delta_type(start)) is not None:
        template = wire.delta_template(index, delta_type)
        for at in range(0, len(content), wire.MAX_DELTA_CHARS):
            yield wire.BLOCK_DELTA, encode(content[at : at + wire.MAX_DELTA_CHARS]).join(template)
    for delta in details:
        yield wire.BLOCK_DELTA, wire.payload(wire.BLOCK_DELTA, index=index, delta=delta)
    yield wire.BLOCK_STOP, wire.payload(wire.BLOCK_STOP, index=index)
