"""The pump by itself, on loopback sockets and logs that the tests write."""

import errno
import os
import select
import selectors
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from essessey_sync import Event
from essessey_sync.gunicorn.pump import Pump
from essessey_sync.gunicorn.reader_socket import ReaderSocket
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.settings import Settings
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.sse.response import HEARTBEAT
from tests.support.waiting import wait_until

END = Event("", b"end")


def raw(event):
    return event.data


@pytest.fixture(scope="module")
def pump():
    pump = Pump()
    yield pump
    pump._check_interval = 3600  # Its thread outlasts these tests.


@pytest.fixture
def log():
    return TurnLog("turn")


@pytest.fixture
def connect(pump, log):
    """Makes a reader of `log`. Returns its client's socket."""
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))

        def make(position=0, encode=raw, *, shared=False, **settings):
            client = stack.enter_context(socket.create_connection(listener.getsockname(), 20))
            server = stack.enter_context(listener.accept()[0])
            server.setblocking(False)
            cursor = Cursor(log, position, Settings(**settings), lambda *_: None)
            fd = os.dup(server.fileno()) if shared else server.detach()
            pump.add(ReaderSocket(fd, False, cursor, log, encode))
            return client

        yield make
    wait_until(lambda: pump.size == 0)


def rest(client):
    """Return all but the heartbeats, which would keep the socket from timing out."""
    chunks, deadline = [], time.monotonic() + 20
    while chunk := client.recv(65536):
        assert time.monotonic() < deadline
        chunks.append(chunk)
    return b"".join(chunks).replace(HEARTBEAT, b"")


def test_a_reader_who_is_ahead_of_the_log_gets_heartbeats_while_others_get_events(connect, log):
    connect(heartbeat=0.2)
    ahead = connect(10**9, heartbeat=0.2)
    assert ahead.recv(len(HEARTBEAT)) == HEARTBEAT

    def hears():
        log.append(Event("", b"x"))
        return select.select([ahead], [], [], 0)[0]

    wait_until(hears, interval=0.001)


def test_events_that_encode_to_nothing_do_not_hold_back_heartbeats(connect, log):
    client = connect(heartbeat=0.05)
    assert client.recv(len(HEARTBEAT)) == HEARTBEAT
    wait_until(lambda: log.append(Event("", b"")) or select.select([client], [], [], 0)[0])
    log.extend([Event("", b"")] * 50_000 + [END], final=True)
    assert rest(client) == b"end"


def test_a_reader_too_slow_to_wake_the_selector_is_not_taken_for_stalled(
    pump, connect, log, monkeypatch
):
    # The kernel reports room only once a third of its buffer is free, and that can be megabytes.
    select_all = pump._selector.select
    monkeypatch.setattr(
        pump._selector,
        "select",
        lambda timeout: [each for each in select_all(timeout) if each[1] & selectors.EVENT_READ],
    )
    log.extend([Event("", b"x" * 1000)] * 2000 + [END], final=True)
    client = connect(stall_timeout=2, heartbeat=0.02)
    assert len(rest(client)) == 2_000_003


def test_an_encoder_that_fails_ends_every_reader_at_that_event(connect, log, caplog):
    clients = [connect(encode=lambda event: event.data.decode().encode()) for _ in range(3)]
    log.extend([Event("", b"a"), Event("", b"\xff"), END], final=True)
    assert [rest(client) for client in clients] == [b"a"] * 3
    assert "could not be encoded" in caplog.text


def test_the_end_arrives_though_a_forked_child_has_the_descriptor(connect, log):
    client = connect(shared=True)
    log.extend([END], final=True)
    assert rest(client) == b"end"


def test_a_client_that_is_still_sending_at_the_end_is_not_reset(connect, log):
    log.extend([END], final=True)
    client = connect()
    assert rest(client) == b"end"
    client.sendall(b"x" * 8_000_000)


def test_a_producer_leaves_a_large_audience_to_the_pump(pump, connect, log):
    threads = set()

    def encode(event):
        threads.add(threading.current_thread())
        return event.data

    clients = [connect(encode=encode) for _ in range(100)]
    log.append(Event("", b"a"))
    for client in clients:
        while not client.recv(100).endswith(b"a"):
            pass
    threads.clear()  # Until now, some had yet to join.
    wait_until(lambda: not pump._pacer.is_busy())
    log.extend([END], final=True)
    assert {rest(client) for client in clients} == {b"end"}
    assert threading.current_thread() not in threads


def test_what_a_resuming_reader_skips_is_never_encoded(connect, log):
    seen = []
    log.extend([Event("", b"a")] * 5000, final=False)
    client = connect(5000, lambda event: seen.append(event) or event.data)
    log.extend([END], final=True)
    assert (rest(client), seen) == (b"end", [END])


def test_a_large_audience_shares_the_encoding_of_a_live_event(pump, connect, log):
    seen = []

    def encode(event):
        seen.append(event)
        return event.data

    clients = [connect(encode=encode) for _ in range(50)]
    wait_until(lambda: len(pump._joined) == 50)
    log.extend([END], final=True)
    assert {rest(client) for client in clients} == {b"end"}
    assert len(seen) <= 2


def test_a_connection_that_the_selector_refuses_is_closed(pump, connect, log, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "too many watches")

    with monkeypatch.context() as patch:
        patch.setattr(pump._selector, "register", refuse)
        assert rest(connect()) == b""
    client = connect()
    log.extend([END], final=True)
    assert rest(client) == b"end"
