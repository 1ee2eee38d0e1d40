"""A model's Markdown as HTML that is safe to put in a page, whole or while it grows."""

import re
import unicodedata
from collections.abc import Sequence
from html import escape
from itertools import takewhile
from typing import Any

from essessey_sync.core.extras import needs_extra
from essessey_sync.dialects.html.templates import LINK_ATTRIBUTES

with needs_extra("html"):
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.rules_core import StateCore
    from markdown_it.token import Token

_FIRST_CREDIT = 2000
_CREDIT_PER_CHARACTER = 16

_is_safe_url = re.compile(r"https?://|mailto:", re.IGNORECASE).match
_has_markup = re.compile(r"[\n*_`~|)>\\;]").search
_has_letter = re.compile(r"[^\W\d_]").search
_initials = re.compile(r"(?<!\S)[^\w\s]*(\w)").findall
_CLOSING_TAGS = re.compile(
    r"(?:(?:</code></pre>|</(?:p|li|[ou]l|blockquote|h\d|t[dhr]|thead|tbody|table)>)\n?)*\Z"
)


class SafeMarkdown(MarkdownIt):
    """CommonMark with tables and strikethrough. HTML stays text, and an image becomes a link."""

    def __init__(self) -> None:
        super().__init__("js-default", {"breaks": True})
        self.disable("reference")  # One long address, cited many times, would multiply the bytes.
        # A table ends at any line that would end a quote.
        self.block.ruler.push("short_row", _is_too_short_a_row, {"alt": ["blockquote"]})
        self.core.ruler.push("direction", _set_directions)
        self.add_render_rule("link_open", _link_open)
        self.add_render_rule("image", _image_as_link)
        self.render("*a*")  # The parser's first use builds its tables, which is not thread-safe.

    def validateLink(self, url: str) -> bool:
        return bool(_is_safe_url(url))

    @staticmethod
    def direction(text: str) -> str:
        """Return a `dir`. With "auto" alone, a Latin first word would turn a Hebrew sentence."""
        kinds = [] if text.isascii() else list(map(unicodedata.bidirectional, _initials(text)))
        return "rtl" if kinds.count("R") + kinds.count("AL") > kinds.count("L") else "auto"


def _is_too_short_a_row(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """Missing cells are filled in, so a few kilobytes of short rows could make megabytes."""
    if state.parentType != "table":
        return False
    row_above = takewhile(lambda token: token.type != "tr_open", reversed(state.tokens))
    columns = sum(token.type == "inline" for token in row_above)
    return state.eMarks[line] - state.bMarks[line] < columns


def _set_directions(state: StateCore) -> None:
    lines = state.src.split("\n")
    for token in state.tokens:
        if token.level == 0 and token.nesting == 1 and token.map:
            token.attrSet("dir", SafeMarkdown.direction(" ".join(lines[slice(*token.map)])))


def _link_open(renderer: object, tokens: Sequence[Token], at: int, *_: object) -> str:
    return _anchor(str(tokens[at].attrs["href"]))


def _image_as_link(renderer: Any, tokens: Sequence[Token], at: int, *rest: object) -> str:
    """A browser fetches an image unasked, and its address could carry the conversation away."""
    url = str(tokens[at].attrs["src"])
    label = renderer.renderInlineAsText(tokens[at].children, *rest) or url
    return f"{_anchor(url)}{escape(label)}</a>"


def _anchor(url: str) -> str:
    """The parser lets an empty address through unchecked."""
    return f'<a href="{escape(url)}" {LINK_ATTRIBUTES}>' if url else "<a>"


class GrowingText:
    """Decides when a text that is being written is worth rendering again.

    Only the tail is rendered: the last paragraph, list or other block. That too can be huge, so
    each character that arrives earns credit and each rendering spends it, which keeps time and
    bytes linear. In between, new text is shown as it is in the caret, an element at the very end.
    """

    def __init__(self, markdown: MarkdownIt, caret_id: str) -> None:
        self._markdown = markdown
        self._caret_id = caret_id
        self._tail: list[str] = []
        self._tail_line = 0
        self._credit = _FIRST_CREDIT
        self._may_look_wrong = True

    def add(self, text: str) -> dict[int, str]:
        """Return the HTML of each block from the tail on, by its first line, if it is rendered."""
        self._tail.append(text)
        self._credit += _CREDIT_PER_CHARACTER * len(text)
        self._may_look_wrong = self._may_look_wrong or bool(_has_markup(text))
        return self._render_tail() if self._may_look_wrong and self._credit > 0 else {}

    def _render_tail(self) -> dict[int, str]:
        source = re.sub(r"\r\n|\r(?!\Z)", "\n", "".join(self._tail))
        lines, trimmed = source.split("\n"), source.rstrip()
        groups = _by_first_line(self._markdown.parse(trimmed), whole_lines=len(lines) - 1)
        render, options = self._markdown.renderer.render, self._markdown.options
        blocks = {self._tail_line + at: render(group, options, {}) for at, group in groups.items()}
        self._tail = ["\n".join(lines[max(groups) :])]
        self._tail_line = last = max(blocks)
        self._credit -= max(len(source), sum(map(len, blocks.values())))
        self._may_look_wrong = not _has_letter(lines[-1])  # "2" may yet become "2. An item".
        space = source[len(trimmed) :]
        caret = f'<span id="{self._caret_id}" class="essessey-caret">{space}</span>'
        blocks[last] = _CLOSING_TAGS.sub(lambda tags: caret + tags[0], blocks[last], count=1)
        return blocks


def _by_first_line(tokens: list[Token], whole_lines: int) -> dict[int, list[Token]]:
    """A block whose first line is unfinished may yet join the one before it, so it stays there."""
    group: list[Token] = []
    groups = {0: group}
    for token in tokens:
        if group and token.level == 0 and token.map and token.map[0] < whole_lines:
            group = groups[token.map[0]] = []
        group.append(token)
    return groups
