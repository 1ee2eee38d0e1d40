"""The HTTP response inside an SDK's stream, sync or async."""

from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, ExitStack
from typing import Any

from essessey_sync.core.packed_list import PackedList
from essessey_sync.errors import UpstreamError
from essessey_sync.providers.arguments import parse_json
from essessey_sync.providers.failures import reported

ERROR_CHUNKS = 16  # How much of a refusal's body is read.
# Where each wrapper keeps what it wraps, from the outside in.
_INNER = (
    *("completion_stream", "_response"),  # LiteLLM
    "_raw_stream",  # The SDKs' `.stream()` helpers, and boto3
    *("response", "http_response"),  # The SDKs' streams, and their raw responses
    "raw",  # requests
)


def http_response(upstream: Any) -> Any:
    """Return the httpx or urllib3 response that `upstream` reads from, or None."""
    for name in _INNER:
        inner = getattr(upstream, name, None)
        upstream = upstream if inner is None else inner
    is_response = hasattr(upstream, "iter_bytes") or hasattr(upstream, "release_conn")
    return upstream if is_response else None


def reads_body(upstream: object, response: Any) -> bool:
    """Whether to read the response's bytes in place of the stream's objects.

    Not for a wrapper, such as a tracer's, which expects to see each chunk go by.
    """
    package, _, module = type(upstream).__module__.partition(".")
    is_sdk_class = package in ("openai", "anthropic") or module.endswith("_streaming")
    if not (is_sdk_class and hasattr(response, "iter_bytes")):
        return False
    if "amazon.eventstream" in response.headers.get("content-type", ""):
        return False  # Bedrock's binary framing, which only its SDK decodes.
    return not response.is_stream_consumed or hasattr(response, "_content")


def body_keeper(
    upstream: object, response: Any, cleanup: ExitStack | AsyncExitStack
) -> Callable[[bytes], bytes] | None:
    """For a `.stream()` helper, return a function to pass each chunk of the body through.

    It leaves the body where httpx keeps one that was read, so that the helper's own
    `get_final_message()` still works afterwards.
    """
    if not hasattr(upstream, "_raw_stream"):
        return None
    body = PackedList(bytes)
    cleanup.callback(lambda: setattr(response, "_content", b"".join(body)))

    def keep(chunk: bytes) -> bytes:
        body.append(chunk)
        return chunk

    return keep


def is_refusal(upstream: object) -> bool:
    """Whether this is a plain client's response with an error status. An SDK would have raised."""
    status = getattr(upstream, "status_code", None)
    return isinstance(status, int) and status >= 400


def refusal(response: Any, chunks: Iterable[bytes]) -> UpstreamError:
    text = b"".join(chunks).decode(errors="replace")
    body = parse_json(text)
    error = body.get("error", body) if isinstance(body, dict) else text
    fields = error if isinstance(error, dict) else {"message": error}
    return reported({"status": response.status_code} | fields)
