"""What is particular to the SQLite store."""

import os
import random
import shutil
import sqlite3
import stat
import subprocess
import threading
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import pytest

from essessey_sync import ConfigurationError, Event, Hub, StoreUnavailable, UnsupportedFormat
from essessey_sync.stores import SQLiteEventStore
from essessey_sync.stores.packing import pack_events
from essessey_sync.stores.sqlite import database
from essessey_sync.stores.sqlite.database import Database
from essessey_sync.stores.turns import key_for
from tests.support.crowds import add_others, use_every_call
from tests.support.records import INSTANT, LONG, batch, end, finish, reap, record, start, write_log
from tests.support.turns import rich_turn
from tests.support.waiting import in_thread, wait_until

pytestmark = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)

SECRET = b"a secret of some length. "
MEGABYTE = 1024 * 1024


@pytest.fixture
def path(store_url, tmp_path):
    return tmp_path / "turns.db"


def on_disk(path):
    """Read in another process, since closing a descriptor here would drop SQLite's locks."""
    return subprocess.run(["cat", *path.parent.iterdir()], capture_output=True).stdout


@pytest.fixture
def store(path):
    with SQLiteEventStore(path) as store:
        yield store


def keep_turn(store, id, text, *, keep=LONG, pieces=1, **fields):
    start(store, id, stream=id, **fields)
    end(store, id, write_log(store, [[Event("e", text)]] * pieces, id), keep=keep)


@pytest.mark.parametrize("exists", [False, True])
def test_only_the_owner_can_read_the_files(hub, path, exists):
    umask = os.umask(0)
    try:
        if exists:
            path.touch()
        hub.start(rich_turn, owner=1).result(30)
    finally:
        os.umask(umask)
    modes = {file.name: stat.S_IMODE(file.stat().st_mode) for file in path.parent.iterdir()}
    assert modes == dict.fromkeys(["turns.db", "turns.db-wal", "turns.db-shm"], 0o600)


def test_expired_turns_leave_the_file_and_its_log_in_short_steps(store, path):
    keep_turn(store, "kept", b"kept for long")
    keep_turn(store, "large", SECRET * 4000, pieces=40, keep=INSTANT, owner="a secret owner")
    for n in range(250):
        keep_turn(store, f"t{n}", SECRET, keep=INSTANT, owner="a secret owner")
    wait_until(lambda: store.lookup("t249") is None)
    before = on_disk(path)
    assert SECRET in before
    assert finish(store.purge) > 5
    assert b"secret" not in on_disk(path)
    assert b"kept for long" in on_disk(path)
    assert len(on_disk(path)) < len(before) / 10


def test_they_leave_once_a_long_read_is_over(store, path):
    keep_turn(store, "t1", SECRET, keep=INSTANT)
    with closing(sqlite3.connect(path)) as backup:
        backup.execute("BEGIN")
        backup.execute("SELECT count(*) FROM chunks").fetchall()
        wait_until(lambda: store.lookup("t1") is None)
        finish(store.purge)
        keep_turn(store, "t2", b"A long read holds up no write.")
        assert SECRET in on_disk(path)
    finish(store.purge)
    assert SECRET not in on_disk(path)


def test_an_erased_owners_text_leaves_the_file_and_its_log_at_once(store, path):
    keep_turn(store, "kept", b"kept for long", owner="bob")
    keep_turn(store, "ended", SECRET * 4000, pieces=3, owner="secret", metadata="secret" * 2000)
    start(store, owner="secret", stream="secret")
    write_log(store, [[Event("e", SECRET)]])
    assert len(store.erase(key_for("secret"))) == 2
    assert b"secret" not in on_disk(path)
    assert b"kept for long" in on_disk(path)


def test_the_next_purge_also_removes_the_copies_that_moving_rows_left(store, path, monkeypatch):
    owners, choose = [f"<owner {n}>" for n in range(8)], random.Random(0).choice
    for n, owner in enumerate(owners):
        start(store, f"t{n}", owner=owner)
    for at in range(300):
        for n, owner in enumerate(owners):
            text = pack_events([Event("e", owner.encode() * choose([2, 10, 40, 200]))])
            store.write([batch(at, at + 1, f"t{n}")._replace(events=text)], LONG)
    for owner in owners[1:]:
        store.erase(key_for(owner))
    with SQLiteEventStore(path) as another:
        finish(another.purge)
    found = on_disk(path)
    assert [owner for owner in owners if owner.encode() in found] == owners[:1]
    monkeypatch.setattr(Database, "rebuild", lambda _: pytest.fail("rebuilt twice"))
    finish(store.purge)


def test_a_nearly_full_disk_refuses_new_turns_first_and_heals_when_turns_expire(
    store, path, monkeypatch
):
    def small_disk(_):
        used = sum(file.stat().st_size for file in path.parent.iterdir())
        assert used < 8 * MEGABYTE
        return SimpleNamespace(total=8 * MEGABYTE, free=8 * MEGABYTE - used)

    monkeypatch.setattr(shutil, "disk_usage", small_disk)
    text = os.urandom(25_000).hex().encode()
    start(store)
    with pytest.raises(StoreUnavailable, match="nearly full"):
        for n in range(200):
            keep_turn(store, f"old{n}", text)
    assert store.lookup(f"old{n}") is None
    with pytest.raises(StoreUnavailable, match="nearly full"):
        for at in range(200):
            store.write([batch(at, at + 1)._replace(events=pack_events([Event("e", text)]))], LONG)
    assert at > 5
    store.request_cancel("t1")
    end(store, at=at)
    finish(store.compact)
    assert small_disk(path).free > 0
    set_clock(monkeypatch, LONG + 1)
    wait_until(lambda: can_start(store))


def can_start(store):
    with suppress(StoreUnavailable):
        return store.create(record("new"), "me", LONG, LONG) is None


def set_clock(monkeypatch, step):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + step)


def test_a_clock_that_steps_back_strands_no_dead_turn_or_debt_and_costs_no_live_one(
    store, monkeypatch
):
    start(store, "dead", stream="dead", term=0.05)
    start(store, "waiting", stream="waiting", holder="")
    start(store, "owed")
    end(store, "owed", on_end=0.05)
    set_clock(monkeypatch, -3600)
    assert [debt.turn.id for debt in store.take_debts({"on_end": 5}, LONG)] == ["owed"]
    assert store.take_debts({"on_end": 5}, LONG) == []
    assert reap(store) == 1
    assert store.states(["dead", "waiting"]) == {"dead": "ended", "waiting": "live"}


def test_an_erased_id_is_remembered_for_a_minute_or_while_its_holder_may_write(store, monkeypatch):
    keep_turn(store, "ended", b"")
    start(store, "live")
    store.erase(key_for("ann"))
    set_clock(monkeypatch, 61)
    assert (store.states(["ended", "live"]), store.notices().erased) == ({"live": "erased"}, [])
    set_clock(monkeypatch, LONG + 3000)
    assert store.states(["live"]) == {"live": "erased"}
    set_clock(monkeypatch, 600)
    assert store.states(["live"]) == {}


def test_chores_that_find_nothing_to_do_need_no_lock(store, path):
    start(store)
    with closing(sqlite3.connect(path)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert store.take_debts({"on_end": 5}, LONG) == []
        assert (store.sweep(LONG, reap=True), store.compact()) == (0, False)


def test_a_process_that_writes_without_a_pause_leaves_the_lock_to_others(store, path):
    holding, done = threading.Event(), threading.Event()

    def hog():
        while not done.is_set():
            with store._database.transaction():
                holding.set()
                time.sleep(0.1)  # As a thread that waits for the GIL.

    hogging = in_thread(hog)
    try:
        with SQLiteEventStore(path) as another:
            for n in range(8):
                holding.clear()
                assert holding.wait(30)
                start(another, f"t{n}", stream=str(n))
            assert len(another.owned(key_for("ann"))) == 8
    finally:
        done.set()
    hogging.result(30)


def test_no_connection_can_write_during_a_checkpoint_and_the_log_stays_short(
    store, path, monkeypatch
):
    """The two at once are what SQLite's WAL-reset bug needs."""
    start(store)
    assert store.lookup("t1")
    was_locked = []

    def watch(statement):
        if "checkpoint" in statement:
            with closing(sqlite3.connect(path, timeout=0)) as other:
                try:
                    other.execute("BEGIN IMMEDIATE")
                    was_locked.append(False)
                except sqlite3.OperationalError:
                    was_locked.append(True)

    for write in (False, True):
        with store._database.connection(write=write) as db:
            assert db.execute("PRAGMA wal_autocheckpoint").fetchall() == [(0,)]
            db.set_trace_callback(watch)
    monkeypatch.setattr(database, "_LOG_CHECK_SECONDS", -1)
    store._database._next_log_check = 0
    write_log(store, [[Event("e", b"x" * MEGABYTE)]] * 14)
    assert store._database.log_size < 6 * MEGABYTE
    store.erase(key_for("ann"))
    assert len(was_locked) >= 3
    assert all(was_locked)


def test_no_call_takes_more_steps_among_other_owners_turns(store, monkeypatch):
    monkeypatch.setattr(Database, "rebuild", lambda _: None)  # Which is only for small files.

    def count_steps(name):
        steps = []
        for write in (False, True):
            with store._database.connection(write=write) as db:
                db.set_progress_handler(lambda: steps.append(1), 1)
        use_every_call(store, name)
        return len(steps)

    count_steps("first")  # Which opens the file.
    alone = count_steps("alone")
    add_others(store, 5000)
    assert count_steps("among") < alone * 1.2


def test_processes_that_race_to_make_the_file_all_get_it(make_hub):
    starts = [in_thread(make_hub().start, rich_turn, owner=1) for _ in range(8)]
    assert {start.result(30).result(30).status for start in starts} == {"completed"}


def test_a_newer_format_is_refused(make_hub, path):
    first = make_hub()
    first.start(rich_turn, owner=1).result(30)
    first.close()
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(UnsupportedFormat, match=r"format 3.*Upgrade"):
        make_hub().start(rich_turn, owner=1)
    with SQLiteEventStore(path) as store, pytest.raises(UnsupportedFormat):
        store.since("s", None)


@pytest.mark.parametrize("is_database", [False, True])
def test_another_programs_file_is_refused_and_left_as_it_is(path, is_database):
    if is_database:
        with closing(sqlite3.connect(path)) as db:
            db.execute("CREATE TABLE users (name)")
    else:
        path.write_text("These are my notes. " * 100)
    before = path.read_bytes(), path.stat().st_mode
    with SQLiteEventStore(path) as store, pytest.raises(UnsupportedFormat):
        store.append("s", Event("e", b"{}"))
    assert (path.read_bytes(), path.stat().st_mode) == before


def test_a_missing_folder_is_named(path):
    hub = Hub(f"sqlite:///{path.parent}/nowhere/turns.db")
    with pytest.raises(ConfigurationError, match="nowhere"):
        hub.find("s", owner=1)
    hub.close()
