"""What a POST of an AG-UI client asks for.

The client sends its whole history, its state and its tools, any of which it can forge. Only its
last question, or its answers to calls, are read.
"""

import re
from itertools import takewhile
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from essessey_sync.core.jsontext import NOT_JSON, decode
from essessey_sync.dialects.chat_request import ChatRequest, read_chat_request
from essessey_sync.dialects.ui_message import Json
from essessey_sync.errors import BadAnswer

_OUR_ENDING = re.compile(r"\.[\w-]{0,8}\.\d+\Z")


class _Source(Struct, rename="camel"):
    type: str = ""
    value: str = ""
    mime_type: str = ""


class _Part(Struct):
    type: str
    text: str = ""
    source: _Source = field(default_factory=_Source)


class _Message(Struct, rename="camel"):
    id: str
    role: str
    content: str | list[_Part] | dict[str, Any] | None = None
    tool_call_id: str = ""
    error: str | None = None


class _Decision(Struct, forbid_unknown_fields=True):
    """No other field, because a client that sent edited arguments would think that they ran."""

    approved: bool
    reason: str | None = None


class _Resume(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: _Decision | bool | None = None


class RunInput(Struct, rename="camel"):
    thread_id: str
    run_id: str = ""
    messages: list[Json] = []
    resume: list[_Resume] | None = None


def piece_id(message_id: str, turn_id: str, number: int) -> str:
    """Return the id of one of the several AG-UI messages that an answer becomes."""
    return f"{message_id}.{turn_id[:8]}.{number}"


def answer_id(id: str) -> str:
    """Return our `message_id`, given the id of one of its pieces."""
    return _OUR_ENDING.sub("", id)


def read_run_input(body: bytes | str | Json) -> tuple[RunInput, list[_Message]]:
    try:
        given = msgspec.convert(decode(body) if isinstance(body, bytes | str) else body, RunInput)
        return given, msgspec.convert(given.messages, list[_Message])
    except (*NOT_JSON, msgspec.ValidationError) as error:
        raise BadAnswer(f"This is not a request of an AG-UI client: {error}.") from None


def read_ag_ui_request(body: bytes | str | Json) -> ChatRequest:
    """Read the JSON of an AG-UI run. Raises `BadAnswer`, a 400, if it is not one.

    Its `kind` is "message", "answers", or "reconnect" if the client has part of an answer.
    """
    given, messages = read_run_input(body)
    resume = given.resume or []
    latest_first = [each for each in reversed(messages) if each.role not in ("system", "developer")]
    if not latest_first:
        raise BadAnswer("The request has no messages.")
    if (last := latest_first[0]).role == "user":
        if any(each.status == "resolved" for each in resume):
            raise BadAnswer("A request can answer an interrupt or ask a question, but not both.")
        return _request(given, last.id, "user", _question_parts(last))
    since_question = list(takewhile(lambda each: each.role != "user", latest_first))
    id = answer_id(next((each for each in since_question if each.role != "tool"), last).id)
    trailing = takewhile(lambda each: each.role == "tool", since_question)
    results = (each for each in trailing if answer_id(each.id) != id)  # Those that we did not send.
    answers = [*map(_result_part, results), *map(_approval_part, resume)]
    request = _request(given, id, "assistant", answers)
    if not answers:
        request.kind = "reconnect"
    return request


def _request(given: RunInput, id: str, role: str, parts: list[Json]) -> ChatRequest:
    last = {"id": id, "role": role, "parts": parts}
    return read_chat_request({"id": given.thread_id, "messages": [last]})


def _parts(message: _Message) -> list[_Part]:
    content = message.content
    if isinstance(content, str):
        return [_Part("text", content)]
    return content if isinstance(content, list) else []


def _question_parts(message: _Message) -> list[Json]:
    parts: list[Json] = []
    for part in _parts(message):
        kind, value, media_type = msgspec.structs.astuple(part.source)
        if part.type == "text":
            parts.append({"type": "text", "text": part.text})
        elif kind in ("url", "data"):
            url = value if kind == "url" else f"data:{media_type};base64,{value}"
            parts.append({"type": "file", "mediaType": media_type, "url": url})
    return parts


def _result_part(message: _Message) -> Json:
    part = {"type": "tool", "toolCallId": message.tool_call_id}
    if message.error:
        return {**part, "state": "output-error", "errorText": message.error}
    output = "".join(each.text for each in _parts(message))
    return {**part, "state": "output-available", "output": output}


def _approval_part(entry: _Resume) -> Json:
    decision = entry.payload if entry.status == "resolved" else False
    if decision is None:
        raise BadAnswer(
            f"The answer to {entry.interrupt_id!r:.100} needs a payload with 'approved'."
        )
    approval = (
        {"approved": decision} if isinstance(decision, bool) else msgspec.to_builtins(decision)
    )
    return {"type": "tool", "toolCallId": entry.interrupt_id, "approval": approval}
