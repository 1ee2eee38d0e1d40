"""The real SDKs against a host on loopback."""

import anthropic
import httpx
import openai
import pytest
import requests
from google import genai

from essessey_sync import TurnCancelled
from essessey_sync.providers import relay, response_socket
from tests.providers.hosts import DONE, QUESTION, candidate, chunk, message, sse, text_block
from tests.providers.loopback import Silence
from tests.support.waiting import in_thread, wait_until


def ask_openai(host):
    create = openai.OpenAI(api_key="k", base_url=host.url).chat.completions.create
    return lambda: create(model="m", messages=QUESTION, stream=True)


def ask_with_requests(host):
    return lambda: requests.post(host.url, json={}, stream=True, timeout=60)


def ask_anthropic(host):
    stream = anthropic.Anthropic(api_key="k", base_url=host.url).messages.stream
    return lambda: stream(model="m", messages=QUESTION, max_tokens=9)


@pytest.mark.parametrize(
    ("ask", "frames"),
    [
        (ask_openai, [chunk(content="Hi")]),
        (ask_with_requests, [chunk(content="Hi")]),
        (ask_anthropic, message(text_block("Hi"))[:3]),
    ],
)
def test_a_cancel_frees_a_producer_that_waits_on_a_silent_host(host, pub, ask, frames):
    host.play(Silence(sse(*frames)))
    producer = in_thread(relay, pub, ask(host)())
    wait_until(lambda: pub.snapshot().text)
    pub.cancel()
    assert isinstance(producer.exception(20), TurnCancelled)
    assert host.hung_up.wait(20)


def test_a_cancel_hangs_up_on_gemini_at_its_next_chunk(host, pub):
    host.play(Silence(sse(candidate({"text": "Hi"}), candidate({"text": "!"}))))
    client = genai.Client(api_key="k", http_options={"base_url": host.url})

    def stopped_midway():
        for each in client.models.generate_content_stream(model="m", contents="Hi"):
            yield each
            pub.cancel()

    with pytest.raises(TurnCancelled):
        relay(pub, stopped_midway())
    assert host.hung_up.wait(20)


@pytest.mark.parametrize("client", ["requests", "httpx"])
def test_a_plain_http_clients_response_is_read_as_it_arrives(host, pub, client):
    host.play(Silence(sse(chunk(content="Hi"), DONE)))
    if client == "requests":
        upstream = requests.post(host.url, json={}, stream=True, timeout=20)
    else:
        upstream = httpx.stream("POST", host.url, json={}, timeout=20)
    assert relay(pub, upstream).text == "Hi"
    assert host.hung_up.wait(20)


def test_a_host_that_stays_open_after_its_end_marker_does_not_hold_the_round(host, pub):
    host.play(Silence(sse(chunk(content="Hi"), DONE)))
    assert in_thread(relay, pub, ask_openai(host)()).result(20).text == "Hi"
    assert host.hung_up.wait(20)


def test_rounds_share_one_connection_which_a_late_interrupt_leaves_alone(host, pub, monkeypatch):
    monkeypatch.setattr(response_socket, "DRAIN_SECONDS", 20)
    host.play(*[sse(chunk(content="Hi"), DONE)] * 3)
    ask = ask_openai(host)
    relay(pub, ask())
    response = ask().response
    with response_socket.ResponseSocket(response) as watched:
        response.read()
        watched.interrupt()
    relay(pub, ask())
    assert len(host.clients) == 1
