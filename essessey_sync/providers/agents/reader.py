"""What the readers of agents' runs have in common."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from essessey_sync.message.parsed import Usage
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.round_reader import Round
from essessey_sync.providers.round_writer import RoundWriter


class AgentReader(ABC):
    """Publishes an agent's whole run. It is used as a `RoundReader` is."""

    name: ClassVar[str]

    def __init__(self, pub: Publisher) -> None:
        self.pub = pub
        self.run: Any = None  # The framework's handle, unless we were given only the events.
        self.ran_tools = False
        self.writers: list[RoundWriter] = []  # One for each round.
        self.stop_reason = "end_turn"  # Of the newest round that finished.
        self.about: dict[str, Any] = {}  # The fields of `Round` that the framework has told.
        self._call_ids: dict[str, str] = {}  # From the framework's to the turn's.

    @staticmethod
    @abstractmethod
    def is_run(thing: object) -> bool: ...

    @staticmethod
    @abstractmethod
    def is_event(thing: object) -> bool: ...

    @abstractmethod
    def take(self, event: Any) -> None: ...

    @abstractmethod
    def conclude(self) -> None:
        """End the last round. Raises `UpstreamError` if the run did not reach its end."""

    @abstractmethod
    def open_writer(self) -> RoundWriter | None:
        """Return the writer of the round under way."""

    def feed(self, item: Any) -> bool:
        self.pub.raise_if_cancelled()
        if self.is_event(item):
            self.take(item)
        elif self.is_run(item):
            self.run = item
        return False

    def finish(self) -> Round:
        self.pub.raise_if_cancelled()
        self.conclude()
        if self.stop_reason in ("end_turn", "tool_use"):  # A tool's result may be the output.
            self.stop_reason = "tool_use" if self._waiting() else "end_turn"
            self.pub.end_round(self.stop_reason)
        return self.round(status="completed", stop_reason=self.stop_reason)

    def abandon(self) -> None:
        (self.open_writer() or RoundWriter(self.pub)).abandon()

    def round(self, **ending: Any) -> Round:
        indexes = [index for writer in self.writers for index in writer.indexes]
        usage = sum((writer.usage for writer in self.writers), Usage())
        fields = msgspec.structs.asdict(self.pub.snapshot(indexes))
        # The framework runs the tools, so none is left for `run_tools`.
        fields |= {"stop_reason": None, "usage": usage or None, "runnable_blocks": []}
        return Round(**fields | self.about | ending, format=self.name)

    def round_finished(self, writer: RoundWriter, stop_reason: str) -> None:
        self.stop_reason = stop_reason
        self.ran_tools |= bool(writer.calls)
        self._call_ids |= {call.given_id: call.id for call in writer.calls if call.name}

    def knows_call(self, given_id: str) -> bool:
        return self.pub.has_tool_call(self._call_ids.get(given_id, given_id))

    def answer(self, given_id: str, result: object, *, is_error: bool) -> None:
        self.ran_tools = True
        id = self._call_ids.get(given_id, given_id)
        if self.pub.has_tool_call(id) and not self.pub.has_tool_result(id):
            self.pub.tool_result(id, result, is_error=is_error)

    def _waiting(self) -> bool:
        """Whether the run has paused on a call, for an approval for example."""
        ids = filter(self.pub.has_tool_call, self._call_ids.values())
        return not all(map(self.pub.has_tool_result, ids))
