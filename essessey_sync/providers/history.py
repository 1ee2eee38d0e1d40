"""A turn as the rounds that every format's messages are made from."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from essessey_sync.core.jsontext import encode
from essessey_sync.message.parsed import ContentBlock, Execution, ParsedStream, ToolCall
from essessey_sync.providers.round_writer import PROVIDER
from essessey_sync.providers.translator import Json

_NO_RESULT = "The tool call was interrupted and has no result."


class Exchange(NamedTuple):
    """What the model said in one round, and a result for each of its calls, by id and in order."""

    blocks: list[ContentBlock]
    results: dict[str, Execution]


def exchanges(parsed: ParsedStream) -> Iterator[Exchange]:
    """Every call comes out well formed and answered, as providers reject anything less."""
    answered = {execution.call.id: execution for execution in parsed.executions}
    calls = {call.id: call for call in parsed.tool_calls}
    for blocks in parsed.rounds:
        results = {}
        for id in (block["id"] for block in blocks if block["type"] == "tool_use"):
            done = answered.get(id) or Execution(calls[id], _NO_RESULT, is_error=True)
            results[id] = Execution(_well_formed(done.call), done.result, done.is_error)
        yield Exchange([block for block in blocks if block["type"] != "tool_result"], results)


def kept(block: ContentBlock, format: str) -> Json:
    """Return what the block keeps for `format`: nothing, if another one made it."""
    data = block.get(PROVIDER)
    return data if isinstance(data, dict) and data.get("format") == format else {}


def without(fields: Json, *names: str) -> Json:
    return {name: value for name, value in fields.items() if name not in names}


def append_merged(messages: list[Json], role: str, field: str, items: list[Any]) -> None:
    """Add a message, unless it is empty. Roles alternate, so it may join the last one."""
    if items and messages and messages[-1]["role"] == role:
        messages[-1][field] += items
    elif items:
        messages.append({"role": role, field: items})


def _well_formed(call: ToolCall) -> ToolCall:
    name = call.name or "unknown"
    if isinstance(call.input, dict):
        return ToolCall(call.id, name, call.arguments, call.input)
    wrapped = {"invalid_json": call.arguments}
    return ToolCall(call.id, name, encode(wrapped).decode(), wrapped)
