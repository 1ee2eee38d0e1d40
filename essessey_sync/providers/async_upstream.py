"""Pulling from an async upstream, in one task on the process's event loop.

The task publishes too, so that a token wakes no thread. But a sink that may block would stall
every turn on the loop, so for such a publisher each item is handed to the producer's thread. So is
a plain body as a whole, which the reading thread then reads for far less.
"""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from concurrent.futures import CancelledError, Future
from contextlib import AsyncExitStack, aclosing, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from essessey_sync.core import loop
from essessey_sync.errors import UpstreamError
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers import response_socket
from essessey_sync.providers.agents import agent_events, agent_run, tool_threads
from essessey_sync.providers.failures import CUT_SHORT, NotAStream, blaming_upstream
from essessey_sync.providers.http_responses import (
    ERROR_CHUNKS,
    body_keeper,
    http_response,
    is_refusal,
    reads_body,
    refusal,
)
from essessey_sync.providers.lending import Keep, Lending, lending
from essessey_sync.providers.upstream import Reader, logging_failure_to_close, refuse_if_finished

T = TypeVar("T")


def is_async(upstream: Any) -> bool:
    """LiteLLM's stream and httpx's response have both interfaces, so what they wrap decides."""
    if inspect.isawaitable(upstream) or agent_run(upstream) is not None:
        return True
    if hasattr(upstream, "aiter_bytes"):
        return not hasattr(getattr(upstream, "stream", ()), "__iter__")
    upstream = getattr(upstream, "completion_stream", None) or upstream
    kind = type(upstream)
    if hasattr(kind, "__iter__") or hasattr(kind, "__enter__"):
        return False
    return hasattr(kind, "__aiter__") or hasattr(kind, "__aenter__")


def read(pub: Publisher, upstream: Any, reader: Reader) -> None:
    """Feed `reader` until it has the whole answer or `upstream` ends. Close it in any case."""
    producer = _ProducerThread()
    source = _Source(pub, upstream, producer)
    try:
        loop.require_off_loop()
        reader.begin()
        pub.raise_if_cancelled()
        producer.work_for(pub, loop.submit(source.read(reader)))
    except CancelledError as failure:  # By the upstream itself: a stop is a `TurnCancelled`.
        raise UpstreamError(CUT_SHORT) from failure
    finally:
        if not source.taken:
            loop.submit(source.discard())


class _ProducerThread:
    """While it waits for the task, it does the task's jobs that may block."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        self._jobs.put((job, answer := Future[T]()))
        return answer

    def work_for(self, pub: Publisher, task: Future[None]) -> None:
        task.add_done_callback(lambda _: self._jobs.put(None))
        try:
            with pub.on_cancel(task.cancel):
                for job, answer in iter(self._jobs.get, None):
                    _do(job, answer)
            pub.raise_if_cancelled()
            task.result()
        finally:
            task.cancel()


def _do(job: Callable[[], T], answer: Future[T]) -> None:
    if answer.set_running_or_notify_cancel():
        try:
            answer.set_result(job())
        except Exception as failure:
            answer.set_exception(failure)
        except BaseException:  # A signal's, which must not be raised on the loop too.
            answer.set_exception(UpstreamError(CUT_SHORT))
            raise


class _Source:
    """Its coroutines run on the loop."""

    def __init__(self, pub: Publisher, upstream: Any, producer: _ProducerThread) -> None:
        self.taken = False  # A task has begun that will close the upstream.
        self._pub = pub
        self._upstream = upstream
        self._producer = producer
        self._has_connection = False

    async def read(self, reader: Reader) -> None:
        self.taken = True
        async with AsyncExitStack() as cleanup:
            cleanup.enter_context(tool_threads(self._pub.context))
            async with aclosing(self._items(cleanup)) as items:
                async for item in items:
                    if type(item) is Lending:
                        await self._lend(item, reader)
                    elif (
                        await self._hand_over(item, reader)
                        if self._pub.may_block
                        else reader.feed(item)
                    ):
                        await self._drain(items)
                        return

    def _hand_over(self, item: Any, reader: Reader) -> asyncio.Future[bool]:
        return asyncio.wrap_future(self._producer.submit(partial(reader.feed, item)))

    async def _lend(self, lent: Lending, reader: Reader) -> None:
        job = self._producer.submit(partial(lent.feed_to, reader))
        done = asyncio.wrap_future(job)
        try:
            await asyncio.wait([done])
        except asyncio.CancelledError:
            if not job.cancel():  # The socket must not be closed while another thread reads it.
                lent.body.hang_up()
                with suppress(Exception):
                    await done
            raise
        done.result()

    async def discard(self) -> None:
        if not self.taken:
            run = agent_run(self._upstream)
            await _close(self._upstream if run is None else run)

    async def _drain(self, rest: AsyncIterator[Any]) -> None:
        """After the end marker, read the body's last bytes so that its connection is reused."""
        if self._has_connection:
            with suppress(Exception):  # The answer is whole, so at worst the connection is lost.
                async with asyncio.timeout(response_socket.DRAIN_SECONDS):
                    async for _ in rest:
                        pass

    async def _items(self, cleanup: AsyncExitStack) -> AsyncGenerator[Any, None]:
        with blaming_upstream(self._pub):
            upstream = await self._open(cleanup)
            if (run := agent_run(upstream)) is not None:
                upstream = agent_events(run, cleanup)
                yield run
            response = http_response(upstream)
            self._has_connection = response is not None
            items, keep = _open_items(upstream, response, cleanup)
            is_body = upstream is response or reads_body(upstream, response)
            if is_refusal(upstream):
                raise refusal(upstream, await _first_chunks(items))
            if is_body and (lent := lending(self._pub, response, keep)):
                yield lent
                return
            async for item in items:
                yield keep(item) if keep else item

    async def _open(self, cleanup: AsyncExitStack) -> Any:
        upstream = self._upstream
        while inspect.isawaitable(upstream):
            upstream = await upstream
        refuse_if_finished(upstream)
        if hasattr(upstream, "__aenter__") and not _is_readable(upstream):
            upstream = await cleanup.enter_async_context(upstream)
        if not _is_readable(upstream):
            raise NotAStream.naming(f"an awaitable that gives a {type(upstream).__name__}")
        cleanup.push_async_callback(_close, upstream)
        return upstream


def _is_readable(upstream: object) -> bool:
    names = "__aiter__", "aiter_bytes", "iter_bytes"
    return any(hasattr(upstream, name) for name in names) or agent_run(upstream) is not None


def _open_items(
    upstream: Any, response: Any, cleanup: AsyncExitStack
) -> tuple[AsyncIterable[Any], Keep | None]:
    keep = None
    if hasattr(upstream, "aiter_bytes") or hasattr(upstream, "iter_bytes"):
        items = response.aiter_bytes()
    elif reads_body(upstream, response):
        items, keep = response.aiter_bytes(), body_keeper(upstream, response, cleanup)
    else:
        items = aiter(upstream)
    if items is not upstream:
        cleanup.push_async_callback(_close, items)
    return items, keep


async def _first_chunks(body: AsyncIterable[bytes]) -> list[bytes]:
    chunks = []
    async for chunk in body:
        chunks.append(chunk)
        if len(chunks) == ERROR_CHUNKS:
            break
    return chunks


async def _close(upstream: object) -> None:
    with logging_failure_to_close():
        for name in ("aclose", "close", "cancel"):
            if close := getattr(upstream, name, None):
                if inspect.isawaitable(closing := close()):
                    await closing
                return
