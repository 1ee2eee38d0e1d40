"""A LangChain model's message chunks, as blocks."""

from collections.abc import Iterable
from typing import Any

from essessey_sync.core.pooling import release_before_waiting
from essessey_sync.errors import UpstreamError
from essessey_sync.message.publisher import Publisher
from essessey_sync.message.wire import CUT_OFF
from essessey_sync.providers.finish_reasons import stop_reason_for
from essessey_sync.providers.formats.chat_calls import CallRouter
from essessey_sync.providers.formats.chat_reasoning import Reasoning, write_content
from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.translator import count, inclusive_usage


class Answer:
    """One run of a model, which is one round."""

    def __init__(self, pub: Publisher) -> None:
        pub.begin_round()
        release_before_waiting()
        self.writer = RoundWriter(pub, "langchain", is_for_framework=True)
        self._router = CallRouter(self.writer)
        self._reasoning = Reasoning(self.writer)

    def add(self, chunk: Any) -> None:
        self._add_prose(chunk)
        self._add_calls(getattr(chunk, "tool_call_chunks", ()))

    def finish(self, generation: Any) -> None:
        message: Any = getattr(generation, "message", generation.text)
        self.writer.flush_text()
        if not self.writer.indexes:  # The model did not stream.
            self._add_prose(message)
        if not self.writer.calls:
            calls = *getattr(message, "tool_calls", ()), *getattr(message, "invalid_tool_calls", ())
            self._add_calls({**call, "index": index} for index, call in enumerate(calls))
        if usage := getattr(message, "usage_metadata", None):
            details = usage.get("input_token_details")
            self.writer.usage = inclusive_usage(
                count(usage, "input_tokens"),
                count(usage, "output_tokens"),
                count(usage, "total_tokens"),
                count(details, "cache_read"),
                count(details, "cache_creation"),
            )
        about = (generation.generation_info or {}) | getattr(message, "response_metadata", {})
        self.writer.pub.note_model(str(about.get("model_name") or ""))
        stop_reason = stop_reason_for(_finish_reason(about))
        if stop_reason == CUT_OFF:
            self.writer.abandon()
            raise UpstreamError("The model's finish reason says that it failed.")
        self.writer.finish(stop_reason)

    def _add_prose(self, message: Any) -> None:
        self._reasoning.feed(getattr(message, "additional_kwargs", {}))
        write_content(self.writer, getattr(message, "content", message))

    def _add_calls(self, chunks: Iterable[dict[str, Any]]) -> None:
        for each in chunks:
            self._router.feed(each.get("index"), each.get("id"), each.get("name"), each.get("args"))


def _finish_reason(about: dict[str, Any]) -> str:
    reasons = map(about.get, ("finish_reason", "stop_reason", "stopReason", "done_reason"))
    incomplete = about.get("incomplete_details") or {}
    return str(next(filter(None, reasons), None) or incomplete.get("reason") or "")
