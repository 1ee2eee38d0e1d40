"""One SSE request over urllib3, and what its answer means. It is imported on first use."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urljoin

import msgspec

from essessey_sync.core.extras import needs_extra
from essessey_sync.core.jsontext import NOT_JSON
from essessey_sync.sse.bad_response import BadResponse
from essessey_sync.sse.chunks import whole_chunks

with needs_extra("client"):
    import urllib3
    from urllib3 import BaseHTTPResponse, exceptions
    from urllib3.util import parse_url

_MAX_REDIRECTS = 5
_READ_SIZE = 64 * 1024
_CAUSE_SIZE = 2048


class Dropped(Exception):
    """The connection failed. `reached` is false if the request cannot have arrived."""

    def __init__(self, cause: object, reached: bool = True) -> None:
        super().__init__(str(cause))
        self.reached = reached


class Endpoint:
    """The URL of a turn. Its pool connects to one origin, so no header can go to another."""

    def __init__(self, url: str, headers: Mapping[str, str], timeout: float) -> None:
        parts = parse_url(url)
        if parts.scheme not in ("http", "https") or not parts.host:
            raise ValueError("Expected a URL that starts with http:// or https://.")
        if parts.auth:
            raise ValueError("Pass credentials in an Authorization header, not in the URL.")
        self.url = url
        self._headers = urllib3.HTTPHeaderDict({"Accept": "text/event-stream"})
        for name, value in headers.items():
            self._headers[name] = value
        self.first_event_id = self._headers.pop("Last-Event-ID", "")
        self._pool = urllib3.connection_from_url(url, timeout=timeout, retries=False)
        self._response: BaseHTTPResponse | None = None

    def __str__(self) -> str:
        return _without_secrets(self.url)

    def open(self, method: str, body: bytes | None, last_event_id: str) -> Iterator[bytes] | None:
        """Return the chunks of the stream, or None for a 204. Raises `Dropped` or `BadResponse`."""
        for _ in range(_MAX_REDIRECTS + 1):
            response = self._request(method, body, last_event_id)
            location = response.get_redirect_location()
            if not location:
                return self._accept(response)
            target = self._same_origin(location)
            # Any other redirect would repeat a POST, or drop it and show an earlier turn.
            if target is None or (method != "GET" and response.status != 303):
                where = _without_secrets(location)
                raise self._refusal(response, f"a redirect to {where}, which is not followed")
            self.url, method, body = target, "GET", None
        raise self._refusal(response, "too many redirects")

    def hang_up(self) -> None:
        if self._response is not None:
            self._response.close()
            self._response = None

    def interrupt(self) -> None:
        """Wake a read that is blocked on another thread. urllib3 can from 2.3 on."""
        with suppress(AttributeError, ValueError, RuntimeError, OSError):
            self._response.shutdown()  # type: ignore[union-attr]

    def close(self) -> None:
        self.hang_up()
        self._pool.close()

    def _request(self, method: str, body: bytes | None, last_event_id: str) -> BaseHTTPResponse:
        self.hang_up()
        headers = self._headers.copy()
        if body is not None:
            headers.setdefault("Content-Type", "application/json")
        if last_event_id:  # In UTF-8, which http.client lets through only as Latin-1.
            headers["Last-Event-ID"] = last_event_id.encode().decode("latin-1")
        path = parse_url(self.url).request_uri
        try:
            self._response = self._pool.urlopen(
                method,
                path,
                body,
                headers,
                redirect=False,
                assert_same_host=False,
                preload_content=False,
            )
        except (exceptions.ConnectTimeoutError, exceptions.SSLError) as failure:
            raise Dropped(failure, reached=False) from failure
        except exceptions.HTTPError as failure:
            raise Dropped(failure) from failure
        return self._response

    def _accept(self, response: BaseHTTPResponse) -> Iterator[bytes] | None:
        if response.status == 204:
            return None
        if response.status != 200:
            raise self._refusal(response)
        kind = response.headers.get("Content-Type", "")
        if kind.partition(";")[0].strip().lower() == "text/event-stream":
            return self._chunks(response)
        start = _start_of_body(response)
        # http.client takes a head that was cut short for a whole one with no body.
        if start is None or not (start or response.chunked or "Content-Length" in response.headers):
            return iter(())
        problem = f"{kind or 'no content type'}, where text/event-stream was expected"
        raise self._refusal(response, problem, start)

    def _chunks(self, response: BaseHTTPResponse) -> Iterator[bytes]:
        resume_url = self._same_origin(response.headers.get("Content-Location", "")) or self.url
        if list(response.headers)[-1].lower() != "content-location":
            self.url = resume_url  # Otherwise it may be cut short, until the body shows it is not.
        try:
            for chunk in _reads(response):
                self.url = resume_url
                yield chunk
        except (exceptions.HTTPError, HTTPException, OSError) as failure:
            raise Dropped(failure) from failure

    def _same_origin(self, reference: str) -> str | None:
        with suppress(ValueError):
            url = urljoin(self.url, reference)
            if _origin(url) == _origin(self.url):
                return url
        return None

    def _refusal(
        self, response: BaseHTTPResponse, problem: str = "", start: bytes | None = None
    ) -> BadResponse:
        start = start or _start_of_body(response) or b""
        error_type, cause = None, " ".join(start.decode(errors="replace").split())[:300]
        with suppress(*NOT_JSON, LookupError, TypeError):
            error = msgspec.json.decode(start)["error"]
            error_type, cause = str(error["type"]), f"{error['message']} ({error['type']})"
        how = f"with {problem}" if problem else response.reason
        text = f"{self} answered {response.status} {how}"
        wait = response.headers.get("Retry-After", "")
        return BadResponse(
            f"{text}: {cause}" if cause else f"{text}.",
            response.status,
            error_type,
            float(wait) if wait.isdecimal() else None,
        )


def _reads(response: BaseHTTPResponse) -> Iterator[bytes]:
    """Yield the body as it comes.

    `http.client` gives one chunk for each call. Then it has yet to read the line break after the
    data, so all the whole chunks that wait behind it can be taken, up to the last one's break.
    """
    inner: Any = getattr(response, "_fp", None)
    is_encoded = response.headers.get("Content-Encoding", "identity") != "identity"
    if type(inner) is not HTTPResponse or is_encoded:
        yield from iter(lambda: response.read1(_READ_SIZE, decode_content=True), b"")
        return
    while chunk := inner.read1(_READ_SIZE):
        yield chunk
        while inner.chunk_left == 0 and inner.fp and (raw := inner.fp.peek()).startswith(b"\r\n"):
            pieces, stop = whole_chunks(raw, 2)
            if not pieces:
                break
            inner.fp.read(stop - 2)
            yield b"".join(pieces)


def _start_of_body(response: BaseHTTPResponse) -> bytes | None:
    with suppress(exceptions.HTTPError):
        return response.read(_CAUSE_SIZE)
    return None


def _origin(url: str) -> tuple[object, ...]:
    parts = parse_url(url)
    return parts.scheme, parts.host, parts.port or (443 if parts.scheme == "https" else 80)


def _without_secrets(url: str) -> str:
    return url.partition("?")[0]
