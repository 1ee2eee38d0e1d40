"""A call's argument JSON, as it arrives in fragments."""

import json
import re
from itertools import pairwise
from typing import Any

from essessey_sync.core.packed_list import PackedList

_STRUCTURE = re.compile(r'\\.?|["{}]', re.DOTALL)


class Arguments:
    """Some hosts send again what they have sent, and good fragments can look just like that.

    So from the first fragment that may be a repeat, the rest are held until `settle`, when the
    whole of them shows which it was. Each character is scanned once, however often `whole` is read.
    """

    def __init__(self) -> None:
        self.size = 0  # Of the text that is not held.
        self._fragments = PackedList(str)
        self._held: list[str] = []
        self._scanned = 0  # How many of the fragments.
        self._depth = 0
        self._in_string = False
        self._escape = ""  # A backslash that ended the last fragment.
        self._whole: bool | None = None  # None until the outer braces have closed.

    @property
    def text(self) -> str:
        return "".join(self._fragments)

    @property
    def whole(self) -> bool:
        """Whether the text is a finished object, to which no fragment can add."""
        for fragment in self._fragments[self._scanned :]:
            if self._whole is None:
                self._scan(fragment)
            elif fragment.strip():
                self._whole = False
        self._scanned = len(self._fragments)
        return bool(self._whole)

    def add(self, fragment: str) -> bool:
        """Take a fragment that is not empty, and return whether to publish it now."""
        if self._held or (fragment[0] == "{" and self.size and self._may_repeat(fragment)):
            self._held.append(fragment)
            return False
        self._fragments.append(fragment)
        self.size += len(fragment)
        return True

    def settle(self) -> str:
        """Return what remains to be published, now that no more will come."""
        held, self._held = self._held, []
        rest = _beyond(self.text, held) if held else ""
        self._fragments.append(rest)
        self.size += len(rest)
        return rest

    def _may_repeat(self, fragment: str) -> bool:
        return (len(fragment) >= self.size and fragment.startswith(self.text)) or self.whole

    def _scan(self, fragment: str) -> None:
        text, self._escape = self._escape + fragment, ""
        for mark in _STRUCTURE.findall(text):
            if mark == "\\":
                self._escape = mark
            elif mark == '"':
                self._in_string = not self._in_string
            elif mark in "{}" and not self._in_string:
                self._depth += 1 if mark == "{" else -1
                if self._depth <= 0:
                    self._whole = _is_object(self.text)
                    return


def parse_json(text: str) -> Any:
    """Return the value of `text`, or None. Unlike msgspec, this allows half a surrogate pair."""
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return None


def _beyond(sent: str, held: list[str]) -> str:
    """Return what `held` adds to `sent`. Fragments that make sense as they are stay untouched."""
    rest = "".join(held)
    if _is_object(sent + rest):
        return rest
    if isinstance(value := parse_json(sent), dict) and (
        parse_json(rest) == value or all(parse_json(each) in (value, {}) for each in held)
    ):
        return ""
    if all(later.startswith(earlier) for earlier, later in pairwise([sent, *held])):
        return held[-1].removeprefix(sent)  # Each was everything so far.
    return rest


def _is_object(text: str) -> bool:
    return isinstance(parse_json(text), dict)
