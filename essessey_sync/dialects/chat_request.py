"""What a POST of the Vercel AI SDK's `useChat` asks for.

The client sends its whole history, any of which it can forge. Only its last message is read.
"""

from collections.abc import Iterable
from itertools import takewhile
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from essessey_sync.core.jsontext import NOT_JSON, decode
from essessey_sync.dialects.ui_message import Json
from essessey_sync.errors import BadAnswer, PublicError, TurnSuperseded
from essessey_sync.message.parsed import ParsedStream

Kind = Literal["message", "regeneration", "edit", "answers", "reconnect"]


class _Approval(Struct):
    approved: bool | None = None
    reason: str | None = None


class _Part(Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str = ""
    state: str = ""
    approval: _Approval = field(default_factory=_Approval)
    output: Any = None
    error_text: str = ""


class _Message(Struct):
    id: str
    role: Literal["user", "assistant"]
    parts: list[_Part]


class _Body(Struct, rename="camel"):
    id: str
    messages: list[Any]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None


class ChatRequest:
    """`kind` says whether it is a new question, one to answer again, an edited one, or answers."""

    def __init__(self, chat_id: str, kind: Kind, last: _Message) -> None:
        self.chat_id = chat_id
        self.kind = kind
        self._last = last

    @property
    def question(self) -> Json:
        """The user's message as a `UIMessage`, with only its text and its files."""
        if self._last.role != "user":
            raise BadAnswer(f"The request has no question. Its kind is {self.kind!r}.")
        parts = [shown for part in self._last.parts if (shown := _user_part(part))]
        return {"id": self._last.id, "role": "user", "parts": parts}

    def history(self, saved: Iterable[Json]) -> list[Json]:
        """Return your saved `UIMessage`s up to the question, and the question.

        One that was asked before takes its old place, and what came after it is left out.
        """
        earlier = takewhile(lambda message: message["id"] != self._last.id, saved)
        return [*earlier, self.question]

    def answers(self, paused: ParsedStream) -> dict[str, Any]:
        """Return the keywords for `turn.proceed`, given that turn's `snapshot()`."""
        if self._last.id != paused.message_id:
            raise TurnSuperseded("The answers are not for the newest message of this chat.")
        if not paused.pending:  # Or a page that sends by itself could restart a stopped turn.
            raise BadAnswer("The message has no call that waits for an answer.")
        parts = {part.tool_call_id: part for part in self._last.parts}
        approvals: dict[str, bool | str] = {}
        results: dict[str, object] = {}
        for pending in paused.pending:
            id = pending.call.id
            match pending.kind, parts.get(id):
                case "approval", _Part(approval=_Approval(bool(approved), reason)):
                    approvals[id] = approved or reason or False
                case "result", _Part(state="output-available", output=output):
                    results[id] = output
                case "result", _Part(state="output-error", error_text=text):
                    results[id] = PublicError(text)
        return {"approvals": approvals, "results": results}


def read_chat_request(body: bytes | str | Json) -> ChatRequest:
    """Read the JSON of a `useChat` POST. Raises `BadAnswer`, a 400, if it is not one."""
    try:
        given = msgspec.convert(decode(body) if isinstance(body, bytes | str) else body, _Body)
        if not given.messages:
            raise ValueError("It has no messages")
        last = msgspec.convert(given.messages[-1], _Message)
    except (*NOT_JSON, msgspec.ValidationError) as error:
        raise BadAnswer(f"This is not a request of useChat: {error}.") from None
    kind: Kind
    if given.trigger == "regenerate-message":
        kind = "regeneration"
    elif last.role == "assistant":
        return ChatRequest(given.id, "answers", last)
    else:
        kind = "edit" if given.message_id == last.id else "message"
    if last.role != "user" or not any(map(_user_part, last.parts)):
        raise BadAnswer("The last message is not a question: it needs a user's text or file.")
    return ChatRequest(given.id, kind, last)


def _user_part(part: _Part) -> Json | None:
    if part.type == "text":
        return {"type": "text", "text": part.text}
    if part.type == "file" and part.url.startswith(("data:", "https://", "http://")):
        named = {} if part.filename is None else {"filename": part.filename}
        return {"type": "file", "mediaType": part.media_type, "url": part.url, **named}
    return None
