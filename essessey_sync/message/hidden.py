"""What `hide` leaves of a block. Whatever might hold hidden content is left out with it.

- A hidden block keeps its type and its ids, and is marked `hidden`.
- `provider` data can repeat any block's content, so no block keeps it.
- A tool's error can quote its input, as a provider's own tool does in its result. They go with it.
- Citations quote the results of a provider's tools. They go once such a result has.
- Nothing says what a block of an unknown type holds, so it is hidden unless it is media.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from essessey_sync.errors import ConfigurationError

Hide = Iterable[str] | str
"""Words, or text with commas between them."""

_Json = dict[str, Any]

_TOOL_WORDS = "tool_input", "tool_result"
_MEDIA = "image", "image_url", "audio", "file"
_MEDIA_OR_THOUGHT = "inlineData", "inline_data"  # Gemini also thinks in pictures.
_EMPTY = {"thinking": {"thinking": "", "signature": ""}, "redacted_thinking": {"data": ""}}


def hidden_words(hide: Hide) -> frozenset[str]:
    """Raises `ConfigurationError` for a word that would hide nothing."""
    if isinstance(hide, str):
        hide = [word.strip() for word in hide.split(",") if word.strip()]
    words = list(hide) if isinstance(hide, Iterable) else [hide]
    for word in words:
        kind, colon, tool = word.partition(":") if isinstance(word, str) else ("", "", "")
        is_named = bool(tool) and tool == tool.strip()
        if word != "thinking" and not (kind in _TOOL_WORDS and (is_named or not colon)):
            raise ConfigurationError(
                f"hide takes 'thinking', 'tool_input' and 'tool_result', of which the last two may "
                f"name a tool, as in 'tool_result:fraud_score'. It got {word!r}."
            )
    return _shared(frozenset(words))


@lru_cache(maxsize=256)
def _shared(words: frozenset[str]) -> frozenset[str]:
    """Thousands of idle readers then hold one set between them."""
    return words


class BlockFilter:
    """Give it the blocks of one message in order, since a result does not name its tool."""

    def __init__(self, words: frozenset[str]) -> None:
        self._words = words
        self._tools: dict[str, object] = {}  # Their names, by the call's id.
        self._secret_keys = {"provider", "signature"} if "thinking" in words else {"provider"}

    def stand_in(self, block: _Json) -> _Json | None:
        """Return what is shown in place of a hidden block, or None if it is not hidden."""
        kind = str(block.get("type"))
        if kind.endswith("tool_use"):
            self._tools[str(block.get("id"))] = block.get("name")
            if not self._hides("tool_input", str(block.get("id"))):
                return None
            rest = {**_only(block, "id", "name"), "input": {}}
        elif kind.endswith("tool_result"):
            if not self._hides_result(block):
                return None
            rest = {**_only(block, "tool_use_id", "is_error", "denied"), "content": ""}
            if kind != "tool_result":
                self._secret_keys |= {"citations", "citation"}
        elif kind in _EMPTY or kind in _MEDIA_OR_THOUGHT:
            if "thinking" not in self._words:
                return None
            rest = _EMPTY.get(kind, {})
        elif kind == "text" or kind in _MEDIA:
            return None
        else:
            rest = {}
        return {"type": kind, **rest, "hidden": True}

    def cleaned(self, fields: _Json) -> _Json:
        """Return a block that is shown, or a delta of it, without what goes with hidden ones."""
        return {key: value for key, value in fields.items() if key not in self._secret_keys}

    def shown(self, block: _Json) -> _Json:
        return self.stand_in(block) or self.cleaned(block)

    def event_data(self, name: str, data: Any) -> Any:
        """The question of LangGraph's `interrupt()`, which `relay` publishes, quotes the calls."""
        if name == "interrupt" and isinstance(data, dict) and "tool_use_id" in data:
            return (
                {**data, "value": None} if self._hides("tool_input", data["tool_use_id"]) else data
            )
        return data

    def _hides_result(self, block: _Json) -> bool:
        id = block.get("tool_use_id")
        may_quote_input = block.get("is_error") or block["type"] != "tool_result"
        return self._hides("tool_result", id) or bool(
            may_quote_input and self._hides("tool_input", id)
        )

    def _hides(self, word: str, call_id: object) -> bool:
        if (tool := self._tools.get(str(call_id))) is None:  # It may be any tool's.
            return any(each.startswith(word) for each in self._words)
        return word in self._words or f"{word}:{tool}" in self._words


def _only(block: _Json, *keys: str) -> _Json:
    return {key: block[key] for key in keys if key in block}
