"""A run of events with each block's content in one delta."""

from collections.abc import Sequence

from essessey_sync.core.event import Event
from essessey_sync.core.jsontext import NOT_JSON, encode
from essessey_sync.message import payloads, wire


def merge_deltas(events: Sequence[Event]) -> Sequence[Event]:
    """Each merged delta lies where the first of its fragments did, and has no id.

    The events must keep the rules of blocks, as those of a hub's turn do.
    """
    merged: list[Event] = []
    runs: dict[tuple[int, str], tuple[int, list[str]]] = {}  # A place in `merged`, and fragments.
    for event in events:
        if event.event == wire.BLOCK_DELTA:
            try:
                payload = payloads.decode_delta(event.data)
            except NOT_JSON:
                return events
            delta = payload.delta
            content = delta.thinking or delta.text or delta.partial_json
            if content and delta.type in wire.DELTA_FIELDS:
                if run := runs.get((payload.index, delta.type)):
                    run[1].append(content)
                    continue
                runs[payload.index, delta.type] = len(merged), [content]
        merged.append(event)
    for (index, kind), (at, fragments) in runs.items():
        if len(fragments) > 1:
            data = encode("".join(fragments)).join(wire.delta_template(index, kind))
            merged[at] = Event(wire.BLOCK_DELTA, data)
    return merged
