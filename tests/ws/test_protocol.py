"""The protocol by itself, with wsproto as the client and numbers for a clock."""

import math
import random

import pytest
from wsproto.connection import Connection, ConnectionType
from wsproto.events import BytesMessage, CloseConnection, Ping, Pong, TextMessage

from essessey_sync.ws import handshake
from essessey_sync.ws.frames import TEXT, frame
from essessey_sync.ws.protocol import Close, Limits, ServerProtocol, State

REQUEST = {
    "REQUEST_METHOD": "GET",
    "HTTP_UPGRADE": "WebSocket",
    "HTTP_CONNECTION": "keep-alive, Upgrade",
    "HTTP_SEC_WEBSOCKET_VERSION": "13",
    "HTTP_SEC_WEBSOCKET_KEY": "dGhlIHNhbXBsZSBub25jZQ==",
}
MASK = bytes(4)


@pytest.fixture
def client():
    return Connection(ConnectionType.CLIENT)


@pytest.fixture
def server():
    return ServerProtocol(Limits(heartbeat=15, timeout=60, max_client_bytes=10**6), now=0)


def heard(client, data):
    client.receive_data(data)
    return list(client.events())


def test_the_key_is_answered_as_in_the_rfc_and_headers_about_a_body_are_dropped():
    headers = [("Content-Length", "0"), ("Set-Cookie", "a=1")]
    response = handshake.acceptance(handshake.client_key(REQUEST), headers)
    assert response.endswith(b": s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\nSet-Cookie: a=1\r\n\r\n")


@pytest.mark.parametrize("name", REQUEST)
def test_a_handshake_with_one_wrong_part_is_refused(name):
    with pytest.raises(handshake.BadHandshake):
        handshake.client_key(REQUEST | {name: "8"})


@pytest.mark.parametrize("size", [0, 125, 126, 65_535, 65_536])
def test_a_frame_of_each_form_of_length_is_read_back(client, size):
    assert heard(client, frame(TEXT, b"x" * size)) == [TextMessage("x" * size)]


@pytest.mark.parametrize("seed", range(20))
def test_pings_among_messages_are_answered_however_the_bytes_are_split(client, server, seed):
    rng, sent, pongs = random.Random(seed), b"", []
    for _ in range(20):
        size = rng.choice([0, 1, 125, 126, 300, 70_000 * (rng.random() < 0.1)])
        sent += client.send(BytesMessage(rng.randbytes(size), message_finished=rng.random() < 0.5))
        pongs.append(Pong(rng.randbytes(rng.choice([0, 7, 125]))))
        sent += client.send(Ping(pongs[-1].payload))
    replies = b""
    while sent:
        cut = rng.choice([1, 2, 5, 200, 5000])
        replies, sent = replies + server.receive(sent[:cut], 0), sent[cut:]
    assert heard(client, replies) == pongs


@pytest.mark.parametrize(
    "data",
    [
        b"\x81\x00",
        b"\xc1\x80" + MASK,
        b"\x83\x80" + MASK,
        b"\x09\x80" + MASK,
        b"\x89\xfe",
        b"\x80\x80" + MASK,
        b"\x01\x80" + MASK + b"\x81\x80" + MASK,
        b"\x88\x81" + MASK + b"\x03",
        b"\x88\x82" + MASK + (1005).to_bytes(2),
    ],
    ids=[
        "unmasked",
        "reserved-bit",
        "unknown-opcode",
        "split-ping",
        "long-ping",
        "stray-continuation",
        "message-in-a-message",
        "half-a-code",
        "forbidden-code",
    ],
)
def test_a_frame_that_breaks_a_rule_closes_the_connection_once(client, server, data):
    assert heard(client, server.receive(data, 0)) == [CloseConnection(1002, "bad_frame")]
    assert (server.state, server.receive(data, 0), server.due) == (State.CLOSED, b"", math.inf)


def test_our_close_waits_for_the_first_pong_and_then_for_the_clients_close(client, server):
    assert heard(client, server.tick(0)) == [Ping()]
    assert server.finish(Close(1012, "shutdown"), 0) == b""
    [close] = heard(client, server.receive(client.send(Pong()), 1))
    assert (close, server.state, server.due) == (
        CloseConnection(1012, "shutdown"),
        State.CLOSING,
        61,
    )
    assert server.receive(client.send(close.response()), 2) == b""
    assert server.state is State.CLOSED


def test_a_client_is_given_up_a_timeout_after_the_first_ping_that_it_ignores(client, server):
    server.tick(0)
    server.receive(client.send(Pong()), 1)
    pings = []
    while server.state is State.OPEN:
        now = server.due
        pings += [now] if server.tick(now) else []
    assert (pings, now) == ([16, 31, 46, 61], 76)


def test_a_clients_allowance_starts_anew_with_each_ping(client):
    server = ServerProtocol(Limits(15, 60, max_client_bytes=256), now=0)
    for _ in range(3):
        server.tick(server.due)
        assert server.receive(client.send(TextMessage("x" * 200)), 0) == b""
    reply = server.receive(client.send(TextMessage("x" * 200)), 0)
    assert heard(client, reply) == [CloseConnection(1009, "too_much_data")]
