import asyncio
import contextvars
import os
import sys
import threading
import time

import pytest

from essessey_sync import InMemorySink, Publisher, TurnCancelled
from essessey_sync.core import loop


async def running_loop():
    await asyncio.sleep(0)
    return asyncio.get_running_loop()


def test_every_turn_gets_the_same_loop(pub):
    assert pub.run_async(running_loop()) is Publisher(InMemorySink()).run_async(running_loop())


def test_it_runs_in_a_copy_of_the_callers_context(pub):
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")

    async def swap():
        before = tenant.get()
        tenant.set("other")
        return before

    assert (pub.run_async(swap()), tenant.get()) == ("acme", "acme")


@pytest.mark.parametrize("error", [KeyError, SystemExit])
def test_an_exception_reaches_the_caller_and_spares_the_loop(pub, error):
    async def fail():
        raise error("why")

    with pytest.raises(error, match="why"):
        pub.run_async(fail())
    assert pub.run_async(running_loop()).is_running()


def test_a_stop_cancels_it_and_does_not_wait_for_its_cleanup(pub):
    cleaning, release = threading.Event(), threading.Event()

    async def work():
        threading.Thread(target=pub.cancel).start()
        try:
            await asyncio.sleep(30)
        finally:
            cleaning.set()
            await asyncio.to_thread(release.wait, 30)

    began = time.monotonic()
    with pytest.raises(TurnCancelled):
        pub.run_async(work())
    assert time.monotonic() - began < 10
    assert cleaning.wait(10)
    release.set()


def test_after_a_stop_nothing_starts(pub):
    started = []

    async def work():
        started.append(True)

    pub.cancel()
    with pytest.raises(TurnCancelled):
        pub.run_async(work())
    loop.submit(running_loop()).result(10)
    assert not started


def test_a_call_from_the_loop_is_refused_rather_than_deadlocked(pub):
    async def nested():
        pub.run_async(running_loop())

    with pytest.raises(RuntimeError, match="Use `await`"):
        pub.run_async(nested())


def test_a_function_that_was_not_called_is_refused(pub):
    with pytest.raises(TypeError, match=r"Expected an awaitable.*got function"):
        pub.run_async(running_loop)


def test_many_blocking_calls_run_at_once(pub):
    barrier = threading.Barrier(40, timeout=10)

    async def work():
        return await asyncio.gather(*(asyncio.to_thread(barrier.wait) for _ in range(40)))

    assert sorted(pub.run_async(work())) == list(range(40))


@pytest.mark.skipif(sys.platform != "linux", reason="Forks a process that has threads.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_a_loop_of_its_own(pub):
    inherited = pub.run_async(running_loop())
    if (pid := os.fork()) == 0:
        try:
            os._exit(loop.submit(running_loop()).result(10) is inherited)
        finally:
            os._exit(2)
    assert os.waitpid(pid, 0)[1] == 0
