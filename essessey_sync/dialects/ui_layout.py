"""Where each block and event lies in the AI SDK client's `message.parts`.

The client can be told of a retraction only in terms of that list: by position, or by its last step.
"""

from essessey_sync.message.block_state import BlockState
from essessey_sync.message.parsed import AppEvent


class Layout:
    """Tell it of every part that the client is sent."""

    def __init__(self) -> None:
        self.step: list[BlockState | AppEvent] = []  # What the last step shows, in order.
        self._count = 0
        self._step_start = 0  # The position of the last step's first part.
        self._positions: dict[int, list[int]] = {}  # By block index.
        self._step_calls: dict[str, int] = {}  # The positions of the last step's calls, by id.
        self._keyed: dict[tuple[str, str], AppEvent] = {}  # The newest event of each name and key.

    def start_step(self) -> None:
        self._count += 1
        self._step_start, self.step, self._step_calls = self._count, [], {}

    def add_part(self, block: BlockState) -> None:
        self._positions.setdefault(block.index, []).append(self._count)
        self._count += 1

    def add_call(self, block: BlockState) -> int | None:
        """A step has one part for a call id. Returns its position if an earlier call made it."""
        id = block.start["id"]
        if (position := self._step_calls.get(id)) is not None:
            self._positions[block.index] = [position]
        else:
            self._step_calls[id] = self._count
            self.add_part(block)
        return position

    def add_event(self, event: AppEvent) -> None:
        replaces = (event.name, event.key) in self._keyed
        if event.key is not None:
            self._keyed[event.name, event.key] = event
        if not replaces:
            self._count += 1
            self.step.append(event)

    def take_positions(self, block: BlockState) -> list[int]:
        return self._positions.pop(block.index, [])

    def reset_step(self) -> list[BlockState | AppEvent]:
        """Empty the last step, and return what it showed."""
        shown = self.step
        for at, item in enumerate(shown):
            if isinstance(item, BlockState):
                self.take_positions(item)
            elif item.key is not None:
                shown[at] = self._keyed.pop((item.name, item.key))
        self._count, self.step, self._step_calls = self._step_start, [], {}
        return shown
