"""Arguments that Gemini streams as values at JSON paths, turned into JSON text as they come."""

import json
import re
from collections.abc import Callable
from typing import Any

from essessey_sync.providers.fields import MalformedFrame, string

Path = tuple[str | int, ...]

_STEP = re.compile(r"""\.([^.\[]+)|\[(\d{1,9})\]|\['((?:[^'\\]|\\.)*)'\]|\["((?:[^"\\]|\\.)*)"\]""")


class _Text(list[str]):
    """A string in pieces, so that adding to it is not quadratic."""


class PathArguments:
    """Values in document order are written at once.

    From the first that is not, the rest wait for `close`, which writes each top-level key that they
    touched again, whole. JSON parsers take the last of a repeated key.
    """

    def __init__(self, write: Callable[[str], None]) -> None:
        self._write = write
        self._tree: dict[str | int, Any] = {}
        self._continuing: dict[Path, _Text] = {}
        self._written: Path = ()  # Where the text so far ends.
        self._in_quotes = False
        self._deferred: dict[str | int, None] = {}

    @property
    def mid_string(self) -> bool:
        return bool(self._continuing)

    def add(self, json_path: str, value: Any, will_continue: bool) -> None:
        """Raises `MalformedFrame` for a path that cannot follow those before it."""
        path = _parse(json_path)
        text = self._continuing.pop(path, None)
        if text is not None:
            text.append(string(value))
            in_order = path == self._written
            fragment = _dumps(value or "")[1:-1]
        else:
            text = _Text([value]) if isinstance(value, str) else None
            new_from = self._insert(path, value if text is None else text)
            shared = _shared(path, self._written)
            in_order = new_from == shared
            fragment = self._lead_in(path, shared) + _dumps(value).removesuffix('"')
        if will_continue and text is not None:
            self._continuing[path] = text
        if in_order and not self._deferred:
            self._write(fragment)
            self._written, self._in_quotes = path, text is not None
        else:
            self._deferred[path[0]] = None

    def close(self) -> None:
        """Finish the text, unless a string is unfinished: then it must stay invalid."""
        if self._written and not self._continuing:
            again = "".join(f",{_dumps(k)}:{_dumps(_plain(self._tree[k]))}" for k in self._deferred)
            self._write(self._closing(0) + again + "}")

    def _insert(self, path: Path, value: Any) -> int | None:
        """Put `value` in the tree, and return the depth of the first step that was new."""
        node: Any = self._tree
        new_from = None
        for depth, step in enumerate(path):
            if not _holds(node, step):
                raise MalformedFrame("The path does not fit the values before it.")
            last = depth == len(path) - 1
            child = value if last else [] if isinstance(path[depth + 1], int) else {}
            new = step == len(node) if isinstance(step, int) else step not in node
            if new and new_from is None:
                new_from = depth
            if new and isinstance(step, int):
                node.append(child)
            elif new or last:
                node[step] = child
            node = node[step]
        return new_from

    def _lead_in(self, path: Path, shared: int) -> str:
        text = self._closing(shared) + "," if self._written else "{"
        for depth, step in enumerate(path[shared:]):
            if depth:
                text += "[" if isinstance(step, int) else "{"
            if isinstance(step, str):
                text += _dumps(step) + ":"
        return text

    def _closing(self, depth: int) -> str:
        """Close everything inside the container at `depth`."""
        inner = reversed(self._written[depth + 1 :])
        return '"' * self._in_quotes + "".join("]" if isinstance(s, int) else "}" for s in inner)


def _parse(json_path: str) -> Path:
    rest = json_path.removeprefix("$")
    rest = rest if rest.startswith((".", "[")) else f".{rest}"
    steps = list(_STEP.finditer(rest))
    if not steps or sum(len(step[0]) for step in steps) != len(rest):
        raise MalformedFrame("The path is not one of names and indexes.")
    return tuple(
        int(step[2]) if step[2] else step[1] or re.sub(r"\\(.)", r"\1", step[3] or step[4] or "")
        for step in steps
    )


def _holds(node: object, step: str | int) -> bool:
    if isinstance(step, int):
        return type(node) is list and step <= len(node)
    return type(node) is dict


def _shared(one: Path, other: Path) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((depth for depth, (a, b) in pairs if a != b), min(len(one), len(other)))


def _plain(node: Any) -> Any:
    if isinstance(node, _Text):
        return "".join(node)
    if isinstance(node, list):
        return [_plain(child) for child in node]
    return {key: _plain(child) for key, child in node.items()} if isinstance(node, dict) else node


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
