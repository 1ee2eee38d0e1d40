"""A short way for the frame that nearly every token comes in: more text for the running block.

In a busy process each object on a token's way has left the processor's caches since the turn's
last token, so this saves far more than its instructions. It takes only frames whose every field it
knows, and a test shows that the general way does the same with those.
"""

from typing import Any, ClassVar, Literal, Protocol

import msgspec

from essessey_sync.core.jsontext import NOT_JSON


class Target(Protocol):
    def write(self, text: str, /) -> None: ...


class Shortcut:
    """Good until a frame goes the general way. `place` is what the frames call their block."""

    __slots__ = ("_place", "_target", "was_used")

    head: ClassVar[bytes]  # What comes before a frame's JSON.

    def __init__(self, target: Target, place: object = None) -> None:
        self._target = target
        self._place = place
        self.was_used = False

    def take(self, chunk: bytes) -> bytes:
        """Publish the usual frames at the start of `chunk`, and return the rest."""
        if 13 in chunk:
            return chunk
        head, at = self.head, 0
        while chunk.startswith(head, at):
            start = at + len(head)
            stop = chunk.find(10, start)
            if stop < 0 or chunk[stop : stop + 2] != b"\n\n":
                break
            try:
                text = self.text_of(chunk[start:stop])
            except NOT_JSON:
                break
            if not text:
                break
            self._target.write(text)
            self.was_used, at = True, stop + 2
            if at == len(chunk):
                return b""
        return chunk[at:]

    def text_of(self, data: bytes) -> str | None:
        raise NotImplementedError


class _Known(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    pass


class _ChatDelta(_Known):
    content: str
    role: str | None = None
    reasoning: None = None
    reasoning_content: None = None
    refusal: None = None
    tool_calls: None = None


class _ChatChoice(_Known):
    delta: _ChatDelta
    index: Literal[0] = 0
    logprobs: None = None
    finish_reason: None = None
    native_finish_reason: None = None
    token_ids: None = None


class _ChatChunk(_Known):
    choices: tuple[_ChatChoice]
    id: str = ""
    object: Literal["chat.completion.chunk"] | None = None
    created: int = 0
    model: str = ""
    provider: str = ""
    service_tier: str | None = None
    system_fingerprint: str | None = None
    obfuscation: str = ""
    usage: None = None


class _TextDelta(_Known, tag="text_delta"):
    text: str


class _ThinkingDelta(_Known, tag="thinking_delta"):
    text: str = msgspec.field(name="thinking")


class _BlockDelta(_Known):
    type: Literal["content_block_delta"]
    index: int
    delta: _TextDelta | _ThinkingDelta


class _OutputTextDelta(_Known):
    type: Literal["response.output_text.delta"]
    item_id: str
    output_index: int
    delta: str
    content_index: int = 0
    sequence_number: int = 0
    logprobs: tuple[()] = ()
    obfuscation: str = ""


_chat_chunk = msgspec.json.Decoder(_ChatChunk).decode
_block_delta = msgspec.json.Decoder(_BlockDelta).decode
_output_text_delta = msgspec.json.Decoder(_OutputTextDelta).decode
_KINDS: dict[Any, str] = {_TextDelta: "text", _ThinkingDelta: "thinking"}


class ChatText(Shortcut):
    __slots__ = ()
    head = b"data: "

    def text_of(self, data: bytes) -> str | None:
        return _chat_chunk(data).choices[0].delta.content


class MessagesProse(Shortcut):
    """Its place is the block's index and type."""

    __slots__ = ()
    head = b"event: content_block_delta\ndata: "

    def text_of(self, data: bytes) -> str | None:
        frame = _block_delta(data)
        is_ours = (frame.index, _KINDS[type(frame.delta)]) == self._place
        return frame.delta.text if is_ours else None


class ResponsesText(Shortcut):
    """Its place is the item's id and output index."""

    __slots__ = ()
    head = b"event: response.output_text.delta\ndata: "

    def text_of(self, data: bytes) -> str | None:
        frame = _output_text_delta(data)
        return frame.delta if (frame.item_id, frame.output_index) == self._place else None
