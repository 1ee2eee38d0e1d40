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
from essessey_sync.hub import continuing, shutdown, starting, startup
from essessey_sync.hub.debts import Handler
from essessey_sync.hub.host import Host
from essessey_sync.hub.job import OnFinish, check_queueing, make_job
from essessey_sync.hub.names import (
    Name,
    Owner,
    is_turn_id,
    metadata_text,
    name_text,
    owner_key,
    owner_text,
    stream_key,
)
from essessey_sync.hub.runtime import NewTurn, Runtime
from essessey_sync.hub.settings import Callback, Options, Settings
from essessey_sync.hub.turn import Turn, instead_of_a_new_turn
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.hub.watch import Watch
from essessey_sync.message.publisher import Producer, Publisher, mint_id
from essessey_sync.stores import EventStore
from essessey_sync.stores.turns import Duty, TurnRecord, TurnStore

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
        check_queueing(enqueue, claim_timeout)
        runtime = self._enter()
        record = _new_record(runtime, owner, stream_id, message_id, model, metadata)
        if instead := instead_of_a_new_turn(runtime, record, any_stream=stream_id is None):
            return instead
        turn = Turn(runtime, record)
        hand_on = None if enqueue is None else partial(enqueue, turn)
        starting.reserve(runtime, NewTurn(record, replaces=replace), hand_on, claim_timeout)
        return turn

    def start(
        self,
        produce: Producer | None = None,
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
        """Create a turn, and run `produce(pub)` on a thread, or else the hub's `producer`."""
        runtime = self._enter()
        job = make_job(runtime.settings, produce, sinks, on_finish, max_duration)
        record = _new_record(runtime, owner, stream_id, message_id, model, metadata)
        if instead := instead_of_a_new_turn(runtime, record, any_stream=stream_id is None):
            return instead
        starting.start(runtime, NewTurn(record, replaces=replace), job)
        return Turn(runtime, record)

    def run(
        self,
        turn_id: str,
        produce: Producer | None = None,
        *,
        retry: bool = False,
        sinks: Iterable[Sink] = (),
        on_finish: OnFinish | None = None,
        max_duration: float | None = None,
    ) -> bool:
        """Produce a created turn on this thread, in any process, and raise what `produce` raises.

        Returns whether it ran the producer. It does not if the turn is already claimed or over,
        unless `retry` says to continue a message whose last turn has failed or was lost.
        """
        runtime = self.runtime()
        job = make_job(runtime.settings, produce, sinks, on_finish, max_duration)
        job = job._replace(is_retried=retry)
        if not (isinstance(turn_id, str) and is_turn_id(turn_id)):
            raise ValueError("turn_id must be the `id` of a turn from hub.create().")
        run = runtime.claim(turn_id, job)
        if run is None and retry:
            run = continuing.claim_for_retry(runtime, turn_id, job)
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
        key = stream_key(owner, stream_id)
        runtime = self._enter()
        runtime.ensure_keeper()
        # A turn that runs here can be followed and stopped even if the store is down or lost it.
        try:
            record = runtime.store.newest(key) or runtime.local_record(key)
        except StoreUnavailable:
            if (record := runtime.local_record(key)) is None:
                raise
        return None if record is None or (live and record.ending) else Turn(runtime, record)

    def turns(self, *, owner: Owner, live: bool = False) -> list[Turn]:
        """Return the newest turn of each of the owner's streams, newest first."""
        runtime = self._enter()
        runtime.ensure_keeper()
        newest: dict[str, TurnRecord] = {}
        for record in runtime.store.owned(owner_key(owner)):
            newest.setdefault(record.stream_key, record)
        return [Turn(runtime, each) for each in newest.values() if not (live and each.ending)]

    def erase(self, *, owner: Owner, stream_id: Name | None = None) -> int:
        """Stop and delete the owner's turns, or one stream's, everywhere. Returns how many."""
        runtime = self._enter()
        key = None if stream_id is None else stream_key(owner, stream_id)
        erased = {record.id for record in runtime.store.erase(owner_key(owner), key)}
        runtime.forget_erased(erased)
        return len(erased)

    def watch(self, *, owner: Owner, stream_id: Name | None = None) -> Watch:
        """Return every live turn of the owner or of one stream, and each new one, as one source."""
        key = None if stream_id is None else stream_key(owner, stream_id)
        return Watch(self._enter(), owner_key(owner), key)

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
        self.runtime().ensure_keeper()

    def runtime(self) -> Runtime:
        """The hub's state in this process. It is for a framework's subclass to override."""
        return self._state.get()

    def _enter(self) -> Runtime:
        runtime = self.runtime()
        request = runtime.host.request()
        if request is not None and request.has_sibling_workers and not runtime.store.shared:
            raise ConfigurationError(
                "This server runs several worker processes, and with memory:// one cannot resume "
                "or stop another's turn. Use a store such as sqlite:///turns.db or redis://."
            )
        shutdown.close_before_uvicorn_dies()
        return runtime


def open_store(store: Store) -> TurnStore:
    opened = stores.from_url(store) if isinstance(store, str) else store
    if not isinstance(opened, TurnStore):
        raise ConfigurationError(
            f"A hub's store is a URL or one of essessey_sync.stores, not {type(store).__name__}."
        )
    return opened


def lazy_runtime(store: Store, settings: Settings, host: Host) -> PerProcess[Runtime]:
    opened = open_store(store)

    def call(callback: Callback, record: TurnRecord, log: TurnLog | None) -> None:
        with host.context():
            callback(Turn(state.get(), record, log))

    def produce(record: TurnRecord, pub: Publisher) -> object:
        assert settings.producer is not None  # `make_job` has seen to it.
        return settings.producer(pub, Turn(state.get(), record))

    def make() -> Runtime:
        handlers: dict[Duty, Handler] = {}
        if settings.on_end is not None:
            handlers["on_end"] = partial(call, settings.on_end)
        if settings.on_lost is not None:
            handlers["on_lost"] = partial(call, settings.on_lost)
        if settings.producer is not None:
            handlers["recover"] = lambda record, _: continuing.recover(state.get(), record)
        runtime = Runtime(opened, settings, host, handlers, produce, state.get)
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
    stream = mint_id() if stream_id is None else name_text("stream_id", stream_id)
    return TurnRecord(
        id=mint_id(),
        stream_key=stream_key(owner, stream),
        owner=owner_text(owner),
        stream_id=stream,
        message_id=mint_id("msg_") if message_id is None else name_text("message_id", message_id),
        model=name_text("model", str(model)),
        started_at=time.time(),
        metadata=metadata_text(metadata),
        has_on_end=runtime.settings.on_end is not None,
    )


def _why_not_run(runtime: Runtime, turn_id: str) -> str:
    record = runtime.store.lookup(turn_id)
    if record is not None:
        return f"it has ended ({record.ending})" if record.ending else "it is already claimed"
    if runtime.store.shared:
        return "the store does not have it, so it has expired or was created on another store"
    return "it is not in this process's memory:// store"
