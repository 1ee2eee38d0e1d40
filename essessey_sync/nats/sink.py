"""Events to NATS messages."""

import inspect
import threading
from collections.abc import Callable
from typing import Any, Protocol

from essessey_sync.core.event import Event
from essessey_sync.message.wire import TERMINAL
from essessey_sync.nats.connection import NatsConnection
from essessey_sync.nats.envelope import Prefix, headers_for, spell_prefix, subject_for, turn_of

_ASYNC_CLIENT = (
    "This NATS client is async, so nothing would be sent. Use essessey_sync.nats.connect(url)."
)
_MAX_OPEN_TURNS = 100_000


class Publishes(Protocol):
    def publish(self, subject: str, data: bytes, /) -> object: ...


class NatsSink:
    """Publishes each event's payload on `<prefix>.<event name>`.

    `conn` needs a blocking `publish(subject, data, headers=...)`. Without that last parameter,
    ids do not travel and readers cannot notice a gap. `prefix` is a literal subject, or a tuple
    such as `("chat", chat_id)`, whose parts may be any text and become one token each.
    """

    def __init__(self, conn: Publishes, prefix: Prefix) -> None:
        publish: Any = getattr(conn, "publish", None)
        if not callable(publish):
            raise TypeError(f"Expected a NATS client with publish(), not {type(conn).__name__}.")
        if inspect.iscoroutinefunction(publish):
            raise TypeError(_ASYNC_CLIENT)
        self.prefix = spell_prefix(prefix)
        self._conn = conn
        self._publish = _with_headers(publish)
        self._lock = threading.Lock()  # Guards the two below, and keeps the numbers in order.
        self._counts: dict[str, int] = {}  # By turn, until it ends.
        self._refused_id: str | None = None

    def emit(self, event: Event) -> None:
        with self._lock:
            number = self._number(event)
            try:
                subject = subject_for(self.prefix, event.event)
                result = self._publish(subject, event.data, headers=headers_for(event.id, number))
            except Exception:
                self._refused_id = event.id
                raise
            if event.event in TERMINAL:
                del self._counts[turn_of(event)]
        if result is not None and inspect.iscoroutine(result):
            result.close()
            raise TypeError(_ASYNC_CLIENT)
        if event.event in TERMINAL and isinstance(self._conn, NatsConnection):
            self._conn.settle()  # A task's process may leave next, by os._exit.

    def _number(self, event: Event) -> int:
        """A refused event keeps its number, so readers see the hole, unless its id comes again."""
        turn = turn_of(event)
        number = self._counts.get(turn, 0)
        if not number and len(self._counts) >= _MAX_OPEN_TURNS:  # Their endings never came.
            del self._counts[next(iter(self._counts))]
        if not number or event.id is None or event.id != self._refused_id:
            number = self._counts[turn] = number + 1
        return number


def _with_headers(publish: Callable[..., object]) -> Callable[..., object]:
    try:
        inspect.signature(publish).bind("subject", b"", headers={})
    except TypeError:
        return lambda subject, data, headers: publish(subject, data)
    except ValueError:  # Written in C, with no signature to ask.
        pass
    return publish
