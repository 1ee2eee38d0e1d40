"""Pulling from a synchronous upstream: on the producer's thread, or on the shared one if it can.

An SDK's stream is read through its HTTP response where possible. The SDKs hide `[DONE]`, which
is all that tells some hosts' finished answers from cut-off ones, and they give up at a bad frame.
"""

import logging
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from typing import Any, Protocol

from essessey_sync.core.protocols import close_if_closable
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers import reading_thread
from essessey_sync.providers.failures import FINISHED_RESPONSE, NotAStream, blaming_upstream
from essessey_sync.providers.http_responses import (
    ERROR_CHUNKS,
    body_keeper,
    http_response,
    is_refusal,
    reads_body,
    refusal,
)
from essessey_sync.providers.lending import Keep, lending
from essessey_sync.providers.response_socket import ResponseSocket
from essessey_sync.sse.parser import file_chunks

logger = logging.getLogger(__name__)


class Reader(reading_thread.Reader, Protocol):
    """What an upstream's items are pushed to."""

    def begin(self) -> None: ...

    def feed(self, item: Any, /) -> bool: ...


def read(pub: Publisher, upstream: Any, reader: Reader) -> None:
    """Feed `reader` until it has the whole answer or `upstream` ends. Close it in any case."""
    with ExitStack() as cleanup:
        with blaming_upstream(pub):
            source = _Source(pub, upstream, cleanup)
        reader.begin()
        source.feed_to(reader)


def is_readable(upstream: object) -> bool:
    return any(hasattr(upstream, name) for name in ("__iter__", "iter_bytes", "read"))


def refuse_if_finished(upstream: object) -> None:
    if isinstance(upstream, Mapping) or hasattr(upstream, "model_dump"):
        raise NotAStream(FINISHED_RESPONSE)


@contextmanager
def logging_failure_to_close() -> Iterator[None]:
    try:
        yield
    except Exception:  # How the round ended matters more.
        logger.warning("Closing the provider's stream failed.", exc_info=True)


class _Source:
    """An opened upstream. `cleanup` closes it, whether or not it was read."""

    def __init__(self, pub: Publisher, upstream: Any, cleanup: ExitStack) -> None:
        self._connection: ResponseSocket | None = None
        self._response: Any = None  # Set if the items are just the bytes of this httpx response.
        self._keep: Keep | None = None
        self._pub = pub
        self._cleanup = cleanup
        self._items = self._open(upstream)

    def feed_to(self, reader: Reader) -> None:
        if lent := lending(self._pub, self._response, self._keep):
            lent.feed_to(reader)
            return
        items = self._cleanup.enter_context(closing(self._blamed_items()))
        kept = map(self._keep, items) if self._keep else items
        if any(map(reader.feed, kept)) and self._connection is not None:
            self._connection.drain(items)

    def _blamed_items(self) -> Generator[Any, None, None]:
        with blaming_upstream(self._pub):
            for item in self._items:  # noqa: UP028 (`yield from` would close them out of turn)
                yield item

    def _open(self, upstream: Any) -> Iterable[Any]:
        if isinstance(upstream, bytes | bytearray | memoryview):
            return [upstream]
        if isinstance(upstream, Mapping) and "ResponseMetadata" in upstream:  # From boto3.
            upstream = upstream.get("stream", upstream)
        refuse_if_finished(upstream)
        if hasattr(upstream, "__enter__") and not is_readable(upstream):
            self._pub.raise_if_cancelled()  # Entering sends the request.
            upstream = self._cleanup.enter_context(upstream)  # The manager from `.stream()`.
        if isinstance(upstream, str) or not is_readable(upstream):
            raise NotAStream.naming(f"a {type(upstream).__name__}")
        self._cleanup.callback(_close, upstream)
        response = http_response(upstream)
        if response is not None:
            self._connection = self._cleanup.enter_context(ResponseSocket(response))
            self._cleanup.enter_context(self._pub.on_cancel(self._connection.interrupt))
        items = self._open_items(upstream, response)
        if is_refusal(upstream):
            raise refusal(upstream, islice(items, ERROR_CHUNKS))
        return items

    def _open_items(self, upstream: Any, response: Any) -> Iterator[Any]:
        items: Iterator[Any]
        if hasattr(upstream, "iter_bytes"):
            items = upstream.iter_bytes()
            if upstream is response or reads_body(upstream, response):
                self._response = response
        elif hasattr(upstream, "iter_content"):
            items = upstream.iter_content(None)
        elif reads_body(upstream, response):
            items, self._response = response.iter_bytes(), response
            self._keep = body_keeper(upstream, response, self._cleanup)
        elif (items := file_chunks(upstream) or iter(upstream)) is not upstream:
            self._cleanup.callback(_close, items)
        return items


def _close(upstream: object) -> None:
    with logging_failure_to_close():
        close_if_closable(upstream)
