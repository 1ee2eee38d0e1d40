"""A producer's worker dies, freezes or is told to exit."""

import pytest

from essessey_sync import Event, Hub
from tests.support.cluster import LEASE, main_setups, text_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def errors(reader):
    return [event.json()["error"]["type"] for event in reader.events if event.event == "error"]


@main_setups
def test_after_kill_9_every_reader_gets_one_producer_lost_whatever_its_cursor(serve):
    cluster = serve(workers=3, lease=LEASE)
    local, remote = cluster.start_and_follow()
    cluster.kill(local.worker)
    assert local.read_all().status == "truncated"
    unstored = Event("ping", b'{"type":"ping"}', f"{local.events[-1].id}0")
    readers = [
        remote,
        cluster.follow(events=local.events, off=remote.worker),
        cluster.follow(events=[*local.events, unstored]),
    ]
    for reader in readers:
        reader.read_all()
    readers.append(late := cluster.follow())
    late.read_all()
    for reader in readers:
        assert (errors(reader), reader.message.text) == (["producer_lost"], text_of(1))
        assert reader.events[-1] == remote.events[-1]
    assert cluster.status("GET", "/turn/s", after=remote.events[-1].id) == 204
    assert cluster.start(steps=1).read_all().status == "completed"
    assert wait_until(lambda: cluster.records("lost")) == [["s"]]
    assert cluster.records("finished") == [["s", "completed"]]


@main_setups
def test_a_frozen_producer_that_wakes_cannot_write_after_the_end(serve):
    cluster = serve(lease=LEASE)
    local, remote = cluster.start_and_follow(steps=3)
    with cluster.frozen(local.worker):
        assert remote.read_all().error.type == "producer_lost"
        following = cluster.start(steps=1)
        cluster.open_gate(1)  # It will go on at once, before it knows.
    local.read_all()
    assert (errors(local), local.events[-1]) == (["producer_lost"], remote.events[-1])
    assert wait_until(lambda: cluster.records("stopped")) == [["s"]]
    assert following.read_all().status == "completed"
    replay = cluster.follow(events=remote.events[:1], on=local.worker)
    replay.read_all()
    assert replay.events == remote.events
    wait_until(lambda: cluster.stats(local.worker)["live_turns"] == 0)
    assert wait_until(lambda: cluster.records("lost")) == [["s"]]
    assert cluster.records("finished") == [["s", "completed"]]


def test_a_frozen_producer_that_wakes_at_its_end_does_not_save_a_lost_turn(serve):
    cluster = serve(lease=LEASE)
    local, remote = cluster.start_and_follow()
    with cluster.frozen(local.worker):
        remote.read_all()
        cluster.open_gate(1)
    assert local.read_all().error.type == "producer_lost"
    assert (wait_until(lambda: cluster.records("lost")), cluster.records("finished")) == (
        [["s"]],
        [],
    )


def test_a_freeze_shorter_than_the_lease_costs_nothing(serve):
    cluster = serve()
    local, remote = cluster.start_and_follow()
    with cluster.frozen(local.worker):
        cluster.open_gate(1)
        assert cluster.start("other", steps=1).read_all().status == "completed"
    assert local.read_all().text == remote.read_all().text == text_of(2)


def test_on_lost_is_called_once_for_each_turn_however_many_workers_notice(serve):
    cluster = serve(workers=4, lease=LEASE)
    victim, *others = (worker.pid for worker in cluster.gunicorn.workers)
    for other in others:
        assert cluster.status("GET", "/turn/none", on=other) == 404  # Now it looks for lost turns.
    ids = [str(n) for n in range(10)]
    for id in ids:
        cluster.start(id, on=victim).source.close()
    cluster.kill(victim)
    wait_until(lambda: len(cluster.records("lost")) >= len(ids))  # With no reader to notice.
    cluster.terminate()
    cluster.gunicorn.process.wait(30)
    assert sorted(cluster.records("lost")) == [[id] for id in ids]


@pytest.mark.parametrize("setup", ["ours", "gthread"])
def test_an_orderly_exit_lets_a_turn_finish_and_ends_the_rest_with_shutdown(serve, setup, store):
    # Our worker's grace is gunicorn's. On any other it is the hub's, as the process exits.
    timeout = 6 if setup == "ours" else 60
    cluster = serve("--graceful-timeout", timeout, shutdown_grace=2, heartbeat=0.1)
    for id in ("quick", "slow"):
        cluster.start(id).read_steps(1).source.close()
    cluster.terminate()
    cluster.open_gate(1, "quick")
    assert cluster.gunicorn.process.wait(60) == 0
    hub = Hub(store.url)
    quick, slow = (hub.get(id, owner=1).snapshot() for id in ("quick", "slow"))
    hub.close()
    assert (quick.status, quick.text) == ("completed", text_of(2))
    assert (slow.error.type, slow.text) == ("shutdown", text_of(1))
    assert sorted(cluster.records("finished")) == [["quick", "completed"], ["slow", "failed"]]
