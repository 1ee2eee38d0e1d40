"""What a hub needs from Django."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from datetime import tzinfo
from typing import Any

from essessey_sync.core.extras import needs_extra
from essessey_sync.core.pooling import releasing_with
from essessey_sync.hub.host import Host, Request

with needs_extra("django"):
    from django.db import connections
    from django.utils import timezone, translation

    from essessey_sync.django.transactions import after_commit


current_request: ContextVar[Request | None] = ContextVar("essessey_request", default=None)


class DjangoHost(Host):
    def context(self) -> AbstractContextManager[object]:
        # Django keeps these two for each thread, so a copy of the context variables lacks them.
        return _in_thread(translation.get_language(), timezone.get_current_timezone())

    def request(self) -> Request | None:
        return current_request.get()

    def is_in_transaction(self) -> bool:
        return any(db.in_atomic_block for db in connections.all(initialized_only=True))

    def after_commit(self, committed: Callable[[], None], rolled_back: Callable[[], None]) -> bool:
        return after_commit(committed, rolled_back)


@contextmanager
def _in_thread(language: str | None, zone: tzinfo) -> Iterator[None]:
    is_active = language == translation.get_language()  # Activating one loads its catalogue.
    try:
        with (
            nullcontext() if is_active else translation.override(language),
            timezone.override(zone),
            releasing_with(_release_idle_connections),
        ):
            yield
    finally:
        release_connections()


def _release_idle_connections() -> None:
    """The producer goes on after this, so whatever it may still be using stays open."""
    for db in connections.all(initialized_only=True):
        if (
            db.connection is None or db.vendor == "sqlite"
        ):  # Which has no connections to run out of.
            continue
        if db.get_autocommit() and not (db.in_atomic_block or _is_iterating(db)):
            db.close()


def _is_iterating(db: Any) -> bool:
    """Whether a `QuerySet.iterator()` still has a cursor on the Postgres server."""
    if not getattr(db, "_named_cursor_idx", 0):  # Django has never made one on this thread.
        return False
    with db.cursor() as cursor:
        cursor.execute("SELECT 1 FROM pg_cursors WHERE is_holdable")
        return cursor.fetchone() is not None


def release_connections() -> None:
    """Close this thread's database connections that are not in a transaction. They reopen."""
    for db in connections.all(initialized_only=True):
        if not db.in_atomic_block:
            db.close()
