import contextvars
import itertools
import threading

import pytest

from essessey_sync import TurnCancelled, reassemble, spawn
from tests.support.turns import published, rich_turn
from tests.support.waiting import in_thread, wait_until


def test_the_source_gives_the_whole_turn_and_ends():
    events = list(spawn(rich_turn, stream_id="s", message_id="m", model="x", maxsize=1))
    direct = published(rich_turn, stream_id="s", message_id="m", model="x")
    assert [event.data for event in events] == [event.data for event in direct]


def test_a_source_closed_before_its_first_read_never_runs_the_producer():
    calls = []
    source = spawn(calls.append)
    source.close()
    assert list(source) == calls == []


def test_a_producer_waits_for_its_reader_and_closing_frees_it():
    written, stopped = [], threading.Event()

    def produce(pub):
        with pytest.raises(TurnCancelled):
            for number in itertools.count():
                pub.text("a")
                written.append(number)
        stopped.set()

    with spawn(produce, maxsize=10) as source:
        source.get()
        wait_until(lambda: len(written) >= 8)  # With the three that open the turn, a full queue.
    assert stopped.wait(20) and len(written) <= 9


def test_closing_wakes_a_reader_without_waiting_for_a_blocked_producer():
    upstream = threading.Event()
    source = spawn(lambda pub: upstream.wait(60))
    source.get(), source.get()
    reader = in_thread(list, source)
    source.close()
    assert reader.result(20) == []
    upstream.set()


def test_leaving_while_the_ending_waits_for_room_is_not_an_error(caplog):
    producers = []
    with spawn(
        lambda pub: producers.append((pub, threading.current_thread())), maxsize=2
    ) as source:
        source.get()
        [(pub, thread)] = wait_until(lambda: producers)
        wait_until(lambda: pub._outbox.ended)
    thread.join(20)
    assert not [record for record in caplog.records if pub.message_id in record.getMessage()]


@pytest.mark.parametrize("produce", [lambda pub: 1 / 0, lambda pub: (x for x in "ab")])
def test_a_producer_that_goes_wrong_fails_the_turn(produce):
    assert reassemble(spawn(produce)).status == "failed"


def test_what_would_publish_nothing_is_refused_at_once():
    async def coroutine(pub): ...

    def generator(pub):
        yield

    for produce, cause in (coroutine, "async"), (generator, "generator"), ("text", "str"):
        with pytest.raises(TypeError, match=cause):
            spawn(produce)


def test_returning_the_answer_in_place_of_publishing_it_fails_the_turn(caplog):
    assert reassemble(spawn(lambda pub: "Hello")).status == "failed"
    assert "returns its text" in caplog.text
    assert reassemble(spawn(lambda pub: pub.text("Hello") or "Hello")).status == "completed"


def test_the_producer_starts_with_a_copy_of_its_makers_variables():
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")
    source = spawn(lambda pub: pub.text(tenant.get()))
    tenant.set("another")
    assert reassemble(source).text == "acme"
