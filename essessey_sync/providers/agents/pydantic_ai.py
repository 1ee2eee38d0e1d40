"""pydantic-ai's `agent.run_stream_events()`."""

from typing import Any

from essessey_sync.errors import UpstreamError
from essessey_sync.message.opening import NOT_RUN
from essessey_sync.message.parsed import Usage
from essessey_sync.message.publisher import Publisher
from essessey_sync.message.wire import CUT_OFF
from essessey_sync.providers.agents.pydantic_ai_parts import ResponseParts, is_private
from essessey_sync.providers.agents.reader import NOT_SHOWN, AgentReader
from essessey_sync.providers.failures import CUT_SHORT, reported
from essessey_sync.providers.finish_reasons import stop_reason_for
from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.tools import TOOL_FAILED
from essessey_sync.providers.translator import inclusive_usage


class PydanticAIReader(AgentReader):
    name = "pydantic-ai"

    def __init__(self, pub: Publisher) -> None:
        super().__init__(pub)
        self._parts: ResponseParts | None = None  # Of the response under way.
        self._origin: Any = None  # Which request, and which attempt at it, that response answers.
        self._result: Any = None
        self._counted = Usage()
        self._is_resuming = bool(pub.carried and pub.carried.answered)

    @staticmethod
    def is_run(thing: object) -> bool:
        return hasattr(thing, "new_messages") and hasattr(thing, "__aiter__")

    @staticmethod
    def is_event(thing: object) -> bool:
        return hasattr(thing, "event_kind")

    def take(self, event: Any) -> None:
        match event.event_kind:
            case "part_start" | "part_delta" | "part_end":
                if parts := self._parts_for(event.origin):
                    parts.take(event)
            case "model_response_rejected":
                self._retract()
            case "function_tool_call" | "output_tool_call":
                if self._is_resuming and not self.writers:
                    self._new_usage()  # The run may have been given the paused one's, as `usage=`.
                self._is_resuming = False
                self._finish_response("tool_use")
                self._take_call(event.part)
            case "function_tool_result" | "output_tool_result":
                self._take_return(event.part)
            case "agent_run_result":
                self._result = event.result

    def conclude(self) -> None:
        if self._result is None or _is_cut_off(self._result.response):
            raise UpstreamError(CUT_SHORT)
        response = self._result.response
        stop_reason = stop_reason_for(response.finish_reason)
        if stop_reason == CUT_OFF:
            raise reported({"type": response.finish_reason})
        self._finish_response(stop_reason)
        self.about = {
            "model": response.model_name or "",
            "provider_id": response.provider_response_id or "",
            "provider_stop": response.finish_reason,
            "result": self._result,
        }
        if type(requests := self._result.output).__name__ == "DeferredToolRequests":
            for part in requests.approvals:
                self.note_pending(part.tool_call_id, part.tool_name, part.args, "approval")
            for part in requests.calls:
                self.note_pending(part.tool_call_id, part.tool_name, part.args, "result")

    def open_writer(self) -> RoundWriter | None:
        return self._parts.writer if self._parts else None

    def _parts_for(self, origin: Any) -> ResponseParts | None:
        """Return the response that an event belongs to, or None if that has been replaced."""
        if origin != self._origin and None not in (origin, self._origin):
            if self._origin.supersedes(origin):
                return None
            if origin.supersedes(self._origin):
                self._retract()
            self._finish_response("end_turn")
        self._origin = origin
        if self._parts is None:
            self._parts = ResponseParts(self._begin_round)
        return self._parts

    def _begin_round(self) -> RoundWriter:
        self.pub.begin_round()
        self.writers.append(RoundWriter(self.pub, self.name, is_for_framework=True))
        return self.writers[-1]

    def _retract(self) -> None:
        if self._parts is not None:
            self._parts.writer.abandon()
            self.pub.retract_round()
            self._parts = None

    def _finish_response(self, stop_reason: str) -> None:
        if self._parts is None and self._result is None:
            return
        writer = self._parts.writer if self._parts else self._begin_round()
        writer.usage = self._new_usage()
        self._parts = None
        self.round_finished(writer, writer.finish(stop_reason))

    def _new_usage(self) -> Usage:
        """The framework keeps only a total, which includes the runs that its tools started."""
        run = self._result or self.run
        if run is None:
            return Usage()
        used = run.usage
        total = inclusive_usage(
            used.input_tokens,
            used.output_tokens,
            0,
            used.cache_read_tokens,
            used.cache_write_tokens,
        )
        before, self._counted = self._counted, total
        names = Usage.__struct_fields__
        return Usage(*(getattr(total, name) - getattr(before, name) for name in names))

    def _take_call(self, part: Any) -> None:
        self.ran_tools = True
        if not (self.knows_call(part.tool_call_id) or is_private(part)):  # From an earlier turn.
            self.pub.tool_call(part.tool_call_id, part.tool_name, part.args)
        self.note_running([part.tool_call_id])

    def _take_return(self, part: Any) -> None:
        # The text of any other outcome may be made from an exception's.
        if part.outcome != "success":
            text = TOOL_FAILED if part.outcome in ("failed", "retried") else NOT_RUN
        elif part.ui_visibility in ("redacted", "private"):
            text = NOT_SHOWN
        else:
            text = part.model_response_str()
        self.answer(part.tool_call_id, text, is_error=part.outcome != "success")


def _is_cut_off(response: Any) -> bool:
    """On OpenAI's APIs the framework calls a response complete even if no finish reason came."""
    has_reason = "finish_reason" in (response.provider_details or {})
    return response.state != "complete" or (response.provider_name == "openai" and not has_reason)
