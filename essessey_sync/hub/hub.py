"""The hub: where turns are started and found."""

import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Unpack

from essessey_sync import stores
from essessey_sync.core.process import PerProcess
from essessey_sync.core.protocols import Sink
from essessey_sync.errors import ConfigurationError, StoreUnavailable, TurnNotFound
from essessey_sync.hub import failures, shutdown, startup
from essessey_sync.hub.debts import Handler
from essessey_sync.hub.host import Host, Request
from essessey_sync.hub.job import OnFinish, make_job
from essessey_sync.hub.names import Name, Owner, is_turn_id, metadata_text, name_text, owner_text
from essessey_sync.hub.runtime import Runtime
from essessey_sync.hub.settings import Callback, Options, Settings, require_plain, require_positive
from essessey_sync.hub.turn import NoTurn, Turn
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.message.outbox import split_event_id
from essessey_sync.message.publisher import Producer, mint_id
from essessey_sync.stores import EventStore
from essessey_sync.stores.turns import Duty, TurnRecord, TurnStore, key_for

logger = logging.getLogger(__name__)

Store = EventStore | TurnStore | str


class Hub:
    """Runs turns that outlive their connections. `store` is a store or its URL.

    It opens nothing until it is used, and starts afresh in a forked child.
    """

    def __init__(self, store: Store = "memory://", **options: Unpack[Options]) -> None:
        self._state = lazy_runtime(store, Settings.from_options(options), Host())
        startup.on_worker_start(self.wake)

    def create(
        self,
        *,
        owner: Owner,
        stream_id: Name | None = None,
        message_id: Name | None = None,
        model: str = "",
        metadata: Any = None,
        replace: bool = False,
        enqueue: Callable[[Turn], object] | None = None,
        claim_timeout: float | None = None,
    ) -> Turn:
        """Reserve the stream's next turn, for `turn.start` or `hub.run`.

        Raises `TurnInProgress` if one is live, unless `replace` says to cancel that one.
        `enqueue(turn)` is called at once, or at the commit if there is a transaction.
        """
        if enqueue is not None:
            require_plain("enqueue", enqueue)
        if claim_timeout is not None:
            require_positive("claim_timeout", claim_timeout)
        runtime, request = self._enter()
        record = _new_record(runtime, owner, stream_id, message_id, model, metadata)
        if (instead := _instead_of_a_new_turn(runtime, request, record, stream_id)) is not None:
            return instead
        # A script may be gone the moment after, but a server stays to take the next step.
        in_steps = request is not None or enqueue is not None
        timeout = claim_timeout or runtime.settings.claim_timeout
        runtime.reserve(record, timeout, replace=replace, in_steps=in_steps)
        turn = _started_by(request, Turn(runtime, record))
        _queue(turn, enqueue)
        return turn

    def start(
        self,
        produce: Producer,
        *,
        owner: Owner,
        stream_id: Name | None = None,
        message_id: Name | None = None,
        model: str = "",
        metadata: Any = None,
        replace: bool = False,
        sinks: Iterable[Sink] = (),
        on_finish: OnFinish | None = None,
        max_duration: float | None = None,
    ) -> Turn:
        """Create a turn, and run `produce(pub)` on a thread."""
        job = make_job(produce, sinks, on_finish, max_duration)
        runtime, request = self._enter()
        record = _new_record(runtime, owner, stream_id, message_id, model, metadata)
        if (instead := _instead_of_a_new_turn(runtime, request, record, stream_id)) is not None:
            return instead
        runtime.create_claimed(record, job, replace=replace).start()
        return _started_by(request, Turn(runtime, record))

    def run(
        self,
        turn_id: str,
        produce: Producer,
        *,
        sinks: Iterable[Sink] = (),
        on_finish: OnFinish | None = None,
        max_duration: float | None = None,
    ) -> bool:
        """Produce a created turn on this thread, in any process, and raise what `produce` raises.

        Returns whether it ran the producer. It does not if the turn is already claimed or over.
        """
        job = make_job(produce, sinks, on_finish, max_duration)
        if not (isinstance(turn_id, str) and is_turn_id(turn_id)):
            raise ValueError("turn_id must be the `id` of a turn from hub.create().")
        runtime = self.runtime()
        run = runtime.claim(turn_id, job)
        if run is not None and run.produce_here():
            return True
        logger.warning("Turn %s was not run: %s.", turn_id, _why_not_run(runtime, turn_id))
        return False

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
        runtime.keep_watch()
        # A turn that runs here can be followed and stopped even if the store is down or lost it.
        try:
            record = runtime.store.newest(key) or runtime.local_record(key)
        except StoreUnavailable:
            if (record := runtime.local_record(key)) is None:
                raise
        return None if record is None or (live and record.ending) else Turn(runtime, record)

    def stats(self) -> dict[str, int]:
        """Return this process's counts, for a health page. It does not touch the store."""
        return self.runtime().stats()

    def close(self, timeout: float | None = None) -> None:
        """Give producers `timeout` seconds, end the rest with a `shutdown` error, and flush."""
        runtime = self.runtime()
        grace = runtime.settings.shutdown_grace if timeout is None else timeout
        shutdown.close(runtime, time.monotonic() + grace)

    def wake(self) -> None:
        """Look after other processes' turns from now on, as the hub does from its first use."""
        self.runtime().keep_watch()

    def runtime(self) -> Runtime:
        """The hub's state in this process. It is for a framework's subclass to override."""
        return self._state.get()

    def _enter(self) -> tuple[Runtime, Request | None]:
        runtime = self.runtime()
        request = runtime.host.request()
        if request is not None and request.has_sibling_workers and not runtime.store.shared:
            raise ConfigurationError(
                "This server runs several worker processes, and with memory:// one cannot resume "
                "or stop another's turn. Use a store such as sqlite:///turns.db or redis://."
            )
        shutdown.close_before_uvicorn_dies()
        return runtime, request


def lazy_runtime(store: Store, settings: Settings, host: Host) -> PerProcess[Runtime]:
    opened = stores.from_url(store) if isinstance(store, str) else store
    if not isinstance(opened, TurnStore):
        raise ConfigurationError(
            f"A hub's store is a URL or one of essessey_sync.stores, not {type(store).__name__}."
        )

    def call(callback: Callback, record: TurnRecord, log: TurnLog | None) -> None:
        with host.context():
            callback(Turn(state.get(), record, log))

    def make() -> Runtime:
        callbacks: dict[Duty, Callback | None] = {
            "on_end": settings.on_end,
            "on_lost": settings.on_lost,
        }
        handlers: dict[Duty, Handler] = {
            duty: partial(call, callback)
            for duty, callback in callbacks.items()
            if callback is not None
        }
        runtime = Runtime(opened, settings, host, handlers, state.get)
        shutdown.register(runtime)
        return runtime

    state = PerProcess(make)
    return state


def _new_record(
    runtime: Runtime,
    owner: Owner,
    stream_id: Name | None,
    message_id: Name | None,
    model: str,
    metadata: Any,
) -> TurnRecord:
    scope = owner_text(owner)
    stream = mint_id() if stream_id is None else name_text("stream_id", stream_id)
    return TurnRecord(
        id=mint_id(),
        stream_key=key_for(scope, stream),
        owner=scope,
        stream_id=stream,
        message_id=mint_id("msg_") if message_id is None else name_text("message_id", message_id),
        model=name_text("model", str(model)),
        started_at=time.time(),
        metadata=metadata_text(metadata),
        has_on_end=runtime.settings.on_end is not None,
    )


def _instead_of_a_new_turn(
    runtime: Runtime, request: Request | None, wanted: TurnRecord, stream_id: Name | None
) -> Turn | None:
    """A HEAD starts no turn, and an EventSource that reconnects gets the one it was reading."""
    if request is None:
        return None
    if request.method == "HEAD":
        return NoTurn(runtime, wanted)
    if request.method != "GET" or not request.last_event_id:
        return None
    turn_id, _ = split_event_id(request.last_event_id)
    runtime.keep_watch()
    record = runtime.store.lookup(turn_id) if is_turn_id(turn_id) else None
    if (
        record
        and record.owner == wanted.owner
        and (stream_id is None or record.stream_id == wanted.stream_id)
    ):
        return Turn(runtime, record)
    return NoTurn(runtime, wanted)


def _started_by(request: Request | None, turn: Turn) -> Turn:
    if request is not None:
        request.started.add(turn.id)
    return turn


def _queue(turn: Turn, enqueue: Callable[[Turn], object] | None) -> None:
    """Hand a created turn on, at the commit if there is a transaction, or fail it at a rollback."""
    runtime = turn.runtime

    def hand_on() -> None:
        if enqueue is not None:
            with turn:
                enqueue(turn)

    def committed() -> None:
        hand_on()
        runtime.reservations.end_preparing(turn.id)

    def rolled_back() -> None:
        runtime.fail_unclaimed(turn.id, failures.ROLLED_BACK)

    if not runtime.settings.eager and runtime.host.after_commit(committed, rolled_back):
        runtime.reservations.begin_preparing(turn.id)
    else:
        hand_on()


def _why_not_run(runtime: Runtime, turn_id: str) -> str:
    record = runtime.store.lookup(turn_id)
    if record is not None:
        return f"it has ended ({record.ending})" if record.ending else "it is already claimed"
    if runtime.store.shared:
        return "the store does not have it, so it has expired or was created on another store"
    return "it is not in this process's memory:// store"
