"""A turn as Anthropic's `messages`."""

import re

from essessey_sync.message.parsed import ContentBlock, Execution
from essessey_sync.providers.fields import Json, only, without
from essessey_sync.providers.formats.messages import is_known_block
from essessey_sync.providers.history import Exchange, History, append_merged
from essessey_sync.providers.round_writer import PROVIDER

_IDS = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_NAMES = re.compile(r"[a-zA-Z0-9_-]{1,128}")


def to_messages(history: History) -> list[Json]:
    messages: list[Json] = []
    # Anthropic asks that a refused answer be discarded.
    rounds = [each for each in history.exchanges(_IDS, _NAMES) if not each.refused]
    server_calls = _server_calls(history, rounds)
    for blocks, results, _ in rounds:
        content: list[Json] = []
        answers = []
        for block in blocks:
            if block["type"] == "text":
                _add_text(content, block)
            elif block["type"] == "tool_use":
                done, toolset = results[block["id"]], only(block, "toolset_name")
                call = {"id": done.call.id, "name": done.call.name, "input": done.call.input}
                content.append({"type": "tool_use", **call, **toolset, **only(block, "caller")})
                answers.append(_result(done) | toolset)
            elif _is_usable(history, block) and _server_id(block) in server_calls:
                content.append(without(block, PROVIDER))
        for block in content:
            if _caller_id(block) not in server_calls:
                del block["caller"]
        while content and content[-1]["type"] in ("thinking", "redacted_thinking"):
            content.pop()  # A message may not end in thinking.
        append_merged(messages, "assistant", "content", content)
        append_merged(messages, "user", "content", answers)
    return messages


def _is_usable(history: History, block: ContentBlock) -> bool:
    """False for a block that is foreign, unsigned or incomplete."""
    own = history.kept(block)
    if own.get("withheld") or (PROVIDER in block and not own):
        return False
    if block["type"] == "thinking":
        return bool(block.get("signature"))
    if block["type"].endswith("_tool_use") and not isinstance(block["input"], dict):
        return False
    return history.is_finished(block) and bool(own or is_known_block(block["type"]))


def _server_calls(history: History, rounds: list[Exchange]) -> set[str | None]:
    """Return the ids of the server calls that go back, and None, the id of any other block."""
    blocks = [block for each in rounds for block in each.blocks if _is_usable(history, block)]
    asked = {_server_id(block) for block in blocks if block["type"].endswith("_tool_use")}
    settled = {_server_id(block) for block in blocks if block["type"].endswith("_tool_result")}
    if history.resumable and rounds:
        for block in reversed(rounds[-1].blocks):
            if block["type"] == "fallback":
                break
            settled |= {_server_id(block), _caller_id(block)}
    return asked & settled | {None}


def _server_id(block: ContentBlock) -> str | None:
    if block["type"].endswith("_tool_use"):
        return str(block.get("id"))
    return str(block.get("tool_use_id")) if block["type"].endswith("_tool_result") else None


def _caller_id(block: ContentBlock) -> str | None:
    """Return the id of the code execution that made this call, if one did."""
    caller = block.get("caller")
    return str(caller["tool_id"]) if isinstance(caller, dict) and "tool_id" in caller else None


def _add_text(content: list[Json], block: ContentBlock) -> None:
    text = block["text"]
    if text.strip():
        citations = block.get("citations")
        own = list(filter(_is_own_citation, citations)) if isinstance(citations, list) else []
        content.append({"type": "text", "text": text} | ({"citations": own} if own else {}))
    elif content and content[-1]["type"] == "text":  # A blank block is rejected.
        content[-1]["text"] += text


def _is_own_citation(citation: object) -> bool:
    return isinstance(citation, dict) and str(citation.get("type")).endswith("_location")


def _result(done: Execution) -> Json:
    result: Json = {"type": "tool_result", "tool_use_id": done.call.id}
    if done.is_error:
        return result | {"content": done.result or "Error", "is_error": True}
    return result | {"content": done.result}
