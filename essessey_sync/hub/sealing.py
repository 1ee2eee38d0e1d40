"""A turn's ending as the store keeps it."""

import time
from collections.abc import Sequence

from essessey_sync.core.event import Event
from essessey_sync.hub import failures
from essessey_sync.hub.replica import Replica
from essessey_sync.hub.settings import Settings
from essessey_sync.message.wire import Ending
from essessey_sync.stores.turns import Chunk, Duty, Seal, pack_events


def name_of(ending: Ending) -> str:
    if ending.error is not None:
        return failures.HANDED_OVER if ending.error.recovering else "failed"
    return "cancelled" if ending.stop_reason == "cancelled" else "completed"


def seal_for(
    replica: Replica, settings: Settings, ending: Ending, events: Sequence[Event], has_pending: bool
) -> Seal:
    """`events` are the turn's last, which its log does not have yet."""
    name, record = name_of(ending), replica.record
    debts: dict[Duty, float] = {}
    if settings.on_end is not None:  # This process calls it next, and renews the debt meanwhile.
        debts["on_end"] = settings.lease_term
    elif record.has_on_end:  # The hub that created the turn will call it.
        debts["on_end"] = 0
    if name == failures.HANDED_OVER:
        debts["recover"] = 0
    is_paused = name == "completed" and has_pending
    keep = max(settings.pause_ttl, settings.ttl) if is_paused else settings.ttl
    last = Chunk(replica.log.published + len(events), pack_events(events), name)
    return Seal(last, max(time.time(), record.started_at), keep, debts)
