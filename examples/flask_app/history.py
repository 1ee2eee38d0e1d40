"""The app's own database, which every worker process shares."""

import json
import secrets
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from essessey_sync import Turn

MESSAGE = "user = ? AND chat = ? AND message_id = ?"
# The highest part wins, and the first of equals. A finished answer is never replaced: a store that
# returns from an old snapshot would take it for a lost one, and recover it as a higher part.
AWAITS_PART = "(answer IS NULL OR (can_go_on AND part < ?))"


class History:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._run("CREATE TABLE IF NOT EXISTS secrets (name TEXT PRIMARY KEY, value TEXT)")
        self._run(
            "CREATE TABLE IF NOT EXISTS exchanges (position INTEGER PRIMARY KEY,"
            " message_id TEXT UNIQUE, user TEXT, chat TEXT, question TEXT, answer TEXT)"
        )
        self._add_column("part INTEGER NOT NULL DEFAULT 1")
        self._add_column("can_go_on INTEGER NOT NULL DEFAULT 0")
        self._run("CREATE INDEX IF NOT EXISTS by_chat ON exchanges (user, chat)")

    def session_secret(self) -> str:
        """The first worker to start makes it, and the others read the same one."""
        self._run("INSERT OR IGNORE INTO secrets VALUES ('session', ?)", secrets.token_hex(32))
        return str(self._run("SELECT value FROM secrets WHERE name = 'session'")[0][0])

    def has_question(self, user: str, chat: str, message_id: str) -> bool:
        return bool(self._run(f"SELECT 1 FROM exchanges WHERE {MESSAGE}", user, chat, message_id))

    def save_question(self, turn: Turn, question: str) -> None:
        self._run(
            "INSERT INTO exchanges (user, chat, message_id, question) VALUES (?, ?, ?, ?)",
            *_message_of(turn),
            json.dumps(question),  # SQLite would refuse half of a surrogate pair.
        )

    def awaits(self, turn: Turn) -> bool:
        """Whether this turn's answer would be saved."""
        query = f"SELECT 1 FROM exchanges WHERE {MESSAGE} AND {AWAITS_PART}"
        return bool(self._run(query, *_message_of(turn), turn.part))

    def save_answer(self, turn: Turn) -> None:
        """The hub calls this at least once for each part of a message, in any order."""
        answer = turn.snapshot()
        can_go_on = bool(answer.pending or (answer.error and answer.error.recovering))
        self._run(
            "UPDATE exchanges SET answer = ?, part = ?, can_go_on = ?"
            f" WHERE {MESSAGE} AND {AWAITS_PART}",
            json.dumps(answer.to_dict()),
            turn.part,
            can_go_on,
            *_message_of(turn),
            turn.part,
        )

    def exchanges(self, user: str, chat: str) -> list[dict[str, Any]]:
        """Return the chat, oldest first. An `answer` is None until its first part has ended."""
        rows = self._run(
            "SELECT message_id, question, answer, part, can_go_on FROM exchanges"
            " WHERE user = ? AND chat = ? ORDER BY position",
            user,
            chat,
        )
        return [
            {
                "id": id,
                "question": json.loads(question),
                "answer": answer and json.loads(answer),
                "part": part,
                "is_final": bool(answer and not can_go_on),
            }
            for id, question, answer, part, can_go_on in rows
        ]

    def _add_column(self, definition: str) -> None:
        try:
            self._run(f"ALTER TABLE exchanges ADD COLUMN {definition}")
        except sqlite3.OperationalError as error:
            if "duplicate column" not in str(error):
                raise

    def _run(self, statement: str, *values: object) -> list[Any]:
        # A connection for each statement suits any thread, and survives a fork.
        with closing(sqlite3.connect(self._path, timeout=30)) as db, db:
            return db.execute(statement, values).fetchall()


def _message_of(turn: Turn) -> tuple[str, str, str]:
    return str(turn.owner), turn.stream_id, turn.message_id
