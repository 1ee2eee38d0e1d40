"""Having the shared thread read an upstream's body, if it can."""

from collections.abc import Callable
from typing import Any, NamedTuple

from essessey_sync.message.publisher import Publisher
from essessey_sync.providers import response_socket
from essessey_sync.providers.failures import blaming_upstream
from essessey_sync.providers.plain_body import PlainBody, plain_body
from essessey_sync.providers.reading_thread import Reader, ReadingThread, reading_thread

Keep = Callable[[bytes], bytes]


class Lending(NamedTuple):
    pub: Publisher
    thread: ReadingThread
    body: PlainBody
    keep: Keep | None

    def feed_to(self, reader: Reader) -> None:
        """Sleep until `reader` has the whole answer, or the body ends."""
        reader = _Keeping(reader, self.keep) if self.keep else reader
        if self.thread.read(self.body, reader, self.pub.on_cancel):
            self.body.drain(response_socket.DRAIN_SECONDS)
        else:
            with blaming_upstream(self.pub):
                self.body.raise_if_failed()


def lending(pub: Publisher, response: Any, keep: Keep | None) -> Lending | None:
    """None if the httpx response, whose chunks must pass through `keep`, goes the ordinary way."""
    if response is None or pub.may_block:
        return None
    if (thread := reading_thread()) and (body := plain_body(response)):
        return Lending(pub, thread, body, keep)
    return None


class _Keeping:
    """A reader whose chunks pass through `keep` first."""

    def __init__(self, reader: Reader, keep: Keep) -> None:
        self.held_bytes = reader.held_bytes
        self._reader, self._keep = reader, keep

    def feed(self, item: bytes) -> bool:
        return self._reader.feed(self._keep(item))

    def shortcut(self) -> None:
        """There is none, since it would pass `keep` by."""
