"""The OpenAI Agents SDK, whose events wrap those of the Responses API for every model."""

from typing import Any

from essessey_sync.errors import UpstreamError
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.agents.reader import AgentReader
from essessey_sync.providers.failures import CUT_SHORT
from essessey_sync.providers.round_reader import RoundReader
from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.tools import TOOL_FAILED

_EVENTS = ("raw_response_event", "run_item_stream_event", "agent_updated_stream_event")
_OUTPUTS = ("tool_call_output_item", "handoff_output_item")
# The SDK marks a tool's exception only by this text, to which some releases add the exception's.
_FAILURE = "An error occurred while running the tool"


class OpenAIAgentsReader(AgentReader):
    name = "openai-agents"

    def __init__(self, pub: Publisher) -> None:
        super().__init__(pub)
        self._response: RoundReader | None = None
        self._response_ended = False

    @staticmethod
    def is_run(thing: object) -> bool:
        return hasattr(thing, "stream_events") and hasattr(thing, "is_complete")

    @staticmethod
    def is_event(thing: object) -> bool:
        return getattr(thing, "type", None) in _EVENTS

    def take(self, event: Any) -> None:
        if event.type == "raw_response_event":
            self._take_raw(event.data)
        elif event.type == "run_item_stream_event" and event.item.type in _OUTPUTS:
            self._take_output(event.item.to_input_item())

    def conclude(self) -> None:
        if not (self.writers or self.ran_tools or self.run):
            raise UpstreamError(CUT_SHORT)
        self._finish_response()
        self.about["result"] = self.run
        for item in self.run.interruptions if self.run else ():
            self.note_pending(item.call_id, item.name, item.arguments, "approval")

    def open_writer(self) -> RoundWriter | None:
        return self._response.writer if self._response else None

    def _take_raw(self, chunk: Any) -> None:
        if self._response is None or chunk.type == "response.created":
            if self._response_ended:
                self._finish_response()
            elif self._response is not None:  # The SDK is trying the request again.
                self._response.abandon()
            self.pub.begin_round()
            self._response, self._response_ended = RoundReader(self.pub), False
            self._response.writer.is_for_framework = True
            self.writers.append(self._response.writer)
        if not self._response_ended:
            self._response_ended = self._response.feed(chunk)
            # A round with no call stays open, so that a guardrail that trips can still fail it.
            if self._response_ended and self._response.writer.calls:
                self._finish_response()

    def _finish_response(self) -> None:
        if self._response is not None:
            round = self._response.finish()
            self.round_finished(self._response.writer, round.stop_reason or "end_turn")
            self._response = None
            names = "model", "provider_id", "provider_stop"
            self.about = {name: getattr(round, name) for name in names}

    def _take_output(self, item: dict[str, Any]) -> None:
        output = item.get("output", "")
        failed = isinstance(output, str) and output.startswith(_FAILURE)
        self.answer(item.get("call_id", ""), TOOL_FAILED if failed else output, is_error=failed)
