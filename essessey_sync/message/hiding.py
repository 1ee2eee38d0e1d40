"""A turn's events without what is hidden. It does no I/O.

An event keeps its id. One that holds nothing else is left out, as is one that cannot be read.
"""

from collections.abc import Iterable

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON, decode, encode
from essessey_sync.message import wire
from essessey_sync.message.hidden import BlockFilter
from essessey_sync.message.payloads import decode_delta
from essessey_sync.message.wire import BLOCK_DELTA

_WITH_CONTENT = frozenset({wire.MESSAGE_START, wire.BLOCK_START, BLOCK_DELTA, "interrupt"})


class Hider:
    """Give it every event of one turn, in order."""

    def __init__(self, words: frozenset[str]) -> None:
        self._filter = BlockFilter(words)
        self._shown: dict[int, str | None] = {}  # By index, the type of a block's content deltas.
        self._opening_left = 0
        self._shown_head: bytes | tuple[()] = ()  # How our deltas of the newest shown block begin.

    def feed(self, events: Iterable[Event]) -> list[Event]:
        kept = []
        for event in events:
            if event.data.startswith(self._shown_head) and not self._opening_left:
                kept.append(event)
                continue
            try:
                shown = self._delta(event) if event.event == BLOCK_DELTA else self._other(event)
            except (*NOT_JSON, LookupError, TypeError, AttributeError):
                shown = None
            if self._opening_left:  # Readers count the events that a continuing turn repeats.
                self._opening_left -= 1
                shown = shown or Event(wire.PING, wire.payload(wire.PING), event.id)
            if shown is not None:
                kept.append(shown)
        return kept

    def _delta(self, event: Event) -> Event | None:
        payload = decode_delta(event.data)
        index, kind = payload.index, payload.delta.type
        if index not in self._shown:
            return _delta(event, index, {"type": kind}) if kind == wire.LOST_DELTA else None
        if kind == self._shown[index]:
            return event
        delta = decode(event.data, wire.MAX_PAYLOAD_DEPTH)["delta"]
        cleaned = self._filter.cleaned(delta)
        is_emptied = len(cleaned) == 1 < len(delta)
        return None if is_emptied or kind == "thinking_delta" else _delta(event, index, cleaned)

    def _other(self, event: Event) -> Event | None:
        name = event.event
        if name == "message":  # A gateway may have dropped the names.
            payload = event.json()
            name = str(payload.get("type")) if isinstance(payload, dict) else name
            if name == BLOCK_DELTA:
                return self._delta(event)
        if name not in _WITH_CONTENT:
            return event
        payload = decode(event.data, wire.MAX_PAYLOAD_DEPTH)
        if name == wire.BLOCK_START:
            payload["content_block"] = self._start(payload["index"], payload["content_block"])
        elif name == wire.MESSAGE_START:
            message = payload["message"]
            self._opening_left = int((message.get("carried") or {}).get("events", 0))
            if blocks := message.get("content"):
                message["content"] = [self._start(*each) for each in enumerate(blocks)]
        elif isinstance(payload, dict) and "data" in payload:
            payload["data"] = self._filter.event_data(name, payload["data"])
        return Event(event.event, encode(payload), event.id)

    def _start(self, index: int, block: dict[str, object]) -> dict[str, object]:
        if (stand_in := self._filter.stand_in(block)) is not None:
            self._shown.pop(index, None)
            self._shown_head = ()
            return stand_in
        self._shown[index] = kind = wire.content_delta_type(block)
        self._shown_head = wire.delta_template(index, kind)[0] if kind else ()
        return self._filter.cleaned(block)


def _delta(event: Event, index: int, delta: dict[str, object]) -> Event:
    return Event(event.event, wire.payload(BLOCK_DELTA, index=index, delta=delta), event.id)
