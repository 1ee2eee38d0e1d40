"""Long streams of awkward shapes. Time that grew with the square would be 100 times, not 10."""

import logging
import time
from contextlib import suppress

import pytest

from essessey_sync import InMemorySink, Publisher, UpstreamError
from essessey_sync.providers import relay, to_messages
from tests.providers.hosts import call, candidate, chunk, message

END = chunk("stop")


def braces_in_a_string(n):
    pieces = ["{a}", "{b}", " and some words between the formulas" * 3] * n
    return [call('{"t": "', "f", id="a"), *map(call, pieces), call('"}'), END]


def reasoning_in_alternating_fields(n):
    return [*[chunk(reasoning="a" * 50), chunk(reasoning_content="b" * 50)] * n, END]


def calls_between_bad_frames(n):
    return [*(each for i in range(n) for each in (call('{"n": 1}', "f", id=i), None)), END]


def one_id_for_all_calls(n):
    return [*(call(f'{{"n": {i}}}', "f", id="a", index=i) for i in range(n)), END]


def gemini_citations(n):
    cited = (candidate(citationMetadata={"citations": [{"uri": f"u{i}"}]}) for i in range(n))
    return [*cited, candidate(finish="STOP")]


def server_calls(n):
    return message(*([{"type": "server_tool_use", "id": f"s{i}"}] for i in range(n)))


def cpu_seconds(frames):
    pub, started = Publisher(InMemorySink()), time.thread_time()
    with suppress(UpstreamError):
        relay(pub, frames)
    to_messages(pub.snapshot(), "anthropic")
    return time.thread_time() - started


@pytest.mark.parametrize(
    "stream",
    [
        braces_in_a_string,
        reasoning_in_alternating_fields,
        calls_between_bad_frames,
        one_id_for_all_calls,
        gemini_citations,
        server_calls,
    ],
)
def test_time_grows_linearly(stream, caplog):
    caplog.set_level(logging.CRITICAL)
    # The best of three tries, so that a pause to collect garbage does not count.
    assert any(cpu_seconds(stream(4000)) < 30 * cpu_seconds(stream(400)) for _ in range(3))
