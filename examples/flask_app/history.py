"""The app's own database, which every worker process shares."""

import json
import secrets
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from essessey_sync import ParsedStream


class History:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._run("CREATE TABLE IF NOT EXISTS secrets (name TEXT PRIMARY KEY, value TEXT)")
        self._run(
            "CREATE TABLE IF NOT EXISTS exchanges (position INTEGER PRIMARY KEY,"
            " message_id TEXT UNIQUE, user TEXT, chat TEXT, question TEXT, answer TEXT)"
        )
        self._run("CREATE INDEX IF NOT EXISTS by_chat ON exchanges (user, chat)")

    def session_secret(self) -> str:
        """The first worker to start makes it, and the others read the same one."""
        self._run("INSERT OR IGNORE INTO secrets VALUES ('session', ?)", secrets.token_hex(32))
        return str(self._run("SELECT value FROM secrets WHERE name = 'session'")[0][0])

    def save_question(self, user: str, chat: str, message_id: str, question: str) -> None:
        self._run(
            "INSERT INTO exchanges (message_id, user, chat, question) VALUES (?, ?, ?, ?)",
            message_id,
            user,
            chat,
            json.dumps(question),  # SQLite would refuse half of a surrogate pair.
        )

    def save_answer(self, answer: ParsedStream) -> None:
        saved = json.dumps(answer.to_dict())
        self._run("UPDATE exchanges SET answer = ? WHERE message_id = ?", saved, answer.message_id)

    def exchanges(self, user: str, chat: str) -> list[dict[str, Any]]:
        """Return the chat, oldest first. An `answer` is None until its turn has ended."""
        rows = self._run(
            "SELECT message_id, question, answer FROM exchanges"
            " WHERE user = ? AND chat = ? ORDER BY position",
            user,
            chat,
        )
        return [
            {"id": id, "question": json.loads(question), "answer": answer and json.loads(answer)}
            for id, question, answer in rows
        ]

    def _run(self, statement: str, *values: str) -> list[Any]:
        # A connection for each statement suits any thread, and survives a fork.
        with closing(sqlite3.connect(self._path, timeout=30)) as db, db:
            return db.execute(statement, values).fetchall()
