"""A turn as Gemini's `contents`."""

import re
from base64 import b64encode
from contextlib import suppress

from essessey_sync.core.jsontext import NOT_JSON, decode
from essessey_sync.message.parsed import ContentBlock, Execution
from essessey_sync.providers.fields import Json, only, without
from essessey_sync.providers.history import NO_ANSWER, History, append_merged, lacks_answer
from essessey_sync.providers.round_writer import PROVIDER

_ANY_ID = re.compile(".*", re.DOTALL)  # Only Gemini's own ids are sent.
_NAMES = re.compile(r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}")
_SIGNATURE = "thoughtSignature"
# Gemini 3 rejects a round whose first call is unsigned, and takes this for one it did not make.
_NOT_GEMINIS = b64encode(b"skip_thought_signature_validator").decode()


def to_messages(history: History) -> list[Json]:
    contents: list[Json] = []
    for blocks, results, _ in history.exchanges(_ANY_ID, _NAMES):
        parts: list[Json] = []
        responses: list[Json] = []
        settled = {str(block.get("id")) for block in blocks if block["type"] == "toolResponse"}
        for block in blocks:
            own = history.kept(block)
            signature = {_SIGNATURE: own["signature"]} if "signature" in own else {}
            if block["type"] == "tool_use":
                done = results[block["id"]]
                named = {"name": done.call.name, **only(own, "id")}
                if not (signature or responses):
                    signature = {_SIGNATURE: _NOT_GEMINIS}
                parts.append({"functionCall": {**named, "args": done.call.input}, **signature})
                responses.append({"functionResponse": {**named, "response": _response(done)}})
            elif block["type"] == "toolCall" and str(block.get("id")) not in settled:
                continue  # A server call that was cut off.
            elif part := _said(block, own):
                parts.append(part | signature)
        if any(not part.get("thought") and part.get("text") != "" for part in parts):
            append_merged(contents, "model", "parts", parts)
        append_merged(contents, "user", "parts", responses)
    if lacks_answer(history, contents, "model"):
        contents.append({"role": "model", "parts": [{"text": NO_ANSWER}]})
    return contents


def _said(block: ContentBlock, own: Json) -> Json | None:
    if block["type"] == "text":
        return {"text": block["text"]} if block["text"] or own else None
    if not own:
        return None
    if block["type"] == "thinking":
        return {"text": block["thinking"], "thought": True}
    return {block["type"]: without(block, "type", PROVIDER), **only(own, "thought")}


def _response(done: Execution) -> Json:
    if done.is_error:
        return {"error": done.result}
    with suppress(*NOT_JSON):
        if isinstance(value := decode(done.result), dict | list):
            return {"output": value}
    return {"output": done.result}
