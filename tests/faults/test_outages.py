"""The store stops, forgets, loses replies, is locked or is full."""

import resource
import time
from contextlib import contextmanager

import pytest

from tests.support.cluster import LEASE, main_setups, text_of
from tests.support.lossy_proxy import LossyProxy
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def kinds(*names):
    return pytest.mark.parametrize("kind", names)


def assert_carries_on(cluster, local, remote):
    """The turn has done two steps of three, and its store is back."""
    remote.read_steps(2)
    cluster.open_gate(2)
    assert (local.read_all().status, local.message.text) == ("completed", text_of(3))
    late = cluster.follow(on=remote.worker)
    remote.read_all()
    late.read_all()
    assert remote.events == late.events == local.events
    assert [status for id, status in cluster.records("finished") if id == "s"] == ["completed"]
    assert cluster.records("lost") == []


@contextmanager
def full_disk(cluster):
    """No worker can write past the first few pages of a file. That leaves room for their log."""
    workers = cluster.gunicorn.workers
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    for worker in workers:
        worker.rlimit(resource.RLIMIT_FSIZE, (8192, hard))
    yield
    for worker in workers:
        worker.rlimit(resource.RLIMIT_FSIZE, (soft, hard))


@main_setups
@kinds("sqlite", "durable-redis", "durable-cluster", "postgres")
def test_an_outage_longer_than_the_lease_costs_no_reader_its_stream(serve):
    cluster = serve(lease=LEASE)
    local, remote = cluster.start_and_follow(steps=3)
    with cluster.store.down():
        lapsed_at = time.monotonic() + LEASE
        cluster.open_gate(1)
        local.read_steps(2)
        cluster.wait_until_failing(workers=2)
        wait_until(lambda: time.monotonic() > lapsed_at)
    assert_carries_on(cluster, local, remote)


@main_setups
@kinds("redis")
def test_a_server_that_restarts_empty_gets_the_live_turn_again(serve):
    cluster = serve()
    assert cluster.start("ended", steps=1).read_all().status == "completed"
    local, remote = cluster.start_and_follow(steps=3)
    with cluster.store.down():
        cluster.open_gate(1)
        local.read_steps(2)
    assert_carries_on(cluster, local, remote)
    assert cluster.status("GET", "/turn/ended") == 404


@kinds("redis")
def test_a_turn_whose_producer_and_store_both_forgot_it_ends_with_an_error(serve):
    cluster = serve(lease=LEASE)
    local, remote = cluster.start_and_follow()
    with cluster.store.down():
        cluster.kill(local.worker)
    assert (remote.read_all().error.type, remote.message.text) == ("store_unavailable", text_of(1))


@kinds("redis")
def test_while_the_store_is_down_only_the_producers_worker_resumes(serve):
    cluster = serve()
    local, remote = cluster.start_and_follow(steps=3)
    with cluster.store.down():
        local.source.close()
        local = cluster.follow(events=local.events, on=local.worker)
        cluster.open_gate(1)
        local.read_steps(2)
        assert cluster.status("GET", "/turn/s", on=remote.worker) == 503
        assert cluster.status("POST", "/turn/another") == 503
    assert_carries_on(cluster, local, remote)
    assert [id for id, _ in cluster.records("started")] == ["s"]


@kinds("redis")
@pytest.mark.parametrize("hang_up", [True, False], ids=["hang-up", "silence"])
def test_lost_replies_leave_no_duplicate_and_no_gap(serve, store, stack, hang_up):
    proxy = stack.enter_context(LossyProxy(store.server))
    cluster = serve(store=f"{proxy.url}?socket_timeout=1")
    for request in (b"message_start", b'"50 "', b"message_stop"):
        proxy.lose_reply(to=request, hang_up=hang_up)
    proxy.lose_reply(to=b"XREAD", holding=b'"60 "', hang_up=hang_up)
    local, remote = cluster.start_and_follow(steps=3)
    cluster.open_gate(1)
    assert_carries_on(cluster, local, remote)
    assert proxy.losses == []


@kinds("sqlite")
def test_a_full_file_refuses_new_turns_and_catches_up_when_there_is_room(serve):
    cluster = serve()
    local, remote = cluster.start_and_follow(steps=3)
    with full_disk(cluster):
        cluster.open_gate(1)
        local.read_steps(2)
        cluster.wait_until_failing(workers=1)
        assert cluster.status("POST", "/turn/another") == 503
        assert cluster.stats(local.worker)["store_backlog"] > 0
    assert_carries_on(cluster, local, remote)


@kinds("sqlite", "full-sqlite", "durable-redis", "durable-cluster", "postgres")
def test_past_the_outage_limit_the_turn_ends_and_a_later_resume_gets_the_stores_verdict(
    serve, kind
):
    cluster = serve(lease=LEASE, outage_limit=0.5)
    local, remote = cluster.start_and_follow()
    with full_disk(cluster) if kind == "full-sqlite" else cluster.store.down():
        for reader in (local, remote):
            assert reader.read_all().error.type == "store_unavailable"
        assert wait_until(lambda: cluster.records("stopped")) == [["s"]]
    *events, unrecorded = remote.events
    assert unrecorded.id in (None, events[-1].id)  # A client keeps the last id that it was sent.
    resumed = cluster.follow(events=events, on=remote.worker)
    assert (resumed.read_all().error.type, resumed.message.text) == (
        "store_unavailable",
        text_of(1),
    )
    assert resumed.events[-1].id not in (None, events[-1].id)
    assert (cluster.records("finished"), cluster.records("lost")) == ([["s", "failed"]], [])


@kinds("sqlite")
def test_readers_of_a_dead_producer_are_let_go_while_the_file_stays_locked(serve):
    cluster = serve(lease=LEASE, outage_limit=0.5)
    local, remote = cluster.start_and_follow()
    with cluster.store.locked():
        cluster.kill(local.worker)
        assert remote.read_all().error.type == "store_unavailable"
    resumed = cluster.follow(events=remote.events[:-1])
    assert (resumed.read_all().error.type, resumed.message.text) == ("producer_lost", text_of(1))
