"""The way in to the client, which imports urllib3 only when it is called."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from essessey_sync.core.jsontext import encode

if TYPE_CHECKING:
    from essessey_sync.sse.resuming_source import ResumingSource


def connect(
    url: str,
    *,
    method: str = "GET",
    json: Any = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 45.0,
    give_up_after: float = 60.0,
) -> "ResumingSource":
    """Send the request now, and return a source of the turn's events, each given once.

    After a drop, or `timeout` seconds of silence, it resumes with a GET; it never repeats a POST.
    It ends at the terminal event or a 204, and raises `TransportError` once it has tried for
    `give_up_after` seconds with no progress.
    """
    from essessey_sync.sse.endpoint import Endpoint
    from essessey_sync.sse.resuming_source import ResumingSource

    method = method.upper()
    if json is not None and method == "GET":
        raise ValueError('A GET has no body. Pass method="POST" with json.')
    body = None if json is None else encode(json)
    return ResumingSource(Endpoint(url, headers or {}, timeout), method, body, give_up_after)
