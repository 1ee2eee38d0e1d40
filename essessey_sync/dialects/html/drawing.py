"""The pieces of a message as HTML. A saved message and a live one are made of the same pieces."""

import hashlib

import msgspec

from essessey_sync.core.jsontext import as_text, encode
from essessey_sync.dialects import ui_message as ui
from essessey_sync.dialects.html import approvals
from essessey_sync.dialects.html.markdown import SafeMarkdown
from essessey_sync.dialects.html.templates import Safe, Templates
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.parsed import AppEvent, CallState, ContentBlock, ParsedStream, Status

PROSE = ("text", "thinking")
UNSTARTED = "essessey-unstarted"

_STOP_NOTES = {
    "cancelled": "Stopped.",
    "max_tokens": "The answer reached its length limit.",
    "refusal": "The model declined to answer.",
}
_EMPTY = "The answer was empty."


def element_id(*names: str) -> str:
    """Names may hold anything, and an id must be safe in an attribute and in a selector."""
    return "ess-" + hashlib.blake2s(encode(names), digest_size=8).hexdigest()


def message_element(message_id: str, html: str = "") -> str:
    return f'<div id="{element_id(message_id)}" class="essessey-message">{html}</div>'


class Drawing:
    """It keeps nothing of any message, so all threads share one."""

    def __init__(self, templates: Templates, approval_url: object) -> None:
        self.markdown = SafeMarkdown()
        self._render = templates.render
        self._approval_url = approval_url

    def saved(self, message: ParsedStream, context: dict[str, object]) -> Safe:
        blocks, events = self._blocks(message), "".join(map(self.event, message.events))
        mark = f' class="{UNSTARTED}"' if message.status == "streaming" and not blocks else ""
        content = f"<div>{blocks}</div><div>{events}</div><div{mark}>{self.ending(message)}</div>"
        html = self.message(message.message_id, message.stream_id, content, context)
        return Safe(message_element(message.message_id, html))

    def message(self, id: str, stream_id: str, content: str, context: dict[str, object]) -> Safe:
        ours = {"message_id": id, "stream_id": stream_id, "content": Safe(content)}
        return self._render("message", **context | ours)

    def prose(self, kind: str, html: str) -> Safe:
        return self._render(kind, content=Safe(html))

    def prose_content(self, block: ContentBlock) -> str:
        html: str = self.markdown.render(block[block["type"]])
        sources = [
            {"url": each.get("url", ""), "title": each.get("title") or each["url"]}
            for each in ui.sources(block, set())
        ]
        return html + self._render("sources", sources=sources) if sources else html

    def tool(
        self,
        call: ContentBlock,
        result: ContentBlock | None,
        mark: CallState | None,
        status: Status,
    ) -> Safe:
        content = as_text(result.get("content", "")) if result else ""
        state = _tool_state(result, mark, status)
        return self._render("tool", **_call_context(call), state=state, result=content)

    def event(self, event: AppEvent) -> Safe:
        return self._render("event", name=event.name, data=event.data, key=event.key)

    def ending(self, message: ParsedStream) -> str:
        status = shown_status(message)
        note = "" if status == "streaming" else _note(message)
        ending = self._render("ending", status=status, stop_reason=message.stop_reason, note=note)
        return self._approval(message) + ending

    def _approval(self, message: ParsedStream) -> str:
        waiting = [each.call for each in message.pending if each.kind == "approval"]
        if not waiting or message.status != "completed":  # Until then, it cannot be answered.
            return ""
        calls = [
            _call_context(msgspec.structs.asdict(call)) | approvals.field_names(call.id)
            for call in waiting
        ]
        url, target = str(self._approval_url), element_id(message.message_id)
        attributes = approvals.form_attributes(url, message, target)
        return self._render("approval", calls=calls, attributes=attributes)

    def _blocks(self, message: ParsedStream) -> str:
        unfinished = set(message.unfinished_blocks)
        whole = (block for at, block in enumerate(message.blocks) if at not in unfinished)
        results = {ui.answered_call(block): block for block in whole}
        pieces = []
        for block in message.blocks:
            if block["type"] in PROSE and block[block["type"]]:
                pieces.append(self.prose(block["type"], self.prose_content(block)))
            elif ui.is_call(block):
                result, mark = results.get(block["id"]), message.call_states.get(block["id"])
                pieces.append(self.tool(block, result, mark, shown_status(message)))
        return "".join(pieces)


def shown_status(message: Accumulator | ParsedStream) -> Status:
    """A turn that another will continue is no failure to its reader."""
    return "streaming" if message.error and message.error.recovering else message.status


def _call_context(call: ContentBlock) -> dict[str, object]:
    input = call["input"]
    arguments = msgspec.json.format(encode(input)).decode() if input else ""
    return {"id": call["id"], "name": call["name"], "input": input, "arguments": arguments}


def _tool_state(result: ContentBlock | None, mark: CallState | None, status: Status) -> str:
    if result is not None:
        if result.get("denied"):
            return "denied"
        return "failed" if ui.is_failure(result) else "done"
    if mark in ("approval", "result") and status in ("streaming", "completed"):
        return "waiting"
    if status == "streaming":
        return "running" if mark == "running" else "preparing"
    return "interrupted" if mark == "running" else "unanswered"


def _note(message: ParsedStream) -> str:
    if message.status in ("failed", "truncated"):
        return ui.failure_text(message)
    is_empty = not (message.text.strip() or any(map(ui.is_call, message.blocks)))
    return _STOP_NOTES.get(message.stop_reason or "", _EMPTY if is_empty else "")
