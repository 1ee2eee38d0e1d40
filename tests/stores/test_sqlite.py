"""What is particular to the SQLite store."""

import os
import sqlite3
import stat
import subprocess
from contextlib import closing

import pytest

from essessey_sync import ConfigurationError, Event, Hub, UnsupportedFormat
from essessey_sync.stores import SQLiteEventStore
from tests.support.turns import rich_turn
from tests.support.waiting import in_thread, wait_until

pytestmark = pytest.mark.parametrize("store_url", ["sqlite"], indirect=True)

SECRET = "a secret of some length. "


@pytest.fixture
def path(store_url, tmp_path):
    return tmp_path / "turns.db"


def on_disk(path):
    """Read in another process, since closing a descriptor here would drop SQLite's locks."""
    return subprocess.run(["cat", *path.parent.iterdir()], capture_output=True).stdout


def tell_secrets(hub, turns=1, times=2000):
    for _ in range(turns):
        turn = hub.create(owner="a secret owner")
        hub.run(turn.id, lambda pub: pub.text(SECRET * times))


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


def test_expired_turns_leave_the_file_and_its_log(make_hub, path):
    keeping = make_hub()
    keeping.start(lambda pub: pub.text("kept for an hour"), owner=1).result(30)
    keeping.close()
    writing = make_hub(ttl=0.2)
    writing._runtime().store.purge = lambda: False  # So that there is something to see first.
    tell_secrets(writing, times=100_000)
    tell_secrets(writing, turns=120, times=3)
    assert SECRET.encode() in on_disk(path)
    size = len(on_disk(path))
    make_hub(ttl=0.2).find("s", owner=1)
    wait_until(lambda: b"secret" not in on_disk(path), interval=0.1)
    assert b"kept for an hour" in on_disk(path)
    assert len(on_disk(path)) < size / 5


def test_they_leave_once_a_long_read_is_over(make_hub, path):
    hub = make_hub(ttl=0.1)
    hub.find("s", owner=1)
    with closing(sqlite3.connect(path)) as backup, closing(sqlite3.connect(path)) as db:
        backup.execute("BEGIN")
        backup.execute("SELECT count(*) FROM turns").fetchall()
        tell_secrets(hub)
        wait_until(lambda: db.execute("SELECT count(*) FROM turns").fetchall() == [(0,)])
        turn = make_hub().start(rich_turn, owner=1)  # It has to wait for a checkpoint, if any.
        assert turn.result(30).status == "completed"
        assert b"secret" in on_disk(path)
    wait_until(lambda: b"secret" not in on_disk(path), 10, interval=0.1)


def test_processes_that_race_to_make_the_file_all_get_it(make_hub):
    starts = [in_thread(make_hub().start, rich_turn, owner=1) for _ in range(8)]
    assert {start.result(30).result(30).status for start in starts} == {"completed"}


def test_a_newer_format_is_refused(make_hub, path):
    first = make_hub()
    first.start(rich_turn, owner=1).result(30)
    first.close()
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(UnsupportedFormat, match=r"format 2.*Upgrade"):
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
