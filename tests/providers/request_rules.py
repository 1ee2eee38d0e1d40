"""What each format's hosts require of a request. `check` fails on a history that one would reject.

The shapes are the SDKs' own request types. The rest is from the providers' manuals and errors.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from itertools import groupby, pairwise

import botocore.session
from anthropic.types.beta import BetaMessageParam
from botocore.validate import validate_parameters
from google.genai.types import Content
from openai.types.chat import ChatCompletionMessageParam
from openai.types.responses import ResponseInputItemParam
from pydantic import TypeAdapter

_REQUEST_TYPES = {
    "anthropic": BetaMessageParam,
    "openai-chat": ChatCompletionMessageParam,
    "openai-responses": ResponseInputItemParam,
    "gemini": Content,
}
_PLAIN = re.compile(r"[a-zA-Z0-9_-]{1,64}").fullmatch


def check(format, messages, *, ended, model=""):
    """`messages` follow a question. If the turn has `ended`, another question follows them."""
    if format == "bedrock":
        validate_parameters({"modelId": "m", "messages": messages}, _converse_input())
    else:
        _exhaust(_adapter(format).validate_python(messages))
        assert '"provider":' not in json.dumps(messages)
    if format == "openai-chat":
        _chat(messages, ended, model)
    else:
        _RULES[format](messages, ended)


@cache
def _adapter(format):
    return TypeAdapter(list[_REQUEST_TYPES[format]])


@cache
def _converse_input():
    service = botocore.session.get_session().get_service_model("bedrock-runtime")
    return service.operation_model("ConverseStream").input_shape


def _exhaust(value):
    """Pydantic checks an `Iterable` field only as it is read."""
    if isinstance(value, dict | list | Iterator):
        for child in value.values() if isinstance(value, dict) else value:
            _exhaust(child)


def _alternate(roles, ended):
    for one, other in pairwise(["user", *roles, *["user"] * ended]):
        assert one != other, f"{one} follows {other}"


def _answered_at_once(asked, answered):
    """Both hold a list of ids for each message."""
    assert [[], *asked] == [*answered, []]
    ids = [id for each in asked for id in each]
    assert len(set(ids)) == len(ids)


def _anthropic(messages, ended):
    _alternate([message["role"] for message in messages], ended=False)  # It joins two of `user`.
    contents = [message["content"] for message in messages]

    def of(kind, id):
        return [[(b[id], b.get("toolset_name")) for b in c if b["type"] == kind] for c in contents]

    _answered_at_once(of("tool_use", "id"), of("tool_result", "tool_use_id"))
    server_calls, settled = set(), set()
    for content in contents:
        assert content and content[-1]["type"] not in ("thinking", "redacted_thinking")
        for at, block in enumerate(content):
            kind = block["type"]
            if "tool_id" in block.get("caller", ()):
                assert block["caller"]["tool_id"] in server_calls
            if kind == "text":
                assert block["text"].strip()
            elif kind == "thinking":
                assert block["signature"]
            elif kind == "tool_use":
                assert _PLAIN(block["id"]) and re.fullmatch(r"[\w-]{1,128}", block["name"], re.A)
            elif kind == "tool_result":
                assert block["content"] or not block.get("is_error")
            elif kind == "fallback":
                assert not {b["type"] for b in content[:at]} & {"thinking", "tool_use"}
            elif kind.endswith("_tool_use"):
                server_calls.add(block["id"])
            elif kind.endswith("_tool_result"):
                assert block["tool_use_id"] in server_calls
                settled.add(block["tool_use_id"])
    assert not ended or settled == server_calls


def _chat(messages, ended, model):
    runs = [list(run) for _, run in groupby(messages, lambda m: m["role"] == "tool" or id(m))]
    _alternate(["user" if run[0]["role"] == "tool" else "assistant" for run in runs], ended)
    _answered_at_once(
        [[call["id"] for call in run[0].get("tool_calls", ())] for run in runs],
        [[m["tool_call_id"] for m in run if m["role"] == "tool"] for run in runs],
    )
    said = [message for message in messages if message["role"] == "assistant"]
    for message in said:
        assert message.get("tool_calls") or message["content"].strip()
        for call in message.get("tool_calls", ()):
            assert 0 < len(call["id"]) <= 40 and _PLAIN(call[call["type"]]["name"])
            if call["type"] == "function":
                assert isinstance(json.loads(call["function"]["arguments"]), dict)
            if "mistral" in model:
                assert re.fullmatch("[a-zA-Z0-9]{9}", call["id"])
                assert call.keys() == {"id", "type", call["type"]}
        if "mistral" in model:
            assert message.keys() <= {"role", "content", "tool_calls"}
    if "deepseek" in model or any("reasoning_content" in message for message in said):
        assert all(isinstance(message.get("reasoning_content"), str) for message in said)


def _responses(items, ended):
    waiting, seen = {}, set()
    for item, following in pairwise([*items, {"type": "_output"}]):
        kind = item["type"]
        assert "created_by" not in item
        if "caller_id" in item.get("caller", ()):
            assert item["caller"]["caller_id"] in seen
        if kind == "reasoning":
            assert "status" not in item and not following["type"].endswith("_output")
        elif kind == "image_generation_call":
            assert item.keys() == {"type", "id", "status", "result"}
        elif kind.endswith("_output") and item.get("call_id"):
            assert waiting.pop(item["call_id"]).get("caller") == item.get("caller")
        elif item.get("call_id"):
            assert len(item["call_id"]) <= 64 and item["call_id"] not in seen
            assert _PLAIN(item.get("name", "built-in"))
            waiting[item["call_id"]] = item
            seen.add(item["call_id"])
    assert not any(ended or "name" in call for call in waiting.values())


def _gemini(contents, ended):
    _alternate([content["role"] for content in contents], ended)
    parts = [content["parts"] for content in contents]

    def of(kind):
        return [[(p[kind]["name"], p[kind].get("id")) for p in each if kind in p] for each in parts]

    assert [[], *of("functionCall")] == [*of("functionResponse"), []]
    for each in parts:
        assert any(not part.get("thought") and part.get("text") != "" for part in each)
        calls = [part for part in each if "functionCall" in part]
        assert not calls or calls[0]["thoughtSignature"]
        for call in calls:
            assert re.fullmatch(r"[a-zA-Z_][\w.:-]{0,127}", call["functionCall"]["name"], re.A)
        assert sum("toolCall" in p for p in each) == sum("toolResponse" in p for p in each)


def _bedrock(messages, ended):
    _alternate([message["role"] for message in messages], ended)

    def of(kind, on_server):
        blocks = ([b[kind] for b in message["content"] if kind in b] for message in messages)
        return [[b["toolUseId"] for b in each if ("type" in b) == on_server] for each in blocks]

    _answered_at_once(of("toolUse", False), of("toolResult", False))
    assert of("toolUse", True) == of("toolResult", True)
    for message in messages:
        assert message["content"] and "reasoningContent" not in message["content"][-1]
        for block in message["content"]:
            for part in block.get("toolResult", {}).get("content", [block]):
                assert part.get("text", "none").strip()
            if use := block.get("toolUse"):
                assert _PLAIN(use["toolUseId"]) and _PLAIN(use["name"])
                assert isinstance(use["input"], dict)
            if reasoning := block.get("reasoningContent", {}).get("reasoningText"):
                assert reasoning["signature"]


_RULES = {
    "anthropic": _anthropic,
    "openai-responses": _responses,
    "gemini": _gemini,
    "bedrock": _bedrock,
}
