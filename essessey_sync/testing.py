"""Help for an application's own tests."""

from collections.abc import Iterable
from typing import Any

from essessey_sync.message.parsed import ParsedStream
from essessey_sync.message.reassemble import reassemble
from essessey_sync.sse import SSESource


def read(response: Any) -> ParsedStream:
    """Reassemble the turn in a response from Flask's or Django's test client, and close it."""
    content_type = response.headers.get("Content-Type", "")
    is_django = hasattr(response, "streaming")
    chunks: Iterable[bytes] = response if is_django else response.iter_encoded()
    if response.status_code != 200 or not content_type.startswith("text/event-stream"):
        raise AssertionError(
            f"Expected an event stream, and got {response.status_code} {content_type}: "
            f"{b''.join(chunks)[:300]!r}"
        )
    # Django's client closes the response at its end, in a way that spares the test's transaction.
    body = b"".join(chunks)
    if not is_django:
        response.close()
    return reassemble(SSESource(body))
