"""Following, resuming and stopping from any worker."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from essessey_sync import reassemble
from tests.support.cluster import Reader, every_setup, text_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@every_setup
def test_200_turns_whose_readers_drop_and_land_anywhere_reassemble_exactly(serve):
    cluster = serve(workers=3, threads=32)
    workers = sorted(worker.pid for worker in cluster.gunicorn.workers)

    def read(id):
        """Return the turn's events, and how often it went on from another worker."""
        chance, moves = random.Random(id), 0
        reader = Reader(cluster.request("POST", f"/turn/{id}?steps=1&delay=0.005"))
        while True:
            with reader.source:
                reader.events += islice(reader.source, chance.randint(1, 30))
            if reader.events[-1].event in ("message_stop", "error"):
                return reader.events, moves
            before = reader.worker
            reader = cluster.follow(id, reader.events, on=chance.choice(workers))
            moves += reader.worker != before

    with ThreadPoolExecutor(25) as pool:
        turns = list(pool.map(read, range(200)))
    for id, (events, _) in enumerate(turns):
        message = reassemble(events)
        assert (message.stream_id, message.status, message.text) == (
            str(id),
            "completed",
            text_of(1),
        )
        assert [int(e.id.rpartition(".")[2]) for e in events] == list(range(1, len(events) + 1))
    assert sum(moves for _, moves in turns) > 200
    assert sorted(cluster.records("finished")) == sorted(
        [str(id), "completed"] for id in range(200)
    )
    assert len(cluster.records("started")) == 200


@every_setup
def test_a_stop_on_another_worker_ends_the_turn_for_all_and_frees_the_stream(serve):
    cluster = serve()
    local, remote = cluster.start_and_follow()
    assert cluster.status("POST", "/turn/s", on=remote.worker) == 409
    assert cluster.status("DELETE", "/turn/s", on=remote.worker) == 204
    following = cluster.start(steps=1, on=remote.worker)
    assert (local.read_all().status, local.message.text) == ("cancelled", text_of(1))
    remote.read_all()
    assert remote.events == local.events
    assert following.read_all().status == "completed"
    assert cluster.records("finished") == [["s", "cancelled"], ["s", "completed"]]
    assert wait_until(lambda: cluster.records("stopped")) == [["s"]]


@pytest.mark.parametrize("preload", [False, True])
def test_workers_resume_each_others_turns_with_and_without_preload(serve, preload):
    cluster = serve(preload=preload)
    first = cluster.start().read_steps(1)
    first.source.close()
    second = cluster.follow(events=first.events, off=first.worker)
    cluster.open_gate(1)
    assert (second.read_all().status, second.message.text) == ("completed", text_of(2))
    assert cluster.status("GET", "/turn/s", after=second.events[-1].id, on=first.worker) == 204


def test_a_hub_that_was_used_before_the_fork_serves_every_worker(serve):
    cluster = serve(env={"START_AT_IMPORT": "1"})
    workers = [worker.pid for worker in cluster.gunicorn.workers]
    readers = [cluster.follow("live", on=worker).read_steps(1) for worker in workers]
    for worker in workers:
        assert cluster.follow("ended", on=worker).read_all().text == text_of(1)
        assert cluster.start(worker, steps=1, on=worker).read_all().status == "completed"
    cluster.open_gate(1, "live")
    assert [reader.read_all().text for reader in readers] == [text_of(2)] * 2
    assert cluster.records("finished").count(["live", "completed"]) == 1
    assert ["live", cluster.gunicorn.process.pid] in cluster.records("started")
