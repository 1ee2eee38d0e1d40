import asyncio
import contextvars
import functools
import json
import threading
from contextlib import contextmanager

import pytest
from flask import Flask, current_app

from essessey_sync import (
    ConfigurationError,
    InMemorySink,
    PublicError,
    Publisher,
    TurnCancelled,
    UpstreamError,
)
from essessey_sync.flask import FlaskHub
from essessey_sync.providers import current_call, relay, run_tools
from tests.providers.hosts import GARBAGE, call, chunk, message, sse, text_block
from tests.support.waiting import in_thread, wait_until


def asks(pub, *calls, finish="tool_calls"):
    """Relay a round of calls, each a name or a name and its arguments. Their ids count from 0."""
    pairs = (each if isinstance(each, tuple) else (each, "{}") for each in calls)
    frames = [call(arguments, name, id=str(n)) for n, (name, arguments) in enumerate(pairs)]
    return relay(pub, [*frames, chunk(finish)])


def results(pub):
    return [(done.result, done.is_error) for done in pub.snapshot().executions]


def test_tools_run_in_parallel_and_each_result_is_published_as_it_comes(pub):
    def slow():
        wait_until(lambda: results(pub))
        return "slow"

    round = asks(pub, "slow", ("add", '{"a": 1, "b": 2}'))
    assert run_tools(pub, round, {"slow": slow, "add": lambda a, b: {"sum": a + b}}) is True
    blocks = pub.snapshot().blocks[2:]
    assert [(block["tool_use_id"], block["content"]) for block in blocks] == [
        ("1", '{"sum":3}'),
        ("0", "slow"),
    ]


def test_each_call_runs_inside_the_publishers_context(sink):
    local, left = threading.local(), []

    @contextmanager
    def context():
        local.app = "app"
        yield
        left.append(local.app)

    pub = Publisher(sink, context=context)
    run_tools(pub, asks(pub, "f", "f"), {"f": lambda: local.app})
    assert (results(pub), left) == ([("app", False)] * 2, ["app"] * 2)


def test_a_tool_of_a_flask_hubs_turn_has_the_app():
    hub = FlaskHub(Flask("shop"), store="memory://")
    tools = {"f": lambda: current_app.name}
    try:
        turn = hub.start(lambda pub: run_tools(pub, asks(pub, "f"), tools), owner="me")
        assert [done.result for done in turn.result(20).executions] == ["shop"]
    finally:
        hub.close(20)


def test_failures_become_error_results_that_hide_all_but_a_public_error(pub, sink, caplog):
    def fail(error):
        def tool():
            raise error

        return tool

    tools = {
        "private": fail(IndexError("password")),
        "public": fail(PublicError("No such city.")),
        "odd": object,
        "f": lambda n: pytest.fail("ran"),
    }
    bad = ("f", '{"n": '), ("f", '{"SECRET": 1}'), ("f", "[1]"), "SECRET"
    assert run_tools(pub, asks(pub, "private", "public", "odd", *bad), tools) is True
    assert results(pub) == [
        ("The tool failed.", True),
        ("No such city.", True),
        ("The tool failed.", True),
        *[("The tool was not run: its arguments are not valid.", True)] * 3,
        ("There is no such tool.", True),
    ]
    assert "password" in caplog.text and "SECRET" not in caplog.text
    assert not any(b"password" in event.data for event in sink.events)


def test_a_result_that_is_nested_too_deeply_is_a_failure(pub):
    run_tools(pub, asks(pub, "f"), {"f": lambda: json.loads("[" * 70 + "]" * 70)})
    assert results(pub) == [("The tool failed.", True)]


def test_a_call_that_lost_a_fragment_is_answered_without_running(pub):
    round = relay(pub, sse(call('{"n": 1', "f", id="a"), GARBAGE, call("}"), chunk("tool_calls")))
    assert run_tools(pub, round, {"f": lambda n: "ran"}) is True
    assert results(pub)[0][1] is True


def test_nothing_runs_from_a_cut_off_round(pub):
    tools = {"f": lambda: "ran"}
    assert run_tools(pub, asks(pub, "f", finish="length"), tools) is False
    with pytest.raises(UpstreamError) as raised:
        asks(pub, "f", finish=None)
    assert run_tools(pub, raised.value.partial, tools) is False
    assert results(pub) == []


@pytest.mark.parametrize(("stop", "again"), [("end_turn", False), ("pause_turn", True)])
def test_a_round_with_no_calls_is_followed_up_only_if_it_paused(pub, stop, again):
    assert run_tools(pub, relay(pub, message(text_block("A"), stop=stop)), {}) is again


def test_a_call_that_the_application_answered_is_not_run(pub):
    round = asks(pub, "f", "f")
    pub.tool_result("0", "Denied.", is_error=True)
    run_tools(pub, round, {"f": lambda: "ran"})
    assert results(pub) == [("Denied.", True), ("ran", False)]


def test_a_decorator_may_supply_arguments_and_a_tool_may_change_its_own(pub):
    def tool(user, items):
        items.append(user)
        return items

    round = asks(pub, ("f", '{"items": []}'))
    run_tools(pub, round, {"f": functools.wraps(tool)(lambda **given: tool("me", **given))})
    assert json.loads(results(pub)[0][0]) == ["me"]
    assert round.tool_calls[0].input == {"items": []}


def test_threads_are_bounded_daemons(pub):
    threads, together = set(), threading.Barrier(3, timeout=20)

    def tool():
        threads.add(threading.current_thread())
        together.wait()

    run_tools(pub, asks(pub, *["f"] * 12), {"f": tool}, max_parallel=3)
    assert results(pub) == [("null", False)] * 12
    assert [thread.daemon for thread in threads] == [True] * 3


def test_a_cancel_returns_at_once_and_starts_no_more_calls(pub):
    started, release = [], threading.Event()

    def tool():
        started.append(threading.current_thread())
        release.wait(60)

    running = in_thread(run_tools, pub, asks(pub, "f", "f"), {"f": tool}, max_parallel=1)
    wait_until(lambda: started)
    pub.cancel()
    assert isinstance(running.exception(20), TurnCancelled)
    release.set()
    started[0].join(20)
    assert (len(started), results(pub)) == (1, [])


@pytest.mark.parametrize("stop", [TurnCancelled, SystemExit])
def test_a_stop_raised_in_a_tool_is_not_swallowed(pub, stop):
    def tool():
        raise stop

    with pytest.raises(stop):
        run_tools(pub, asks(pub, "f"), {"f": tool})


def test_async_tools_run_together_with_their_own_call_and_the_producers_variables(pub):
    tenant, together = contextvars.ContextVar("tenant"), asyncio.Barrier(2)

    async def later():
        await asyncio.wait_for(together.wait(), 20)
        return [tenant.get(), current_call().id]

    async def broken():
        raise KeyError("password")

    tenant.set("acme")
    tools = {"later": later, "broken": broken, "plain": lambda: current_call().name}
    run_tools(pub, asks(pub, "later", "later", "broken", "plain"), tools)
    assert results(pub) == [
        ('["acme","0"]', False),
        ('["acme","1"]', False),
        ("The tool failed.", True),
        ("plain", False),
    ]


def test_a_cancel_cancels_an_async_tool(pub):
    started, left = threading.Event(), threading.Event()

    async def tool():
        started.set()
        try:
            await asyncio.sleep(60)
        finally:
            left.set()

    running = in_thread(run_tools, pub, asks(pub, "f"), {"f": tool})
    assert started.wait(20)
    pub.cancel()
    assert isinstance(running.exception(20), TurnCancelled)
    assert left.wait(20)


def test_misuse_is_named(pub):
    round = asks(pub, "f")
    with pytest.raises(TypeError, match="mapping"):
        run_tools(pub, round, [print])
    with pytest.raises(TypeError, match="must be a function"):
        run_tools(pub, round, {"f": "text"})
    with pytest.raises(RuntimeError, match="only in a tool"):
        current_call()
    with pytest.raises(TypeError, match="Round"):
        run_tools(pub, round.tool_calls, {})
    with pytest.raises(ConfigurationError, match="max_parallel"):
        run_tools(pub, round, {}, max_parallel=0)
    with pytest.raises(ConfigurationError, match="not of this turn"):
        run_tools(Publisher(InMemorySink()), round, {})


def test_a_round_of_tools_does_not_rebuild_the_rounds_before_it(pub, monkeypatch):
    round = asks(pub, "f")
    monkeypatch.setattr(pub, "snapshot", None)
    assert run_tools(pub, round, {"f": lambda: "done"})
