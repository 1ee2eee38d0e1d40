"""Giving Flask-SQLAlchemy's connection back to its pool, when that loses nothing."""

import importlib
from typing import Any


class ReadOnlyWatch:
    """Follows one app context's session, whose first query begins a transaction by itself."""

    def __init__(self, session: Any) -> None:
        self._listen = importlib.import_module("sqlalchemy.event").listen
        self._session = session
        self._has_only_read = not session.in_transaction()  # A test may share its own session.
        self._listen(session, "after_begin", self._on_begin)
        self._listen(session, "after_transaction_end", self._on_end)

    def release(self) -> None:
        """End a transaction that the application did not ask for, and that has only read."""
        session = self._session
        transaction = session.get_transaction()
        if transaction is None or not _began_by_itself(transaction):
            return
        has_changes = session.new or session.dirty or session.deleted
        if has_changes or session.in_nested_transaction() or not self._has_only_read:
            return
        # A rollback would expire the loaded objects, and reading one would take a connection again.
        expires, session.expire_on_commit = session.expire_on_commit, False
        try:
            session.commit()
        finally:
            session.expire_on_commit = expires

    def _on_begin(self, session: Any, transaction: Any, connection: Any) -> None:
        self._listen(connection, "before_cursor_execute", self._on_statement)

    def _on_end(self, session: Any, transaction: Any) -> None:
        if transaction.parent is None:
            self._has_only_read = True

    def _on_statement(
        self, connection: Any, cursor: Any, sql: str, parameters: Any, context: Any, many: bool
    ) -> None:
        is_streamed = context is not None and context.execution_options.get("stream_results")
        if is_streamed or not _only_reads(sql):
            self._has_only_read = False


def _began_by_itself(transaction: Any) -> bool:
    origin = getattr(transaction, "origin", None)  # SQLAlchemy 1.4 does not say.
    return origin is not None and origin.name == "AUTOBEGIN" and bool(transaction.is_active)


def _only_reads(sql: str) -> bool:
    """A SELECT with no FROM is there for its function, which may take a lock or set a variable."""
    words = sql.upper().split()
    return words[:1] == ["SELECT"] and "FROM" in words and {"FOR", "LOCK", "INTO"}.isdisjoint(words)
