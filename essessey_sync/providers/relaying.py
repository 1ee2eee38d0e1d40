"""`relay`: open an upstream, pull from it into a reader, and try the next if it fails."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from essessey_sync.core.pooling import release_before_waiting
from essessey_sync.errors import TurnCancelled, UpstreamError
from essessey_sync.message import wire
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers import async_upstream
from essessey_sync.providers import upstream as sync_upstream
from essessey_sync.providers.agents import AgentReader, agent_reader, opens_on_loop
from essessey_sync.providers.failures import blaming_upstream
from essessey_sync.providers.formats import format_named
from essessey_sync.providers.round_reader import Round, RoundReader
from essessey_sync.providers.shortcuts import Shortcut

logger = logging.getLogger(__name__)


def relay(
    pub: Publisher,
    upstream: object,
    *,
    fallbacks: Iterable[Callable[[], object]] = (),
    format: str | None = None,
) -> Round:
    """Publish one answer of the model as it arrives, close `upstream`, and leave the turn open.

    `upstream` is an SDK's stream, an agent's run, an iterable of dicts or the raw body, sync or
    async, or a function that opens one. If it reports an error or is cut off, each of `fallbacks`
    is tried in turn, and the last one's `UpstreamError` is raised.
    """
    if not isinstance(pub, Publisher):
        raise TypeError(f"relay() takes the publisher first, and got {type(pub).__name__}.")
    for fallback in _functions(fallbacks):
        attempt = Attempt(pub, format)
        try:
            return _pull(pub, upstream, attempt)
        except UpstreamError as failure:
            if attempt.ran_tools():  # The fallback would start afresh, and run them again.
                raise
            logger.warning("%s Trying a fallback.", failure)
            upstream = fallback
    return _pull(pub, upstream, Attempt(pub, format))


class Attempt:
    """The reading of one upstream, by whoever has its items. It does no I/O.

    Call `begin`, then `feed` until that returns True or the upstream ends, and then `finish`. Give
    `fail` any exception, from these or from the upstream. One thread uses it at a time.
    """

    __slots__ = ("_begun", "_fed", "_format", "_pub", "_reader")

    def __init__(self, pub: Publisher, format: str | None = None) -> None:
        self._pub = pub
        self._format = format
        self._reader: RoundReader | AgentReader = RoundReader(pub, format)
        self._begun = self._fed = False

    def ran_tools(self) -> bool:
        """Whether the upstream may have run a tool itself, as agents and Gemini's SDK do."""
        if isinstance(self._reader, AgentReader):
            return self._reader.ran_tools
        return any(self._pub.has_tool_result(call.id) for call in self._reader.round().tool_calls)

    def begin(self) -> None:
        if not self._begun:
            self._begun = True
            self._pub.begin_round()
            if self._format is not None:
                format_named(self._format)

    def feed(self, item: Any) -> bool:
        """Take bytes, a decoded chunk or an agent's event. Returns whether the answer is over."""
        if not self._fed:
            self._fed = True
            if self._format is None:
                self._reader = agent_reader(self._pub, item) or self._reader
        return self._reader.feed(item)

    def held_bytes(self) -> int:
        """How many of the bytes that were fed wait for the end of their frame."""
        return self._reader.held_bytes() if type(self._reader) is RoundReader else 0

    def shortcut(self) -> Shortcut | None:
        """Return what may be given bytes in place of `feed`, until that is next called."""
        return self._reader.shortcut if type(self._reader) is RoundReader else None

    def finish(self) -> Round:
        round = self._reader.finish()
        self._pub.note_model(round.model)
        return round

    def fail(self, failure: Exception) -> None:
        """End the round as failed. Raises `TurnCancelled` if the cause was a stop."""
        if not isinstance(failure, TurnCancelled):
            self._pub.raise_if_cancelled()
            with suppress(Exception):  # The sink may be what failed, and the first cause matters.
                self.begin()  # Or what the producer wrote before would count as this round's.
                self._reader.abandon()
        if isinstance(failure, UpstreamError):
            failure.partial = self._reader.round(status="failed", error=wire.public_error(failure))


def _pull(pub: Publisher, upstream: Any, attempt: Attempt) -> Round:
    try:
        if _is_function(upstream):
            attempt.begin()  # First, so that the request's history holds no failed round.
            release_before_waiting()
            with blaming_upstream(pub):
                upstream = _on_loop(upstream) if opens_on_loop(upstream) else upstream()
        release_before_waiting()
        read = async_upstream.read if async_upstream.is_async(upstream) else sync_upstream.read
        read(pub, upstream, attempt)
        return attempt.finish()
    except Exception as failure:
        attempt.fail(failure)
        raise


async def _on_loop(open: Callable[[], object]) -> object:
    return open()


def _is_function(upstream: object) -> bool:
    """A tracer's proxy for a stream may be callable too."""
    is_stream = sync_upstream.is_readable(upstream) or async_upstream.is_async(upstream)
    return callable(upstream) and not (is_stream or hasattr(upstream, "__enter__"))


def _functions(fallbacks: Any) -> list[Callable[[], object]]:
    if not isinstance(fallbacks, Iterable) or not all(map(callable, found := list(fallbacks))):
        raise TypeError(
            "fallbacks is a list of functions that each open a stream, such as "
            "`[lambda: other.chat.completions.create(..., stream=True)]`."
        )
    return found
