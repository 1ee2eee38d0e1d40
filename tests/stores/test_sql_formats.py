"""Migrating SQLite from format 1, and opening format 2. Never edit the samples: add new ones."""

import json
import secrets
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
import pytest

from essessey_sync import Event, StoreUnavailable
from essessey_sync.stores import PostgresEventStore, SQLiteEventStore
from essessey_sync.stores.sqlite import formats
from essessey_sync.stores.turns import key_for
from tests.support.corpus import ROOT
from tests.support.records import ENDED_AT, LONG, batch, events, finish, reap, record, replay, start
from tests.support.waiting import in_thread

RELEASE_OF_FORMAT_1 = "9299b81"
ANN = key_for("ann")
COMPLETED, REAPED, UNCLAIMED, ORPHANED = (f"sample-turn-000000000{n}" for n in range(1, 5))
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def sample(name):
    return (Path(__file__).parent / name).read_text()


def sqlite_file(folder, format):
    with closing(sqlite3.connect(folder / "turns.db")) as db:
        db.executescript(sample(f"{format}/sqlite.sql"))
    return folder / "turns.db"


def test_format_1_turns_keep_their_endings_and_get_their_owners(tmp_path):
    with SQLiteEventStore(sqlite_file(tmp_path, "format-1")) as store:
        assert [(turn.id, turn.ending, turn.overdue) for turn in store.owned(ANN)] == [
            (ORPHANED, "", True),
            (UNCLAIMED, "", False),
            (REAPED, "producer_lost", False),
        ]
        [anyones] = store.owned(key_for(None))
        assert (anyones.id, anyones.ending, anyones.part) == (COMPLETED, "ended", 1)
        assert store.take_debts({"on_end": 9, "on_lost": 9}, LONG) == []
        before = replay(store, COMPLETED)
        finish(store.compact)
        assert replay(store, COMPLETED) == before
        assert (len(before[0]), len(store.read({COMPLETED: 0})[COMPLETED])) == (10, 1)
        assert store.write([batch(4, 5, ORPHANED, holder="sample-holder-00000001")], LONG) == {}
        assert reap(store) == 1
        assert len(store.erase(ANN)) == 3


def test_a_migration_that_fails_leaves_format_1_whole(tmp_path, monkeypatch):
    path = sqlite_file(tmp_path, "format-1")
    with SQLiteEventStore(path) as store:
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
            patch.setattr(formats, "_FROM_FORMAT_1", (*formats._FROM_FORMAT_1, "SELECT fail()"))
            store.lookup(COMPLETED)
        assert len(store.owned(ANN)) == 3


MIGRATING_WORKER = """
import sys
from essessey_sync.stores import SQLiteEventStore

print(flush=True)
input()
print(len(SQLiteEventStore(sys.argv[1]).owned(sys.argv[2])))
"""


@pytest.mark.slow
def test_processes_that_race_to_migrate_all_get_every_turn(tmp_path):
    command = [sys.executable, "-c", MIGRATING_WORKER, sqlite_file(tmp_path, "format-1"), ANN]
    with ExitStack() as stack:
        workers = [
            stack.enter_context(subprocess.Popen(command, cwd=ROOT, **PIPES)) for _ in range(6)
        ]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            print(file=worker.stdin, flush=True)
        assert [worker.communicate(timeout=60)[0] for worker in workers] == ["3\n"] * 6


RELEASED_WORKER = """
import json, sys
from essessey_sync import Event, Hub, stores

url = f"sqlite:///{sys.argv[1]}"
hub, plain = Hub(url, shutdown_grace=0.1), stores.from_url(url)
done = hub.start(lambda pub: pub.text("old"), owner="ann", stream_id="done")
done.result(30)
waiting = hub.create(owner="ann", stream_id="waiting")
plain.append("plain", Event("e", b"{}"))
plain.since("plain", None)
print(done.id, flush=True)

input()
failures = []
for call in (
    lambda: hub.get("new", owner="ann"),
    lambda: hub.start(lambda pub: None, owner="ann", stream_id="new"),
    lambda: hub.run(waiting.id, lambda pub: None),
    lambda: plain._turns.read({done.id: 0}),
    lambda: plain._turns.request_cancel(waiting.id),
    lambda: plain._turns.purge(),
    lambda: plain.since("plain", None),
    lambda: plain.append("plain", Event("e", b"{}")),
    lambda: plain.clear("plain"),
    lambda: stores.from_url(url).since("plain", None),
):
    try:
        failures.append(repr(call()))
    except Exception as error:
        failures.append(str(error))
print(json.dumps(failures), flush=True)
"""


@pytest.mark.slow
def test_a_released_worker_fails_clearly_even_on_connections_that_it_already_has(tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE_OF_FORMAT_1], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("The release of format 1 is not in this checkout's history.")
    subprocess.run(["tar", "-x", "essessey_sync"], cwd=tmp_path, input=archive.stdout, check=True)
    command = [sys.executable, "-c", RELEASED_WORKER, tmp_path / "turns.db"]
    with (
        subprocess.Popen(command, cwd=tmp_path, **PIPES) as old,
        SQLiteEventStore(command[-1]) as store,
    ):
        done = in_thread(old.stdout.readline).result(60).strip()
        start(store, stream="new")
        finish(store.compact)
        failures = json.loads(old.communicate("\n", timeout=60)[0])
        assert len(failures) == 10
        for failure in failures:
            assert "in format 2, and this release reads format 1. Upgrade" in failure
        assert replay(store, done)[1] == "ended"
        assert [turn.state for turn in store.owned(ANN)] == ["live", "live", "ended"]
        assert store.since("plain", None) == ([Event("e", b"{}")], True)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def format_2(request, tmp_path):
    if request.param == "sqlite":
        store = SQLiteEventStore(sqlite_file(tmp_path, "format-2"))
    else:
        url, prefix = request.getfixturevalue("postgres").url, f"t{secrets.token_hex(6)}"
        with psycopg.connect(url) as db:
            db.execute(sample("format-2/postgres.sql").replace("essessey", prefix))
        store = PostgresEventStore(url, prefix=prefix)
    with store:
        yield store


def test_format_2_has_its_ended_turns_debts_and_plain_streams(format_2):
    packed = record("packed", stream="a", metadata='{"tenant": 7}')
    assert format_2.lookup("packed") == packed._replace(ending="completed", ended_at=ENDED_AT)
    assert replay(format_2, "packed") == (events(0, 61), "completed")
    assert replay(format_2, "reaped") == (events(0, 2), "producer_lost")
    [debt] = format_2.take_debts({"on_end": 9, "on_lost": 9}, LONG)
    assert (debt.turn.id, debt.duty, debt.attempt) == ("reaped", "on_end", 2)
    assert format_2.since("plain", None) == ([Event("e", b"{}", "1")], True)


def test_format_2_carries_on_with_its_live_turns(format_2):
    assert format_2.notices()[:2] == (["live"], ["sealed"])
    assert format_2.write([batch(2, 3, "live"), batch(0, 1, "erased")], LONG) == {
        "erased": "erased"
    }
    assert reap(format_2) == 1
    assert replay(format_2, "sealed") == (events(0, 3), "completed")
    start(format_2)
    assert [turn.id for turn in format_2.owned(ANN)] == ["t1", "live", "sealed", "reaped", "packed"]
