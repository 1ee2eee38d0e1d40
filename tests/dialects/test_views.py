"""A dialect over a hub's turn: what readers share, where each starts, and on which thread."""

import gc
import random
import re
import threading
import weakref
from types import SimpleNamespace

import httpx2
import openai
import pytest
from flask import Flask, current_app, has_request_context

from essessey_sync import Hub, UnsupportedFormat, stores
from essessey_sync.dialects import DIALECTS
from essessey_sync.flask import FlaskHub, sse_response
from essessey_sync.sse import SSESource
from tests.dialects.apps import failing
from tests.message.random_turns import random_turn, retried
from tests.support.agent import Agent, text_of_rounds
from tests.support.corpus import ROOT
from tests.support.dialects import Transcript, read_until
from tests.support.turns import Gated, gated, rich_turn
from tests.support.waiting import in_thread, wait_until


@pytest.fixture
def app():
    return Flask(__name__)


@pytest.fixture
def hub(app):
    hub = FlaskHub(app)
    yield hub
    hub.close(0)


@pytest.fixture
def respond(app):
    def respond(what, after=None, **options):
        with app.test_request_context(headers={"Last-Event-ID": after} if after else {}):
            return sse_response(what, **options)

    return respond


def events_of(response):
    with response:
        return list(SSESource(response.get_data()))


def text_of(response):
    return b"".join(event.data for event in events_of(response) if event.event == "text").decode()


def chunks_of(response):
    return [event.json() for event in events_of(response) if event.data != b"[DONE]"]


def by_hand(hub):
    """Start a turn that the test publishes to, and return it with its publisher."""
    held, done = [], threading.Event()
    turn = hub.start(
        lambda pub: (held.append(pub), pub.on_cancel(done.set), done.wait(60)), owner=1
    )
    wait_until(lambda: held)
    return turn, held[0], done.set


def test_a_live_turn_is_translated_once_for_all_its_readers(hub, respond):
    dialect = Transcript()
    dialect.is_quick = True
    turn, pub, finish = by_hand(hub)
    responses = [respond(turn, dialect=dialect) for _ in range(20)]
    for _ in range(100):
        pub.text("a")
    finish()
    assert [text_of(response) for response in responses] == ["a" * 100] * 20
    assert dialect.changes == 104


def test_a_late_reader_gets_one_delta_for_the_past_and_then_the_live_ones(hub, respond):
    turn, pub, finish = by_hand(hub)
    early = respond(turn, dialect="ai-sdk")
    for _ in range(200):
        pub.text("a")
    late = respond(turn, dialect="ai-sdk")
    pub.text("b")
    finish()
    deltas = [[c["delta"] for c in chunks_of(each) if "delta" in c] for each in (early, late)]
    assert deltas == [["a"] * 200 + ["b"], ["a" * 200, "b"]]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("seed", range(8))
def test_wherever_a_reader_joins_it_gets_the_same_but_for_how_content_is_split(
    hub, respond, monkeypatch, dialect, seed
):
    def without_deltas(response):
        chunks, content = [], {}
        for chunk in chunks_of(response):
            if (delta := chunk.pop("delta", None) or chunk.pop("inputTextDelta", None)) is None:
                chunks.append(chunk)
            else:
                content[str(chunk)] = content.get(str(chunk), "") + delta
        return chunks, content

    monkeypatch.setattr("essessey_sync.hub.view._FEW_EVENTS", 0)
    turn, pub, finish = by_hand(hub)
    responses = [respond(turn, dialect=dialect)]

    class Joining:
        def __getattr__(self, name):
            if random.Random(f"{seed} {len(responses)} {name}").random() < 0.3:
                responses.append(respond(turn, dialect=dialect))
            return getattr(pub, name)

    random_turn(seed)(Joining())
    finish()
    first, *later = map(without_deltas, [*responses, respond(turn, dialect=dialect)])
    assert later == [first] * len(later)


def test_a_resuming_dialect_goes_on_after_any_id_that_it_gave_or_the_wire_did(hub, respond):
    turn, pub, finish = by_hand(hub)
    dialect = Transcript()
    live = respond(turn, dialect=dialect)
    for word in "abc":
        pub.text(word)
    finish()
    last = events_of(live)[-1]
    ids = [event.id for event in turn.events() if event.event == "content_block_delta"]
    assert [text_of(respond(turn, id, dialect=dialect)) for id in ids] == ["bc", "c", ""]
    assert [event.event for event in events_of(respond(turn, last.id, dialect=dialect))] == [
        "close"
    ]
    assert [event.event for event in events_of(respond(None, dialect=dialect))] == ["close"]


@pytest.mark.parametrize("options", [{"hide": {"thinking"}}, {"dialect": Transcript()}])
def test_a_reader_may_be_ahead_of_what_this_process_has_had(respond, options):
    store = stores.from_url("memory://")
    producing, reading = Hub(store), Hub(store)
    turn, gate = gated(producing)
    there = reading.get("s", owner=1)
    wait_until(lambda: there.snapshot().text == "one")
    response = respond(there, f"{turn.id}.5", **options)  # The id that "two" will have.
    gate.open()
    sent = events_of(response)
    assert sent[-1].id == list(turn.events())[-1].id
    assert not [event for event in sent if event.event in ("text", "content_block_delta")]


def test_a_slow_dialect_has_its_own_thread_and_the_apps_context_and_never_a_request(
    app, hub, respond
):
    seen, may_go_on = set(), threading.Event()

    class Slow(Transcript):
        def translator(self, reading):
            inner = super().translator(reading)
            flush = inner.flush

            def slow_flush():
                seen.add((current_app.name, has_request_context()))
                assert not reading.message.blocks or may_go_on.wait(30)
                return flush()

            inner.flush = slow_flush
            return inner

    dialect = Slow(interval=0.05)
    turn, pub, finish = by_hand(hub)
    response = respond(turn, dialect=dialect)
    dialect.threads.clear()
    for _ in range(500):
        pub.text("a")  # It would wait here if the dialect ran on the writer's thread.
    finish()
    turn.result(30)
    may_go_on.set()
    sent = [event.data for event in events_of(response) if event.event == "text"]
    assert b"".join(sent) == b"a" * 500 and len(sent) <= 3
    assert (dialect.threads, seen) == ({"essessey-view"}, {(app.name, False)})
    wait_until(lambda: "essessey-view" not in {each.name for each in threading.enumerate()})


@pytest.mark.parametrize("is_quick", [False, True])
def test_a_dialect_that_raises_ends_its_own_readers_and_nothing_else(
    hub, respond, caplog, is_quick
):
    dialect = Transcript()
    dialect.is_quick = is_quick
    turn, pub, finish = by_hand(hub)
    broken, plain = respond(turn, dialect=dialect), respond(turn)
    pub.text("boom")
    assert events_of(broken) == []
    wait_until(lambda: "could not be translated" in caplog.text)
    with pytest.raises(RuntimeError, match="template"):
        respond(turn, dialect=dialect)
    finish()
    assert events_of(plain)[-1].event == "message_stop"
    assert hub.stats()["readers"] == 0


def test_a_view_stops_and_is_freed_when_its_last_reader_leaves(hub, respond):
    dialect = Transcript()
    dialect.is_quick = True
    turn, pub, _ = by_hand(hub)
    with respond(turn, dialect=dialect) as response:
        log = weakref.ref(response.response.source.log)
    before = dialect.changes
    pub.text("a")
    del response
    gc.collect()
    assert (dialect.changes, log()) == (before, None)


def test_erasing_a_turn_ends_a_reader_who_has_yet_to_read_its_view(hub, respond):
    turn = hub.start(rich_turn, owner=1)
    turn.result(30)
    responses = [respond(turn, dialect="ai-sdk"), respond(turn, hide={"thinking"})]
    hub.erase(owner=1)
    assert list(map(events_of, responses)) == [[], []]


def test_only_the_post_that_continues_a_message_gets_just_what_is_new(app, respond):
    hub = FlaskHub(app, producer=Agent(["refund"], needs_approval=["refund"]))
    paused = hub.start(owner=1)
    paused.result(30)
    with app.test_request_context(method="POST"):
        turn = paused.proceed(approvals={"refund0": True})
        posted = chunks_of(sse_response(turn, dialect="ai-sdk"))
    got = chunks_of(respond(turn, dialect="ai-sdk"))
    texts = ["".join(chunk.get("delta", "") for chunk in each) for each in (posted, got)]
    assert texts == [text_of_rounds(2).removeprefix(text_of_rounds(1)), text_of_rounds(2)]
    assert posted[0]["messageId"] == got[0]["messageId"] == paused.message_id


class TestALostTurn:
    @pytest.fixture
    def lost(self):
        """A turn that was handed over in its second round, and a hub that cannot recover it."""
        store, stuck = stores.from_url("memory://"), Gated()
        self.make = lambda **options: Hub(store, **options)

        def produce(pub, turn):
            stuck(pub) if turn.part == 1 else pub.text("again")

        self.produce, stopping = produce, self.make(producer=produce)
        stopping.start(owner=1, stream_id="s")
        assert stuck.waiting.wait(30)
        stopping.close(0)
        stuck.open()
        self.reading = self.make()
        yield self.reading.get("s", owner=1)
        self.reading.close(0)

    def test_a_client_that_cannot_resume_gets_the_next_part_on_the_same_connection(
        self, lost, respond
    ):
        waiting = respond(lost, dialect="ai-sdk")
        recovering = self.make(producer=self.produce)
        recovering.wake()
        chunks = chunks_of(waiting)
        assert [chunk["delta"] for chunk in chunks if "delta" in chunk] == ["one", "again"]
        assert {"retracted": {"1": True}} in [chunk.get("messageMetadata") for chunk in chunks]
        assert chunks[-1]["type"] == "finish"
        recovering.close(0)

    def test_its_error_stands_if_the_readers_process_stops_first(self, lost, respond):
        reading = in_thread(chunks_of, respond(lost, dialect="ai-sdk"))
        self.reading.close(0)
        *_, metadata, error = reading.result(30)
        assert (metadata["messageMetadata"]["error"]["recovering"], error["type"]) == (
            True,
            "error",
        )

    def test_a_client_that_resumes_is_given_the_id_to_come_back_with(self, lost, respond):
        assert events_of(respond(lost, dialect=Transcript()))[-1].id == list(lost.events())[-1].id


def test_a_watch_has_a_translator_for_each_turn_and_needs_a_client_that_resumes(hub, respond):
    response = respond(hub.watch(owner=1), dialect=Transcript())
    turns = [hub.start(lambda pub, n=n: pub.text(f"turn {n}"), owner=1) for n in range(3)]
    sent = read_until(response, lambda text: text.count("event: end") == 3)
    ends = [event for event in SSESource(sent.encode()) if event.event == "end"]
    assert {event.id.partition(".")[0]: event.json()["blocks"][0]["text"] for event in ends} == {
        turn.id: f"turn {n}" for n, turn in enumerate(turns)
    }
    with pytest.raises(UnsupportedFormat, match="reconnects by itself"):
        respond(hub.watch(owner=1), dialect="ai-sdk")


def test_a_name_that_the_application_adds_is_a_dialect(respond, monkeypatch):
    monkeypatch.setitem(DIALECTS, "transcript", Transcript())
    assert events_of(respond(None, dialect="transcript"))[0].event == "close"


class TestTheManualsOpenAIEndpoint:
    def ask(self, produce):
        manual = (ROOT / "docs/clients.md").read_text()
        names = {"__name__": __name__, "current_user": SimpleNamespace(id=1), "produce": produce}
        for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
            exec(code, names)
        http = httpx2.Client(transport=httpx2.WSGITransport(names["app"]))
        client = openai.OpenAI(api_key="unused", base_url="http://app.test/v1", http_client=http)
        messages = [{"role": "user", "content": "Hi"}]
        with client.chat.completions.stream(model="m", messages=messages) as stream:
            return stream.get_final_completion().choices[0]

    def test_the_sdk_reads_the_answer(self):
        choice = self.ask(Agent(["look"]))
        assert (choice.message.content, choice.finish_reason) == (text_of_rounds(2), "stop")

    @pytest.mark.parametrize(("produce", "cause"), [(failing, "cut off"), (retried, "withdrawn")])
    def test_the_sdk_raises_for_an_answer_that_is_not_whole(self, produce, cause):
        with pytest.raises(openai.APIError, match=cause):
            self.ask(produce)
