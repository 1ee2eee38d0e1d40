"""A live turn as htmx's out-of-band swaps, each of which names the element that it changes.

The rules that it keeps:

- A batch of changes is one event, so a page never has half of one.
- No swap in an event aims at what another in it makes, because htmx 4 finds all targets first.
- The first event replaces the whole message, and the ids inside it are this turn's own.
- A late reader's text may be rendered further than the others'. So a rendering replaces the text
  from a given line on, which is right for both.
"""

from collections.abc import Iterator, Sequence
from html import escape

from essessey_sync.core.event import Event
from essessey_sync.dialects import ui_message as ui
from essessey_sync.dialects.base import Reading, Translator
from essessey_sync.dialects.html.drawing import (
    PROSE,
    UNSTARTED,
    Drawing,
    element_id,
    message_element,
    shown_status,
)
from essessey_sync.dialects.html.markdown import GrowingText
from essessey_sync.message.block_state import BlockState
from essessey_sync.message.changes import (
    BlocksRetracted,
    BlockStarted,
    BlockStopped,
    CallsMarked,
    Change,
    ContentAdded,
    EventPublished,
    TurnEnded,
)
from essessey_sync.message.parsed import AppEvent


class Fragments(Translator):
    """`translate` notes what has changed, and `flush` draws it."""

    def __init__(
        self, drawing: Drawing, reading: Reading, append_to: str | None, closing: Sequence[Event]
    ) -> None:
        """`closing` follows the message's end."""
        self._drawing = drawing
        self._message = reading.message
        self._turn_id = reading.turn_id
        self._closing = closing
        self._append_to = append_to
        self._id = ""  # Starts every id inside the message. Empty until that is on the page.
        self._calls: dict[str, BlockState] = {}
        self._results: dict[str, BlockState] = {}
        self._texts: dict[BlockState, GrowingText] = {}
        self._event_count = 0
        self._on_page: set[str] = set()  # The ids of the blocks and events that have been sent.
        # What the next `flush` draws:
        self._blocks: dict[BlockState, list[str]] = {}  # Each with the text that it has gained.
        self._events: dict[str, AppEvent] = {}
        self._has_just_ended = False

    def translate(self, change: Change) -> Sequence[Event]:
        match change:
            case ContentAdded(block, content) if block.type in PROSE:
                self._blocks.setdefault(block, []).append(content)
            case BlockStarted(block) | BlockStopped(block):
                self._note_block(block)
            case BlocksRetracted(blocks):
                self._touch(*blocks)
            case CallsMarked(states):
                self._touch(*(self._calls[id] for id in states if id in self._calls))
            case EventPublished(event):
                self._event_count += 1
                key = str(self._event_count) if event.key is None else event.key
                self._events[element_id(event.name, key, str(event.key is None))] = event
            case TurnEnded() if shown_status(self._message) != "streaming":
                self._has_just_ended = True
                unanswered = (call for id, call in self._calls.items() if id not in self._results)
                self._touch(*self._message.open_blocks.values(), *unanswered)
        return ()

    def flush(self) -> Sequence[Event]:
        if not (self._message.started or self._blocks or self._has_just_ended):
            return ()
        swaps = ["".join(self._changes())] if self._id else list(self._opening())
        events = [Event("", swap.encode()) for swap in swaps if swap]
        if self._has_just_ended:
            events += self._closing
        self._blocks, self._events, self._has_just_ended = {}, {}, False
        return events

    def _note_block(self, block: BlockState) -> None:
        if ui.is_call(block.start):
            self._calls[block.start["id"]] = block
        elif block.closed and (call := self._calls.get(ui.answered_call(block.start))):
            self._results[call.start["id"]] = block
            block = call
        self._touch(block)

    def _touch(self, *blocks: BlockState) -> None:
        for block in blocks:
            self._blocks.setdefault(block, [])

    def _opening(self) -> Iterator[str]:
        message = self._message
        if not (message.started or message.blocks):
            # The turn was lost before it said whose it is. If another message is waiting too,
            # its own first event puts it right.
            yield _swap("innerHTML", f".{UNSTARTED}", self._drawing.ending(message.snapshot()))
            return
        outer = element_id(message.message_id)
        id = self._id = element_id(message.message_id, self._turn_id)
        content = (
            _div(f"{id}-blocks", self._new_blocks())
            + _div(f"{id}-events", self._new_events())
            + _div(f"{id}-ending", self._drawing.ending(message.snapshot()))
        )
        if self._append_to is not None:
            # Only the first element with the id is kept: the page's own if it has one. There are
            # two, because htmx 2 logs an error for a swap that finds nothing to delete.
            yield _swap("beforeend", f"#{self._append_to}", message_element(message.message_id) * 2)
            yield _swap("delete", f"#{outer}~#{outer}")
        html = self._drawing.message(message.message_id, message.stream_id, content, {})
        yield _swap("innerHTML", f"#{outer}", html)

    def _changes(self) -> Iterator[str]:
        for block in self._blocks:
            if self._block_id(block) in self._on_page:
                yield self._block_change(block)
        for key, event in self._events.items():
            if (id := f"{self._id}-{key}") in self._on_page:
                yield _swap("innerHTML", f"#{id}", self._drawing.event(event))
        for place, html in ("blocks", self._new_blocks()), ("events", self._new_events()):
            if html:
                yield _swap("beforeend", f"#{self._id}-{place}", html)
        if self._has_just_ended:
            ending = self._drawing.ending(self._message.snapshot())
            yield _swap("innerHTML", f"#{self._id}-ending", ending)

    def _new_blocks(self) -> str:
        return "".join(
            self._add(id, self._block(block))
            for block in self._blocks
            if (id := self._block_id(block)) not in self._on_page
            and block.index not in self._message.retracted
            and (block.type in PROSE or ui.is_call(block.start))
        )

    def _new_events(self) -> str:
        return "".join(
            self._add(id, html)
            for key, event in self._events.items()
            if (id := f"{self._id}-{key}") not in self._on_page
            and (html := self._drawing.event(event))
        )

    def _add(self, id: str, html: str) -> str:
        self._on_page.add(id)
        return _div(id, html)

    def _block(self, block: BlockState) -> str:
        if block.type not in PROSE:
            id = block.start["id"]
            result = self._results[id].to_dict() if id in self._results else None
            mark, status = self._message.call_states.get(id), shown_status(self._message)
            return self._drawing.tool(block.to_dict(), result, mark, status)
        if not block.content:  # It has not begun, or it is hidden.
            return ""
        id = self._block_id(block)
        text = self._texts[block] = GrowingText(self._drawing.markdown, f"{id}-caret")
        if self._is_final(block):
            html = self._drawing.prose_content(block.to_dict())
        else:
            html = _paragraphs(id, text.add(block.content))
        return self._drawing.prose(block.type, _div(f"{id}-text", html))

    def _block_change(self, block: BlockState) -> str:
        id = self._block_id(block)
        if block.index in self._message.retracted:
            self._on_page.remove(id)
            return _swap("delete", f"#{id}")
        if block not in self._texts:
            return _swap("innerHTML", f"#{id}", self._block(block))
        if self._is_final(block):
            return _swap("innerHTML", f"#{id}-text", self._drawing.prose_content(block.to_dict()))
        gained = "".join(self._blocks[block])
        if not (rendered := self._texts[block].add(gained)):
            return _swap("beforeend", f"#{id}-caret", escape(gained))
        first = f"#{id}-{min(rendered)}"
        stale = _swap("delete", f"{first},{first}~*")
        return stale + _swap("beforeend", f"#{id}-text", _paragraphs(id, rendered))

    def _is_final(self, block: BlockState) -> bool:
        return block.closed or self._has_just_ended

    def _block_id(self, block: BlockState) -> str:
        return f"{self._id}-{block.index}"


def _paragraphs(block_id: str, by_line: dict[int, str]) -> str:
    return "".join(_div(f"{block_id}-{line}", html) for line, html in by_line.items())


def _div(id: str, html: str = "") -> str:
    return f'<div id="{id}">{html}</div>'


def _swap(how: str, selector: str, html: str = "") -> str:
    return f'<div hx-swap-oob="{how}:{selector}">{html}</div>'
