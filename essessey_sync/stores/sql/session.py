"""One way to write SQL for both databases.

In a statement, `:name` is a parameter and `:now` is the store's clock. A `{name}` is a table, or
words that the databases spell differently. Values reach the database only as parameters.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from importlib.resources import files
from itertools import chain
from typing import Any

import msgspec

_PARAMETER = re.compile(r"(?<!:):(\w+)")
_ROWS_PER_INSERT = 500


class Dialect:
    """`mark` spells a parameter, given its number. `now` is SQL for the clock, if there is any."""

    def __init__(
        self, words: Mapping[str, str], mark: Callable[[int], str], now: str | None = None
    ) -> None:
        self.words = words
        self._mark = mark
        self._now = now
        self.translate = lru_cache(maxsize=256)(self._translate)

    def _translate(self, statement: str) -> tuple[str, list[str]]:
        """Return the database's own SQL, and the names of its parameters in order."""
        names: list[str] = []

        def mark(match: re.Match[str]) -> str:
            if match[1] == "now" and self._now:
                return self._now
            names.append(match[1])
            return self._mark(len(names))

        return _PARAMETER.sub(mark, statement.format_map(self.words)), names


class Session(ABC):
    """A connection in one thread's hands. If it `writes`, all that it does is one transaction."""

    def __init__(self, dialect: Dialect, *, writes: bool) -> None:
        self.dialect = dialect
        self.writes = writes
        self.now = 0.0  # As of the last `select`.

    @abstractmethod
    def execute(self, statement: str, **values: object) -> None:
        """Run a statement, no later than the next one that returns something."""

    @abstractmethod
    def column(self, statement: str, **values: object) -> list[Any]:
        """Return the one column of bytes or of JSON that a statement gives."""

    def lock(self, key: str, *, shared: bool = False) -> None:  # noqa: B027
        """Hold a key until the transaction ends, if transactions can overlap."""

    def lock_rows(self, source: str, **values: object) -> None:  # noqa: B027
        """Hold some turns until the transaction ends, if transactions can overlap."""

    def select(self, columns: str, source: str, **values: object) -> list[Any]:
        """Return the rows of `SELECT columns FROM source`, in no order.

        They come as one JSON value, because `sqlite3` lets go of the GIL for each row, and winning
        it back from a busy thread takes 5 ms.
        """
        rows = "{gather}({array}(" + columns + "))"
        [found] = self.column(f"SELECT {{array}}(:now, {rows}) FROM {source}", **values)
        self.now, selected = msgspec.json.decode(found)
        return selected or []

    def insert(self, table: str, rows: Sequence[Sequence[object]]) -> None:
        """Add rows to a table, which may be followed by its columns."""
        for first in range(0, len(rows), _ROWS_PER_INSERT):  # Not one by one: see `select`.
            some = rows[first : first + _ROWS_PER_INSERT]
            marks, names = _value_list(len(some), len(some[0]))
            values = dict(zip(names, chain.from_iterable(some), strict=True))
            self.execute(f"INSERT INTO {table} VALUES {marks}", **values)

    def create_tables(self) -> None:
        for statement in files(__package__).joinpath("schema.sql").read_text().split(";"):
            self.execute(statement)


def storable(name: str) -> str:
    """Return an id as it is, or if a database might refuse it, as one that matches nothing."""
    return name if name.isascii() and "\0" not in name else ascii(name)


def among(column: str, parameter: str) -> str:
    """Return the condition that a column is in a parameter, which `json_list` has made."""
    kind = "texts" if column in ("id", "key", "stream") else "numbers"
    return f"{column} {{in_{kind}}}(:{parameter}){{end_in}}"


def json_list(items: Iterable[str | int]) -> str:
    return json.dumps([storable(item) if isinstance(item, str) else item for item in items])


@lru_cache(maxsize=64)
def _value_list(height: int, width: int) -> tuple[str, list[str]]:
    rows = [[f"v{row}_{column}" for column in range(width)] for row in range(height)]
    marks = ", ".join(f"(:{', :'.join(names)})" for names in rows)
    return marks, list(chain.from_iterable(rows))
