"""A blocking NATS client."""

import importlib
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from essessey_sync.core.extras import needs_extra
from essessey_sync.core.process import PerProcess
from essessey_sync.core.protocols import Closing
from essessey_sync.errors import ConfigurationError, TransportError
from essessey_sync.nats.envelope import Headers, check_subject

if TYPE_CHECKING:
    from essessey_sync.nats.client import Listener
    from essessey_sync.nats.link import Link

_SCHEMES = ("nats", "tls", "ws", "wss")


class _Slot:
    """This process's link."""

    def __init__(self) -> None:
        self.lock = threading.Lock()  # Guards the making of a link, and closing.
        self.link: Link | None = None


class NatsConnection(Closing):
    """What `connect` returns. Any thread may use it, and so may a forked child.

    Each process connects at its first use, on a thread of its own, and again if nats-py has
    given up. `close()` ends that thread, and so does dropping the connection.
    """

    def __init__(self, make_link: "Callable[[], Link]", timeout: float) -> None:
        self._make_link = make_link
        self._timeout = timeout
        self._slot = PerProcess(_Slot)
        self._closed = False

    @property
    def connected(self) -> bool:
        """Whether this process has a live connection now. Asking does not open one."""
        link = self._slot.get().link
        return link is not None and link.connected

    def publish(self, subject: str, data: bytes, headers: Headers | None = None) -> None:
        """Queue a message. Those from one thread are sent in order, at most once."""
        if type(data) is not bytes:
            data = bytes(memoryview(data))  # The caller may change it before it is sent.
        self._link().publish(check_subject(subject), data, headers and headers.copy())

    def flush(self, timeout: float | None = None) -> None:
        """Wait for the server to take what is queued. Raises `TransportError` if it does not."""
        self._link().flush(self._timeout if timeout is None else timeout)

    def settle(self) -> None:
        """Like `flush`, but brief, never while disconnected, and it raises nothing."""
        if (link := self._slot.get().link) is not None:
            link.settle()

    def subscribe(self, subject: str, listener: "Listener") -> Callable[[], None]:
        """For `NatsSource`. Returns once the server has the subscription, with its undoing."""
        link = self._link()
        link.subscribe(subject, listener)
        return partial(link.unsubscribe, listener)

    def close(self, timeout: float | None = None) -> None:
        """Flush and disconnect. Raises `TransportError` if messages could not be delivered."""
        slot = self._slot.get()
        with slot.lock:
            self._closed = True
            link, slot.link = slot.link, None
        if link is not None:
            link.close(self._timeout if timeout is None else timeout)

    def _link(self) -> "Link":
        slot = self._slot.get()
        link = slot.link
        if link is not None and not link.ended:
            return link
        with slot.lock:
            if self._closed:
                raise TransportError("The NATS connection is closed.")
            if slot.link is None or slot.link.ended:
                slot.link = self._make_link()
                weakref.finalize(self, slot.link.stop, self._timeout).atexit = False
            return slot.link


def connect(
    url: str | Sequence[str],
    *,
    timeout: float = 5.0,
    max_pending_bytes: int = 16 * 1024 * 1024,
    **options: Any,
) -> NatsConnection:
    """Return a client of the server at `url`, or of a cluster: a list, or URLs joined by commas.

    It connects at its first use; call `flush()` to find out now. `timeout` bounds each wait.
    While the server is away, up to `max_pending_bytes` wait for it. `options` go to nats-py's
    `connect`: `user`, `password`, `token`, `user_credentials`, `tls` and so on.
    """
    from essessey_sync.nats.client import check_options  # A sink alone needs no nats-py.
    from essessey_sync.nats.link import Link

    check_options(options)
    if not (timeout > 0 and max_pending_bytes > 0):
        raise ConfigurationError("timeout and max_pending_bytes must be positive.")
    urls = _urls(url)
    if any(one.startswith(("ws://", "wss://")) for one in urls):
        with needs_extra("nats-ws"):
            importlib.import_module("aiohttp")  # nats-py would miss it only on its own thread.
    return NatsConnection(partial(Link, urls, options, timeout, max_pending_bytes), timeout)


def _urls(url: str | Sequence[str]) -> list[str]:
    urls = url.split(",") if isinstance(url, str) else list(url or ())
    if not urls or not all(isinstance(one, str) and _is_url(one.strip()) for one in urls):
        # The URL may hold a password, so it is not shown.
        raise ConfigurationError("A NATS URL looks like nats://host:4222 or tls://host:4222.")
    return [one.strip() for one in urls]


def _is_url(url: str) -> bool:
    scheme, separator, rest = url.rpartition("://")
    return bool(rest) and (not separator or scheme in _SCHEMES)
