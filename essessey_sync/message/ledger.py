"""A publisher's record of tool calls and rounds, and the ending that follows from it.

A round is one answer of the model. The rules for taking one back:

- Its blocks are those that start between its beginning and its end. Where no beginning is marked,
  it begins at the end of the round before.
- A call that has a result or a state settles every block of its round so far. They are never
  retracted, because the tool may have run and the model must know it.
- A failed round waits to be retracted. Blocks that the producer adds meanwhile are not part of it.
"""

from collections.abc import Collection

from essessey_sync.errors import ProtocolError, UpstreamError
from essessey_sync.message import wire
from essessey_sync.message.parsed import ContentBlock
from essessey_sync.message.wire import Ending


class Ledger:
    """The publisher's lock guards it."""

    def __init__(self) -> None:
        self.answered: dict[str, bool] = {}  # By call id.
        self._call_indexes: dict[str, int] = {}
        self._calls_this_round: list[str] = []
        self._last_round = Ending()
        self._unmarked: str | None = None  # The `previous_round` that the next block must carry.
        # The blocks that can still be retracted: the index of each, and its id if it is a call.
        self._retractable: dict[int, str | None] = {}
        self._under_way: set[int] = set()  # The indexes of the round that has not ended,
        self._finished: set[int] = set()  # of the last one if it ended well,
        self._failed: set[int] = set()  # and of those that wait to be retracted.
        self._just_failed = False  # The newest round failed, and has not been retracted.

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

    def add(self, index: int, start: ContentBlock) -> None:
        if start["type"] == "tool_result":
            self.answered[start["tool_use_id"]] = True
            self.settle(start["tool_use_id"])
            return
        self._unmarked = None
        self._under_way.add(index)
        id = self._retractable[index] = start["id"] if start["type"] == "tool_use" else None
        if id is not None:
            self.answered[id] = False
            self._call_indexes[id] = index
            self._calls_this_round.append(id)

    def begin_round(self) -> list[int]:
        """Return the indexes of the failed blocks that the new round replaces."""
        return self._forget(self._failed)

    def end_round(self, ending: Ending, indexes: Collection[int] | None) -> str | None:
        """Return the stop reason that decides whether the newest calls may run."""
        self._finished = self._under_way if indexes is None else set(indexes)
        self._under_way = set()
        self._just_failed = ending.stop_reason == wire.CUT_OFF
        if self._just_failed:
            self._failed |= self._finished
            self._finished = set()
        self._last_round = ending
        self._calls_this_round = []
        # If this round had no block, the mark is still owed to the round before it.
        self._unmarked = self._unmarked or ending.stop_reason
        return None if self._unmarked == wire.CUT_OFF else self._unmarked

    def retract_round(self) -> list[int]:
        """Return the indexes of the newest round's blocks."""
        if self._just_failed:
            return self._forget(self._failed)
        indexes = self._forget(self._under_way or self._finished)
        if indexes:
            self._last_round = Ending()
            self._unmarked = wire.CUT_OFF  # So that a reader that keeps them runs none of them.
        return indexes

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
        waiting = not all(self.answered.get(id, True) for id in self._calls_this_round)
        return Ending("tool_use" if waiting else "end_turn")

    def carry_over(self, last_round: str | None) -> None:
        """The blocks so far are an earlier turn's, so they stay, and the next starts a round."""
        self._retractable.clear()
        self._under_way = set()
        self._unmarked = last_round

    def settle(self, id: str) -> None:
        call = self._call_indexes[id]
        self._retractable.pop(call, None)
        for indexes in (self._under_way, self._finished, self._failed):
            if call in indexes:
                while indexes:
                    self._retractable.pop(indexes.pop(), None)

    def _forget(self, blocks: set[int]) -> list[int]:
        """Free the ids of these blocks' calls, and start a round with no blocks."""
        indexes = sorted(index for index in blocks if index in self._retractable)
        for index in indexes:
            if (id := self._retractable.pop(index)) is not None:
                del self.answered[id], self._call_indexes[id]
        blocks.clear()
        self._under_way, self._finished, self._just_failed = set(), set(), False
        return indexes
