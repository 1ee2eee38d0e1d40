"""A turn as the `messages` of Bedrock's Converse API, with blobs as the bytes that boto3 takes."""

import re
from base64 import b64decode

from essessey_sync.message.parsed import ContentBlock, Execution
from essessey_sync.providers.fields import Json, only
from essessey_sync.providers.history import NO_ANSWER, History, append_merged, lacks_answer

_IDS = re.compile(r"[a-zA-Z0-9_-]{1,64}")  # Bedrock allows `.` and `:`, but Claude behind it not.


def to_messages(history: History) -> list[Json]:
    messages: list[Json] = []
    for blocks, results, _ in history.exchanges(_IDS):
        content: list[Json] = []
        own = [block for block in blocks if history.kept(block)]
        paired = {str(b.get("id")) for b in own if b["type"] == "server_tool_use"}
        paired &= {str(b.get("tool_use_id")) for b in own if b["type"] == "server_tool_result"}
        for block in blocks:
            if block["type"] == "text":
                if block["text"].strip():
                    content.append({"text": block["text"]})
                elif content and "text" in content[-1]:  # A blank block is rejected.
                    content[-1]["text"] += block["text"]
            elif block["type"] == "tool_use":
                call = results[block["id"]].call
                use = {"toolUseId": call.id, "name": call.name, "input": call.input}
                content.append({"toolUse": use})
            elif (kept := history.kept(block)) and (part := _own_part(block, kept, paired)):
                content.append(part)
        while content and "reasoningContent" in content[-1]:
            content.pop()  # A message may not end in reasoning.
        append_merged(messages, "assistant", "content", content)
        append_merged(messages, "user", "content", [_result(done) for done in results.values()])
    if lacks_answer(history, messages, "assistant"):
        messages.append({"role": "assistant", "content": [{"text": NO_ANSWER}]})
    return messages


def _own_part(block: ContentBlock, kept: Json, paired: set[str]) -> Json | None:
    match block:
        case {"type": "thinking", "thinking": text} if "signature" in kept:
            return {
                "reasoningContent": {"reasoningText": {"text": text, **only(kept, "signature")}}
            }
        case {"type": "redacted_thinking", "data": str(data)}:
            return {"reasoningContent": {"redactedContent": b64decode(data)}}
        case {"type": "server_tool_use", "id": str(id)} if id in paired:
            use = {"toolUseId": id, "input": block["input"] or {}, **only(block, "name", "type")}
            return {"toolUse": use}
        case {"type": "server_tool_result", "tool_use_id": str(id), "content": content} if (
            id in paired
        ):
            kind = {"type": block["kind"]} if "kind" in block else {}
            result = {"toolUseId": id, "content": content, **only(block, "status"), **kind}
            return {"toolResult": result}
    return None


def _result(done: Execution) -> Json:
    text = done.result if done.result.strip() else "(no output)"
    status = {"status": "error"} if done.is_error else {}  # Some models take no status at all.
    return {"toolResult": {"toolUseId": done.call.id, "content": [{"text": text}], **status}}
