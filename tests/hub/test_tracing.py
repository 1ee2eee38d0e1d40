"""A turn's OpenTelemetry span, and the model that it and the message name."""

import threading

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from essessey_sync import PublicError, TurnFailed
from essessey_sync.providers import relay
from tests.providers.hosts import chunk
from tests.support.agent import Agent
from tests.support.waiting import wait_until


@pytest.fixture
def store_url():
    return "memory://"


@pytest.fixture
def spans(monkeypatch):
    """Returns the finished spans of a name. The process's own provider can be set only once."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return lambda name: [span for span in exporter.get_finished_spans() if span.name == name]


def test_a_turn_is_a_child_of_its_request_and_the_parent_of_its_producers_spans(hub, spans):
    def produce(pub):
        with trace.get_tracer("app").start_as_current_span("model"):
            relay(pub, [chunk("stop", content="A secret.") | {"model": "seen"}])
        pub.usage(2, 5, cache_read_input_tokens=1)

    with trace.get_tracer("app").start_as_current_span("view") as view:
        turn = hub.start(produce, owner="ada", model="asked")
        assert trace.get_current_span() is view
    assert turn.result(30).model == "seen"
    [span], [inner] = wait_until(lambda: spans("essessey.turn")), spans("model")
    assert (span.parent, inner.parent) == (view.get_span_context(), span.context)
    attributes = dict(span.attributes)
    assert 0 < attributes.pop("essessey.time_to_first_token") < 30
    assert attributes == {
        "essessey.turn_id": turn.id,
        "essessey.message_id": turn.message_id,
        "essessey.part": 1,
        "essessey.ending": "completed",
        "gen_ai.response.model": "seen",
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.usage.output_tokens": 5,
    }


def test_each_part_counts_its_own_tokens(make_hub, spans):
    first = make_hub(producer=Agent(["refund"], needs_approval={"refund"})).start(owner=1)
    first.result(30)
    first.proceed(approvals={"refund0": True}).result(30)
    wait_until(lambda: len(spans("essessey.turn")) == 2)
    assert [s.attributes["gen_ai.usage.input_tokens"] for s in spans("essessey.turn")] == [10, 10]


def test_a_failure_gives_its_type_and_not_its_text(hub, spans):
    def produce(pub):
        relay(pub, [chunk("stop", content="Hi") | {"model": "seen"}])
        raise PublicError("A secret.")

    turn = hub.start(produce, owner=1)
    with pytest.raises(TurnFailed):
        turn.result(30)
    [span] = wait_until(lambda: spans("essessey.turn"))
    assert (span.status.is_ok, span.attributes["error.type"]) == (False, turn.snapshot().error.type)
    assert "secret" not in span.to_json()
    assert turn.snapshot().model == "seen"


def test_a_stopped_turn_and_its_next_part_keep_the_model_that_was_answering(make_hub, spans):
    saved, over = [], threading.Event()

    def model():
        yield chunk(content="Hi") | {"model": "seen"}
        over.wait(60)

    hub = make_hub(on_end=lambda turn: saved.append(turn.snapshot().model))
    turn = hub.start(lambda pub: relay(pub, model()), owner=1)
    wait_until(lambda: turn.snapshot().text)
    turn.cancel()
    over.set()
    [span] = wait_until(lambda: spans("essessey.turn"))
    assert (span.attributes["essessey.ending"], span.status.is_ok) == ("cancelled", True)
    turn.proceed(lambda pub: pub.text("More")).result(30)
    assert saved == ["seen", "seen"]
