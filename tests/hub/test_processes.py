"""Forks and exits, each in an interpreter of its own."""

import subprocess
import sys
import textwrap

import pytest

from tests.support.corpus import ROOT

pytestmark = pytest.mark.slow

PRELUDE = """
import os, signal, sys, threading, time
from essessey_sync import Hub
from tests.support.turns import Gated, rich_turn
from tests.support.waiting import wait_until

def in_child(function):
    if (pid := os.fork()) == 0:
        signal.alarm(20)
        function()
        sys.exit()
    assert os.waitpid(pid, 0)[1] == 0
"""


def run(url, script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), url]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


on_shared_stores = pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)


@on_shared_stores
def test_a_handle_from_before_a_fork_works_in_the_child(store_url):
    script = """
        hub = Hub(sys.argv[1])
        turn = hub.create(owner=1)
        in_child(lambda: turn.start(rich_turn).result())
        assert turn.result(20).status == "completed"

        turn = hub.start(Gated(), owner=1)
        def stop():
            turn.cancel()
            assert turn.result().status == "cancelled"
        in_child(stop)
        assert turn.result(20).status == "cancelled"
    """
    run(store_url, script)


def test_forks_in_mid_turn_disturb_neither_parent_nor_child(store_url):
    script = """
        hub, enough = Hub(sys.argv[1]), threading.Event()
        def chatter(pub):
            while not enough.wait(0.001):
                pub.text("x")
        turn = hub.start(chatter, owner=1)
        for _ in range(10):
            in_child(lambda: hub.start(rich_turn, owner=1).result())
        enough.set()
        assert turn.result(20).status == "completed"
    """
    run(store_url, script)


def test_a_child_does_not_take_over_its_parents_memory_store():
    script = """
        hub = Hub(sys.argv[1])
        hub.start(Gated(), owner=1, stream_id="s")
        def look():
            assert hub.find("s", owner=1) is None
        in_child(look)
        hub.close(0)
    """
    run("memory://", script)


@on_shared_stores
def test_an_exit_gives_producers_a_grace_ends_the_rest_and_flushes(store_url, hub):
    script = """
        import atexit
        hub, quick, slow = Hub(sys.argv[1], shutdown_grace=1), Gated(), Gated()
        hub.start(quick, owner=1, stream_id="quick")
        hub.start(slow, owner=1, stream_id="slow")
        assert slow.waiting.wait(20)
        atexit.register(quick.open)
    """
    run(store_url, script)
    quick, slow = (hub.get(name, owner=1).snapshot() for name in ("quick", "slow"))
    assert (quick.status, quick.text) == ("completed", "onetwo")
    assert (slow.error.type, slow.text) == ("shutdown", "one")
