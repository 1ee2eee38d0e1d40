"""What the readers of agents' runs have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar

import msgspec

from essessey_sync.message.parsed import CallState, Usage
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.agents.pauses import pause, publish_call, renamed_calls
from essessey_sync.providers.round_reader import Round
from essessey_sync.providers.round_writer import RoundWriter

NOT_SHOWN = "The result is not shown."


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
        self._call_ids = renamed_calls(pub.snapshot())  # From the framework's to the turn's.
        self._pending: dict[str, CallState] = {}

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
        if self._pending:
            pause(self.pub, self._pending)
        else:
            self._close_silent_calls()
        if self.stop_reason in ("end_turn", "tool_use"):  # A tool's result may be the output.
            self.stop_reason = "tool_use" if self._pending or self._waiting() else "end_turn"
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
        if stop_reason == "tool_use":
            self.note_running(call.given_id for call in writer.calls)

    def note_running(self, given_ids: Iterable[str]) -> None:
        """The framework does not wait for us, so the store learns of this a moment late."""
        ids = [id for id in map(self._own_id, given_ids) if self._is_open(id)]
        if unmarked := [id for id in ids if self.pub.call_state(id) != "running"]:
            self.pub.mark_calls(dict.fromkeys(unmarked, "running"))

    def note_pending(self, given_id: str, name: str, arguments: object, state: CallState) -> None:
        """The run has paused at this call. One that no round showed is published now."""
        id = self._own_id(given_id)
        if not self._is_open(id):
            self.writers.append(RoundWriter(self.pub, self.name, is_for_framework=True))
            id = self._call_ids[given_id] = publish_call(
                self.writers[-1], given_id, name, arguments
            )
        self._pending[id] = state

    def knows_call(self, given_id: str) -> bool:
        return self.pub.has_tool_call(self._own_id(given_id))

    def answer(self, given_id: str, result: object, *, is_error: bool) -> None:
        self.ran_tools = True
        if self._is_open(id := self._own_id(given_id)):
            self.pub.tool_result(id, result, is_error=is_error)

    def _own_id(self, given_id: str) -> str:
        return self._call_ids.get(given_id, given_id)

    def _is_open(self, id: str) -> bool:
        return self.pub.has_tool_call(id) and not self.pub.has_tool_result(id)

    def _close_silent_calls(self) -> None:
        """A run reports no result for an approved call of a nested agent or a hosted tool."""
        for id in self.pub.carried.answered if self.pub.carried else ():
            if self.pub.call_state(id) == "running":
                self.pub.tool_result(id, NOT_SHOWN)

    def _waiting(self) -> bool:
        """Whether the run has paused on a call, for an approval for example."""
        return any(map(self._is_open, self._call_ids.values()))
