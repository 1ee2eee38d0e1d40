"""Whole turns from the real clients and frameworks, against a host on loopback."""

import asyncio
import json
import threading

import pytest
from mcp import Client
from mcp.server.mcpserver import MCPServer

from essessey_sync import InMemorySink, Publisher, TurnCancelled, UpstreamError, Usage, reassemble
from tests.providers import clients
from tests.providers.clients import ASYNC_CLIENTS, CLIENTS
from tests.providers.loopback import Refusal, Silence, chat_answer, first_words, weather_turn
from tests.support.waiting import in_thread, wait_until

# LiteLLM's own use of pydantic.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*`ReadOnly` qualifier", "ignore::pydantic.PydanticDeprecatedSince211"
)


@pytest.fixture(params=["on the loop", "on the producer's thread"])
def new_turn(request):
    def new_turn():
        sink = InMemorySink()
        pub = Publisher(sink)
        pub.may_block = request.param != "on the loop"
        return pub, sink

    return new_turn


def assert_turns_in_a_row(host, produce, answer, new_turn):
    for _ in range(3):
        host.play(*weather_turn(answer))
        pub, sink = new_turn()
        with pub:
            produce(pub)
        turn = reassemble(sink.events)
        assert (turn.text, turn.stop_reason) == ("Checking. It is cold.", "end_turn")
        assert [(done.call.id, done.call.input, done.result) for done in turn.executions] == [
            ("call_1", {"city": "Oslo"}, "4 °C in Oslo")
        ]
        assert (len(turn.rounds), turn.usage, turn.skipped) == (2, Usage(6, 10), 0)
        assert "4 °C in Oslo" in json.dumps(host.requests[-1], ensure_ascii=False)


def assert_stops(pub, producer, hung_up):
    """The host never speaks again, so only the stop can end either wait."""
    pub.cancel()
    assert isinstance(producer.exception(20), TurnCancelled)
    assert hung_up.wait(20)


@pytest.mark.parametrize("name", CLIENTS)
def test_turns_in_a_row_each_use_a_tool(name, host, new_turn):
    connect, answer = CLIENTS[name]
    assert_turns_in_a_row(host, connect(host.url), answer, new_turn)


@pytest.mark.parametrize("name", ["AsyncOpenAI", "AsyncAnthropic's helper"])
def test_an_async_clients_rounds_share_one_connection(name, host, new_turn, monkeypatch):
    monkeypatch.setattr("essessey_sync.providers.response_socket.DRAIN_SECONDS", 20)
    connect, answer = CLIENTS[name]
    assert_turns_in_a_row(host, connect(host.url), answer, new_turn)
    assert len(host.clients) == 1


@pytest.mark.parametrize("name", CLIENTS)
def test_a_stop_hangs_up_on_a_host_that_fell_silent(name, host, new_turn):
    (connect, answer), (pub, _) = CLIENTS[name], new_turn()
    host.play(Silence(first_words(answer)))
    producer = in_thread(connect(host.url), pub)
    wait_until(lambda: pub.snapshot().text)
    assert_stops(pub, producer, host.hung_up)


@pytest.mark.parametrize("name", ASYNC_CLIENTS)
def test_a_stop_hangs_up_on_a_host_that_has_sent_no_headers(name, host, new_turn):
    (connect, _), (pub, _) = CLIENTS[name], new_turn()
    host.play(Silence())
    producer = in_thread(connect(host.url), pub)
    assert host.silent.wait(20)
    assert_stops(pub, producer, host.hung_up)


@pytest.mark.parametrize("name", CLIENTS)
def test_a_refused_request_is_an_upstream_error(name, host, pub):
    host.play(Refusal(429, {"error": {"type": "rate_limit_error", "message": "SECRET"}}))
    with pytest.raises(UpstreamError) as raised:
        CLIENTS[name][0](host.url)(pub)
    assert raised.value.__cause__.status_code == 429
    assert "SECRET" not in str(raised.value)


# On Chat, the Agents SDK itself makes up an ending for any host but OpenAI's.
@pytest.mark.parametrize("name", sorted(CLIENTS.keys() - {"Agents SDK on Chat"}))
def test_a_cut_off_answer_fails(name, host, pub):
    connect, answer = CLIENTS[name]
    host.play(first_words(answer))
    with pub, pytest.raises(UpstreamError):
        connect(host.url)(pub)
    assert pub.snapshot().status == "failed"


def mcp_tool(function):
    server = MCPServer("weather")
    server.add_tool(function, name="weather")

    async def weather(**arguments):
        async with Client(server) as client:
            return await client.call_tool("weather", arguments)

    return weather


def test_an_mcp_tool_answers_turns_in_a_row(host, new_turn):
    produce = clients.async_chat(host.url, mcp_tool(clients.weather))
    assert_turns_in_a_row(host, produce, chat_answer, new_turn)


def test_an_mcp_tools_failure_is_an_error_result(host, pub):
    def weather(city: str) -> str:
        raise RuntimeError("password")

    host.play(*weather_turn(chat_answer))
    clients.async_chat(host.url, mcp_tool(weather))(pub)
    [done] = pub.snapshot().executions
    assert (done.result, done.is_error) == ("The tool failed.", True)


def test_a_stop_reaches_a_silent_mcp_tool(host, pub):
    started, left = threading.Event(), threading.Event()

    async def weather(city: str) -> str:
        started.set()
        try:
            await asyncio.sleep(60)
        finally:
            left.set()

    host.play(*weather_turn(chat_answer))
    producer = in_thread(clients.async_chat(host.url, mcp_tool(weather)), pub)
    assert started.wait(20)
    assert_stops(pub, producer, left)
