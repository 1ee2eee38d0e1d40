"""What a dialect costs for each event, from a turn's log to SSE bytes."""

from collections import deque
from collections.abc import Callable
from functools import partial

from benchmarks.measure import cpu_costs, report, tokens
from essessey_sync import Event, InMemorySink, Publisher
from essessey_sync.dialects import find_dialect
from essessey_sync.dialects.sources import translated
from essessey_sync.dialects.translation import Form
from essessey_sync.sse.framing import frame


def text(pub: Publisher, count: int) -> None:
    for token in tokens(count):
        pub.text(token)


def tool_input(pub: Publisher, count: int) -> None:
    with pub.open_tool_call("call", "write_file") as call:
        call.write('{"text": "')
        for _ in range(count):
            call.write("token ")
        call.write('"}')


def tool_rounds(pub: Publisher, count: int) -> None:
    for number in range(count // 9):
        pub.text("Checking.")
        pub.tool_call(f"call_{number}", "weather", {"city": "Oslo"})
        pub.tool_result(f"call_{number}", {"temp_c": 4})


def encode_all(dialect: str | None, events: list[Event]) -> None:
    deque(map(frame, translated(iter(events), Form(find_dialect(dialect)))), maxlen=0)


def measure(produce: Callable[[Publisher, int], None], count: int) -> None:
    sink = InMemorySink()
    with Publisher(sink) as pub:
        produce(pub, count)
    contenders = {
        "ai-sdk": partial(encode_all, "ai-sdk", sink.events),
        "our own wire, framing only": partial(encode_all, None, sink.events),
    }
    work = f"{produce.__name__.replace('_', ' ')}, {count:,} events, CPU per event"
    report(work, cpu_costs(contenders, len(sink.events), rounds=5))


def main() -> None:
    for produce in text, tool_input, tool_rounds:
        for count in 5_000, 50_000:
            measure(produce, count)
