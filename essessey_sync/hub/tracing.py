"""A turn as an OpenTelemetry span. It holds ids, counts and times, and never content."""

import contextvars
import sys
import time
from typing import Any

from essessey_sync.message.parsed import Usage
from essessey_sync.message.publisher import Publisher
from essessey_sync.stores.turns import TurnRecord


class TurnSpan:
    """It does nothing unless the application has imported OpenTelemetry."""

    def __init__(self, record: TurnRecord, pub: Publisher, variables: contextvars.Context) -> None:
        """The span is a child of the one in `variables`, and takes its place there."""
        trace: Any = sys.modules.get("opentelemetry.trace")
        self._trace = trace
        self._span: Any = None
        if not hasattr(self._trace, "get_tracer"):  # Another thread may still be importing it.
            return
        ids = {"turn_id": record.id, "message_id": record.message_id, "part": record.part}
        span = self._trace.get_tracer("essessey_sync").start_span(
            "essessey.turn", attributes={f"essessey.{name}": id for name, id in ids.items()}
        )
        if span.is_recording():
            self._span, self._pub, self._began = span, pub, time.monotonic()
            self._earlier_parts = _tokens(pub.snapshot(()).usage)
        if span.get_span_context().is_valid:
            context: Any = sys.modules["opentelemetry.context"]
            variables.run(context.attach, self._trace.set_span_in_context(span))

    def end(self, ending: str, error_type: str | None) -> None:
        """It may block, since the application's exporter may run on this thread."""
        span, self._span = self._span, None
        if span is None:
            return
        message = self._pub.snapshot(())
        span.set_attribute("essessey.ending", ending)
        for name, total in _tokens(message.usage).items():
            span.set_attribute(f"gen_ai.usage.{name}", total - self._earlier_parts[name])
        if message.model:
            span.set_attribute("gen_ai.response.model", message.model)
        if (first := self._pub.first_block_at) is not None:
            span.set_attribute("essessey.time_to_first_token", first - self._began)
        if error_type is not None:
            span.set_attribute("error.type", error_type)
            span.set_status(self._trace.StatusCode.ERROR)
        span.end()


def _tokens(usage: Usage | None) -> dict[str, int]:
    """OpenTelemetry counts cached tokens as input."""
    usage = usage or Usage()
    cached = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    return {"input_tokens": usage.input_tokens + cached, "output_tokens": usage.output_tokens}
