"""Help for an application's own tests."""

import threading
from typing import Any

from essessey_sync.core import loop
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.message.reassemble import reassemble
from essessey_sync.sse import SSESource


def read(response: Any, timeout: float = 30) -> ParsedStream:
    """Reassemble the turn in a response from Flask's or Django's test client, and close it.

    The client may be Django's async one. Raises TimeoutError if the stream outlasts `timeout`.
    """
    chunks: list[bytes] = []
    read_body = _read_async if getattr(response, "is_async", False) else _read_sync
    if not read_body(response, chunks, timeout):
        raise TimeoutError(
            f"The response did not end within {timeout:g} s. "
            f"Its last bytes were: {b''.join(chunks)[-300:]!r}"
        )
    body, content_type = b"".join(chunks), response.headers.get("Content-Type", "")
    if response.status_code != 200 or not content_type.startswith("text/event-stream"):
        raise AssertionError(
            f"Expected an event stream, and got {response.status_code} {content_type}: "
            f"{body[:300]!r}"
        )
    return reassemble(SSESource(body))


def _read_sync(response: Any, chunks: list[bytes], timeout: float) -> bool:
    """Read on this thread, which has the test's transaction. Returns whether the body ended."""
    is_django, is_late = hasattr(response, "streaming"), threading.Event()

    def give_up() -> None:
        is_late.set()
        response.close()  # Which wakes the reader.

    timer = threading.Timer(timeout, give_up)
    timer.daemon = True
    timer.start()
    try:
        for chunk in response if is_django else response.iter_encoded():
            chunks.append(chunk)
            if is_late.is_set():
                break
    finally:
        timer.cancel()
    # Django's client closes the response at its end, in a way that spares the test's transaction.
    if not is_django:
        response.close()
    return not is_late.is_set()


def _read_async(response: Any, chunks: list[bytes], timeout: float) -> bool:
    """The test's own event loop is blocked in this call, so another one reads."""

    async def collect() -> None:
        async for chunk in response.streaming_content:
            chunks.append(chunk)

    reading = loop.submit(collect())
    try:
        reading.result(timeout)
    except TimeoutError:
        reading.cancel()
        return False
    return True
