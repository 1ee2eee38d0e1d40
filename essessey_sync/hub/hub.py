"""The hub: where turns are started and found."""

import logging
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Unpack

from essessey_sync import stores
from essessey_sync.core.process import PerProcess
from essessey_sync.core.protocols import Sink
from essessey_sync.errors import ConfigurationError, EssesseyError, StoreUnavailable, TurnNotFound
from essessey_sync.hub import shutdown
from essessey_sync.hub.host import Host, Request
from essessey_sync.hub.names import Name, Owner, is_turn_id, name_text, owner_text
from essessey_sync.hub.publisher import Job, OnFinish
from essessey_sync.hub.runtime import Runtime
from essessey_sync.hub.settings import Options, Settings
from essessey_sync.hub.turn import NoTurn, Turn, make_job
from essessey_sync.message.outbox import split_event_id
from essessey_sync.message.publisher import Producer, mint_id
from essessey_sync.stores import EventStore
from essessey_sync.stores.base import key_for
from essessey_sync.stores.turns import TurnRecord

logger = logging.getLogger(__name__)


class Hub:
    """Runs turns that outlive their connections. `store` is a store or its URL.

    It opens nothing until it is used, and starts afresh in a forked child.
    """

    def __init__(self, store: EventStore | str = "memory://", **options: Unpack[Options]) -> None:
        self._state = lazy_runtime(store, Settings.from_options(options), Host())

    def create(
        self,
        *,
        owner: Owner,
        stream_id: Name | None = None,
        message_id: Name | None = None,
        model: str = "",
        replace: bool = False,
    ) -> Turn:
        """Reserve the stream's next turn, for `turn.start` or `hub.run`.

        Raises `TurnInProgress` if one is live, unless `replace` says to cancel that one.
        """
        return self._create(None, owner, stream_id, message_id, model, replace)

    def start(
        self,
        produce: Producer,
        *,
        owner: Owner,
        stream_id: Name | None = None,
        message_id: Name | None = None,
        model: str = "",
        replace: bool = False,
        sinks: Iterable[Sink] = (),
        on_finish: OnFinish | None = None,
        max_duration: float | None = None,
    ) -> Turn:
        """Create a turn, and run `produce(pub)` on a thread."""
        job = make_job(produce, sinks, on_finish, max_duration)
        return self._create(job, owner, stream_id, message_id, model, replace)

    def run(
        self,
        turn_id: str,
        produce: Producer,
        *,
        sinks: Iterable[Sink] = (),
        on_finish: OnFinish | None = None,
        max_duration: float | None = None,
    ) -> None:
        """Produce a created turn on this thread, in any process, and raise what `produce` raises.

        Returns quietly if the turn is already claimed or over, or when it is cancelled.
        """
        job = make_job(produce, sinks, on_finish, max_duration)
        if not (isinstance(turn_id, str) and is_turn_id(turn_id)):
            raise ValueError("turn_id must be the `id` of a turn from hub.create().")
        runtime = self._runtime()
        if (run := runtime.claim(turn_id, job, limited=False)) is not None:
            run.produce_here()
        elif not runtime.store.shared and runtime.store.lookup(turn_id) is None:
            logger.warning("Turn %s is not in this process's memory:// store.", turn_id)

    def get(self, stream_id: Name, *, owner: Owner) -> Turn:
        """Return the stream's newest turn, or raise `TurnNotFound`."""
        turn = self.find(stream_id, owner=owner)
        if turn is None:
            raise TurnNotFound("This stream has no turn.")
        return turn

    def find(self, stream_id: Name, *, owner: Owner, live: bool = False) -> Turn | None:
        """Return the stream's newest turn or None. `live` passes over one that has ended."""
        key = key_for(owner_text(owner), name_text("stream_id", stream_id))
        runtime, _ = self._enter()
        runtime.keeper.ensure_running()
        # A turn that runs here can be followed and stopped even if the store is down or lost it.
        try:
            record = runtime.store.newest(key) or runtime.local_record(key)
        except StoreUnavailable:
            if (record := runtime.local_record(key)) is None:
                raise
        return None if record is None or (live and record.ended) else Turn(runtime, record)

    def stats(self) -> dict[str, int]:
        """Return this process's counts, for a health page. It does not touch the store."""
        runtime = self._runtime()
        readers = runtime.readers.all()
        return {
            "live_turns": len(runtime.runs),
            "readers": len(readers),
            "taken_over": sum(cursor.taken_over for cursor in readers),
            "store_backlog": runtime.keeper.writer.backlog(),
        }

    def close(self, timeout: float | None = None) -> None:
        """Give producers `timeout` seconds, end the rest with a `shutdown` error, and flush."""
        runtime = self._runtime()
        grace = runtime.settings.shutdown_grace if timeout is None else timeout
        runtime.close(time.monotonic() + grace)

    def _runtime(self) -> Runtime:
        return self._state.get()

    def _enter(self) -> tuple[Runtime, Request | None]:
        runtime = self._runtime()
        request = runtime.host.request()
        if request is not None and request.has_sibling_workers and not runtime.store.shared:
            raise ConfigurationError(
                "This server runs several worker processes, and with memory:// one cannot resume "
                "or stop another's turn. Use a store such as sqlite:///turns.db or redis://."
            )
        return runtime, request

    def _create(
        self,
        job: Job | None,
        owner: Owner,
        stream_id: Name | None,
        message_id: Name | None,
        model: str,
        replace: bool,
    ) -> Turn:
        scope = owner_text(owner)
        stream = mint_id() if stream_id is None else name_text("stream_id", stream_id)
        message = mint_id("msg_") if message_id is None else name_text("message_id", message_id)
        record = TurnRecord(mint_id(), key_for(scope, stream), scope, stream, message, str(model))
        runtime, request = self._enter()
        if request is not None and request.method == "HEAD":
            return NoTurn(runtime, record)
        if request is not None and request.method == "GET" and request.last_event_id:
            return _reconnect(runtime, record, request.last_event_id, any_stream=stream_id is None)
        try:
            run = runtime.create(record, job, replace=replace)
        except StoreUnavailable as outage:
            outage.while_starting = True
            raise
        if run is not None:
            runtime.launch(run)
        return Turn(runtime, record, is_new=True)


def lazy_runtime(store: EventStore | str, settings: Settings, host: Host) -> PerProcess[Runtime]:
    opened = stores.from_url(store) if isinstance(store, str) else store
    if not hasattr(opened, "_turns"):
        raise ConfigurationError(
            "A hub's store is a URL, or an InMemoryEventStore, SQLiteEventStore or "
            f"RedisEventStore, not {type(store).__name__}."
        )

    def make() -> Runtime:
        runtime = Runtime(opened, settings, host, _report_lost, state.get)
        shutdown.register(runtime)
        return runtime

    state = PerProcess(make)
    return state


def _reconnect(runtime: Runtime, wanted: TurnRecord, event_id: str, *, any_stream: bool) -> Turn:
    """Give an EventSource that repeats its starting request the turn that it was reading."""
    turn_id, _ = split_event_id(event_id)
    runtime.keeper.ensure_running()
    record = runtime.store.lookup(turn_id) if is_turn_id(turn_id) else None
    if (
        record
        and record.owner == wanted.owner
        and (any_stream or record.stream_id == wanted.stream_id)
    ):
        return Turn(runtime, record)
    return NoTurn(runtime, wanted)


def _report_lost(runtime: Runtime, record: TurnRecord) -> None:
    turn, on_lost = Turn(runtime, record), runtime.settings.on_lost
    with suppress(EssesseyError, TimeoutError):  # Lets this process's log catch up, if it can.
        turn.result(runtime.settings.lease)
    try:
        if on_lost is not None:
            with runtime.host.context():
                on_lost(turn)
    except BaseException:  # Even a SystemExit must not cost the next turn its call.
        logger.exception("on_lost failed for turn %s.", record.id)
