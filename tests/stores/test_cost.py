"""What many readers cost a process and its store."""

import threading
from contextlib import ExitStack, closing

import psutil
import pytest

from essessey_sync import Hub, InMemoryEventStore, reassemble
from essessey_sync.hub import replicator
from tests.support.lossy_proxy import LossyProxy
from tests.support.turns import Gated
from tests.support.waiting import in_thread, wait_until


def readers_of(hub, stream_ids, each):
    opening = [
        in_thread(lambda id=id: [hub.get(id, owner=1).events() for _ in range(each // 2)])
        for id in [*stream_ids, *stream_ids]
    ]
    return [source for future in opening for source in future.result(60)]


@pytest.mark.parametrize(
    "store_url",
    ["sqlite", *(pytest.param(name, marks=pytest.mark.slow) for name in ("redis", "postgres"))],
    indirect=True,
)
def test_threads_and_connections_do_not_grow_with_readers(make_hub):
    producing, following = make_hub(), make_hub()
    producers = [Gated() for _ in range(20)]
    for n, producer in enumerate(producers):
        producing.start(producer, owner=1, stream_id=n)
    wait_until(lambda: not producing.stats()["store_backlog"])
    threads, descriptors = set(threading.enumerate()), psutil.Process().num_fds()
    sources = readers_of(following, range(20), each=50)
    assert following.stats()["readers"] == 1000
    ours = [t.name for t in set(threading.enumerate()) - threads if t.name.startswith("essessey")]
    assert sorted(ours) == ["essessey-follower", "essessey-keeper"]
    assert psutil.Process().num_fds() - descriptors <= 8
    for producer in producers:
        producer.open()
    assert {reassemble(source).text for source in sources} == {"onetwo"}


@pytest.mark.slow
def test_a_remote_turn_crosses_the_wire_once_for_all_its_readers(redis, tmp_path):
    query, producer = f"?prefix={tmp_path}", Gated()
    with LossyProxy(redis) as proxy:
        producing, following = Hub(redis.url + query), Hub(proxy.url + query)
        producing.start(producer, owner=1, stream_id="s")
        wait_until(lambda: producer.waiting.is_set() and not producing.stats()["store_backlog"])
        sources = readers_of(following, ["s"] * 10, each=10)
        producer.open()
        assert [reassemble(source).text for source in sources] == ["onetwo"] * 100
        producing.close()
        following.close()
    replies = b"".join(proxy.replies)
    assert (replies.count(b'"text":"one"'), replies.count(b'"text":"two"')) == (1, 1)


@pytest.mark.slow
def test_a_token_reaches_local_readers_while_the_store_is_silent_and_is_written_in_a_batch(
    redis, tmp_path
):
    go = threading.Event()

    def produce(pub):
        go.wait(30)
        for _ in range(5000):
            pub.text("x")

    with LossyProxy(redis) as proxy:
        hub = Hub(f"{proxy.url}?prefix={tmp_path}&socket_timeout=1")
        turn = hub.start(produce, owner=1)
        proxy.is_silent = True
        go.set()
        wait_until(lambda: len(turn.snapshot().text) == 5000)
        assert turn.snapshot().status == "streaming"
        proxy.is_silent = False
        assert turn.result(30).status == "completed"
        hub.close()
    assert b"".join(proxy.requests).count(b"\r\nwrite\r\n") < 50


def test_a_crowd_of_turns_is_written_a_few_at_a_time_and_none_is_left_out(monkeypatch):
    monkeypatch.setattr(replicator, "_BUSY_TURNS", 0)
    monkeypatch.setattr(replicator, "_POSTPONED_TURNS", 0)
    store, sizes, is_over = InMemoryEventStore(), [], threading.Event()
    write = store.write
    store.write = lambda batches, term: sizes.append(len(batches)) or write(batches, term)

    def produce(pub):
        while not is_over.wait(0.02):
            pub.text("word ")

    with closing(Hub(store, lease=3600)) as hub, ExitStack() as stack:
        stack.callback(is_over.set)
        turns = [hub.start(produce, owner=1) for _ in range(12)]
        for turn in turns:
            stack.enter_context(turn.events())
        begun = len(sizes)
        wait_until(lambda: len(sizes) > begun + 2)  # By then each has been postponed.
        begun, before = len(sizes), {turn.id: 0 for turn in turns}
        stored = {id: chunks[-1].stop for id, chunks in store.read(before).items()}
        wait_until(lambda: len(store.read(stored)) == 12)
        assert min(sizes[begun:]) <= 3  # A stalled producer can add itself to one write.
