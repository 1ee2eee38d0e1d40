"""A publisher's record of tool calls and rounds, and the ending that follows from it."""

from essessey_sync.errors import ProtocolError, UpstreamError
from essessey_sync.message import wire
from essessey_sync.message.parsed import ContentBlock
from essessey_sync.message.wire import Ending


class Ledger:
    """The publisher's lock guards it."""

    def __init__(self) -> None:
        self.answered: dict[str, bool] = {}  # By call id.
        self._calls_this_round: list[str] = []
        self._last_round = Ending()
        self._unmarked: str | None = None  # How a round ended that no block has followed yet.

    def check(self, start: ContentBlock) -> str | None:
        """Refuse a block that cannot come next. Returns its `previous_round`, if it has one."""
        if start["type"] == "tool_result":
            id = start["tool_use_id"]
            if id not in self.answered:
                raise ProtocolError(f"This turn has no tool call with the id {id!r}.")
            if self.answered[id]:
                raise ProtocolError(f"The tool call {id!r} already has a result.")
            return None
        if start["type"] == "tool_use" and start["id"] in self.answered:
            raise ProtocolError(f"This turn already has a tool call with the id {start['id']!r}.")
        return self._unmarked

    def add(self, start: ContentBlock) -> None:
        if start["type"] == "tool_result":
            self.answered[start["tool_use_id"]] = True
            return
        self._unmarked = None
        if start["type"] == "tool_use":
            self.answered[start["id"]] = False
            self._calls_this_round.append(start["id"])

    def end_round(self, ending: Ending) -> str | None:
        """Return the stop reason that now judges the newest calls."""
        self._last_round = ending
        self._calls_this_round = []
        self._unmarked = self._unmarked or ending.stop_reason  # A round with no block judges none.
        return None if self._unmarked == wire.CUT_OFF else self._unmarked

    def default_ending(self) -> Ending:
        ending = self._last_round
        went_on = self._unmarked is None  # The application published more after that round.
        if ending.stop_reason == wire.CUT_OFF:
            if not went_on:
                return Ending(error=wire.public_error(UpstreamError("cut off")))
        elif ending.stop_reason == "tool_use":
            if not (went_on and all(self.answered.values())):
                return ending
        elif ending.stop_reason not in (None, "end_turn"):
            return ending
        waiting = not all(self.answered[id] for id in self._calls_this_round)
        return Ending("tool_use" if waiting else "end_turn")
