"""`tests.apps.fault_app` on several workers, a store that can fail, and their clients."""

import json
import os
import signal
import sqlite3
from contextlib import closing, contextmanager, nullcontext, suppress
from http.client import IncompleteRead

import psutil
import psycopg
import pytest

from essessey_sync import reassemble
from essessey_sync.sse import SSESource
from tests.apps.scripts import counted
from tests.apps.steps import STEP
from tests.support.site import records, request
from tests.support.waiting import wait_until

LEASE = 2  # For tests that wait for one to lapse. The others keep the default.

_SETUPS = ["ours", "gthread", "ours-23", "ours-nginx"]
main_setups = pytest.mark.parametrize("setup", _SETUPS)
every_setup = pytest.mark.parametrize("setup", [*_SETUPS, "ours-23-nginx"])


def text_of(steps):
    return counted(steps * STEP)


class SQLiteFile:
    def __init__(self, folder):
        self.path = folder / "turns.db"
        self.url = f"sqlite:///{self.path}"

    @contextmanager
    def locked(self):
        with closing(sqlite3.connect(self.path, timeout=30)) as db:
            db.execute("BEGIN IMMEDIATE")
            yield

    down = locked


class RedisServer:
    def __init__(self, server):
        self.server = server
        self.url = server.url

    def locked(self):
        return nullcontext()

    @contextmanager
    def down(self):
        self.server.stop()
        try:
            yield
        finally:
            self.server.start()


class PostgresServer(RedisServer):
    @contextmanager
    def locked(self):
        with psycopg.connect(self.server.url) as connection:
            connection.execute("LOCK TABLE essessey_turns IN EXCLUSIVE MODE")
            yield


class Reader:
    """One connection, and the events that it and those before it have given."""

    def __init__(self, response, events=()):
        assert response.status == 200, (response.status, response.read())
        self.worker = int(response.headers["X-Worker"])
        self.events = list(events)
        self.source = SSESource(response)

    @property
    def message(self):
        return reassemble(self.events)

    def read_steps(self, steps):
        """Read until the text is that of so many steps."""
        while sum(event.event == "content_block_delta" for event in self.events) < steps * STEP:
            event = next(self.source, None)
            assert event is not None, f"the stream ended with {self.events[-1:]}"
            self.events.append(event)
        return self

    def read_all(self):
        with self.source, suppress(IncompleteRead):  # The message then says that it was cut off.
            for event in self.source:
                self.events.append(event)
        return self.message


class Cluster:
    """`front` is where clients connect: gunicorn itself, or a proxy before it."""

    def __init__(self, gunicorn, front, store, scratch, env):
        self.gunicorn = gunicorn
        self.front = front
        self.store = store
        self.scratch = scratch
        self.env = env

    def request(self, method, path, *, on=None, off=None, after=None):
        """Ask until the worker `on`, or any but `off`, answers."""
        wishes = {name: str(pid) for name, pid in (("X-Only", on), ("X-Avoid", off)) if pid}

        def attempt():
            response = request(self.front, method, path, after=after, headers=wishes)
            return response.close() if response.status == 421 else response

        return wait_until(attempt, 60, interval=0.001)

    def status(self, method, path, **options):
        with self.request(method, path, **options) as response:
            return response.status

    def stats(self, worker):
        with self.request("GET", "/stats", on=worker) as response:
            return json.load(response)

    def start(self, id="s", steps=2, **options):
        return Reader(self.request("POST", f"/turn/{id}?steps={steps}", **options))

    def follow(self, id="s", events=(), **options):
        after = events[-1].id if events else None
        return Reader(self.request("GET", f"/turn/{id}", after=after, **options), events)

    def start_and_follow(self, steps=2):
        """Return a reader on the producer's worker and one on another, each after one step."""
        local = self.start(steps=steps).read_steps(1)
        return local, self.follow(off=local.worker).read_steps(1)

    def open_gate(self, step, id="s"):
        (self.scratch / f"{id}.{step}").touch()

    def records(self, kind):
        return records(self.scratch, kind)

    def wait_until_failing(self, workers):
        wait_until(lambda: self.gunicorn.log.count("The store is failing") >= workers)

    def kill(self, worker):
        self._worker(worker).kill()

    @contextmanager
    def frozen(self, worker):
        process = self._worker(worker)
        with self.store.locked():  # So that it is not frozen with the lock in its hands.
            process.suspend()
            wait_until(lambda: all(map(_is_stopped, process.threads())))
        try:
            yield
        finally:
            process.resume()

    def terminate(self):
        os.kill(self.gunicorn.process.pid, signal.SIGTERM)

    def _worker(self, pid):
        [worker] = [worker for worker in self.gunicorn.workers if worker.pid == pid]
        return worker


def _is_stopped(thread):
    try:
        return psutil.Process(thread.id).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return True
