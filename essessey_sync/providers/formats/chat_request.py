"""A turn as Chat Completions `messages`."""

import re

from essessey_sync.message.parsed import ContentBlock, Execution, ToolCall
from essessey_sync.providers.fields import Json, only
from essessey_sync.providers.formats.chat import CALL_SIGNATURES
from essessey_sync.providers.formats.chat_reasoning import SENT_BACK
from essessey_sync.providers.history import NO_ANSWER, Exchange, History, lacks_answer

_IDS = re.compile(r"[!-~]{1,40}")
_MISTRAL_IDS = re.compile(r"[a-zA-Z0-9]{9}")
_is_mistral = re.compile("[sx]tral", re.IGNORECASE).search  # Also Codestral, Pixtral and the rest.


def to_messages(history: History) -> list[Json]:
    messages: list[Json] = []
    rounds = list(history.exchanges(_MISTRAL_IDS if _is_mistral(history.model) else _IDS))
    blank = {"role": "assistant", "content": ""} | dict.fromkeys(_fields(history, rounds), "")
    for blocks, results, _ in rounds:
        if not (results or any(b["type"] == "text" and b["text"].strip() for b in blocks)):
            continue
        if not messages or messages[-1]["role"] != "assistant":  # Roles alternate.
            messages.append(dict(blank))
        _add_round(messages[-1], [(block, _kept(history, block)) for block in blocks], results)
        messages += (
            {"role": "tool", "tool_call_id": done.call.id, "content": done.result}
            for done in results.values()
        )
    if lacks_answer(history, messages, "assistant"):
        messages.append(blank | {"content": NO_ANSWER})
    return messages


def _kept(history: History, block: ContentBlock) -> Json:
    """A host's private fields go only to the family of models that is known to have sent them."""
    own = history.kept(block)
    foreign = history.model and _family(own.get("model", "")) != _family(history.model)
    return {} if foreign else own


def _family(model: str) -> str:
    """Return a model's first word, which an alias shares with the name that the host reports."""
    return re.split("[^a-z]", model.lower().rpartition("/")[2], maxsplit=1)[0]


def _fields(history: History, rounds: list[Exchange]) -> list[str]:
    """Return the reasoning fields that every message of the model's must have, even if empty.

    The hosts that use one require it back in a turn with tools, and DeepSeek in any turn.
    """
    if _family(history.model) == "deepseek":
        return ["reasoning_content"]
    kept = [_kept(history, block) for each in rounds for block in each.blocks]
    uses_tools = any(each.results for each in rounds)
    wanted = (own for own in kept if uses_tools or _family(own.get("model", "")) == "deepseek")
    return sorted({own.get("field", "") for own in wanted}.intersection(SENT_BACK))


def _add_round(
    message: Json, blocks: list[tuple[ContentBlock, Json]], results: dict[str, Execution]
) -> None:
    """Each block comes with what it keeps for this host."""
    texts: dict[str, list[str]] = {"content": []}
    texts |= {field: [] for field in SENT_BACK if field in message}
    private: Json = {}
    for block, own in blocks:
        private |= own.get("message", {})
        match block["type"]:
            case "text":
                texts["content"].append(block["text"])
            case "thinking" if "tag" in own:
                if results:  # The model needs that thinking to go on from its calls.
                    texts["content"].append(f"<{own['tag']}>{block['thinking']}</{own['tag']}>\n\n")
            case "thinking" if own.get("field") in texts:
                texts[own["field"]].append(block["thinking"])
            case "tool_use":
                message.setdefault("tool_calls", []).append(_call(results[block["id"]].call, own))
    message |= private | {field: message[field] + "".join(each) for field, each in texts.items()}
    message["content"] = message["content"] or None


def _call(call: ToolCall, own: Json) -> Json:
    kind = "custom" if own.get("custom") else "function"
    body = (
        {"input": call.input.get("input", "")}
        if kind == "custom"
        else {"arguments": call.arguments}
    )
    return {
        "id": call.id,
        "type": kind,
        kind: {"name": call.name, **body},
        **only(own, *CALL_SIGNATURES),
    }
