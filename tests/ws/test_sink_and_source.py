import queue
import threading
from contextlib import contextmanager

import pytest
import simple_websocket
from websockets.asyncio.connection import Connection as AsyncConnection
from websockets.sync.client import connect
from websockets.sync.server import serve

from essessey_sync import Event, TransportError, pipe, reassemble
from essessey_sync.ws import WebSocketSink, WebSocketSource
from tests.support.turns import published, rich_turn
from tests.support.waiting import in_thread, wait_until

pytestmark = pytest.mark.slow
EVENTS = published(rich_turn)


@pytest.fixture(params=["websockets", "simple-websocket"])
def talk_to(request):
    """A client of a server that runs `handler(conn)`, and then stays until the client leaves."""

    @contextmanager
    def talk_to(handler):
        def run(conn):
            conn.recv()  # simple-websocket would sit on frames that came with the handshake.
            handler(conn)
            with pytest.raises(Exception, match=r"received|sent|no close"):
                conn.recv()

        with serve(run, "127.0.0.1", 0) as server:
            in_thread(server.serve_forever)
            url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}/"
            if request.param == "websockets":
                with connect(url, proxy=None) as conn:
                    conn.send("ready")
                    yield conn
            else:
                conn = simple_websocket.Client.connect(url)
                conn.send("ready")
                with WebSocketSource(conn):
                    yield conn

    return talk_to


def test_each_source_reads_one_turn_and_leaves_the_next_unread(talk_to):
    second = published(rich_turn)
    with talk_to(lambda conn: pipe(EVENTS + second, WebSocketSink(conn))) as conn:
        assert list(WebSocketSource(conn)) == EVENTS
        assert list(WebSocketSource(conn)) == second


def test_a_client_can_be_the_sink(talk_to):
    heard = queue.Queue()
    with talk_to(lambda conn: heard.put(list(WebSocketSource(conn)))) as conn:
        pipe(EVENTS, WebSocketSink(conn))
        assert heard.get(timeout=20) == EVENTS


@pytest.mark.parametrize(("code", "error"), [(1000, None), (1012, "transport_error")])
def test_a_close_in_mid_turn_is_a_truncated_turn_with_a_resume_point(talk_to, code, error):
    def cut_off(conn):
        pipe(EVENTS[:4], WebSocketSink(conn))
        conn.close(code)

    with talk_to(cut_off) as conn:
        source = WebSocketSource(conn)
        message = reassemble(source)
    assert (message.status, message.thinking) == ("truncated", "Need the ")
    assert (message.error and message.error.type) == error
    assert source.last_event_id == EVENTS[3].id


def test_a_stray_frame_is_an_error_after_the_events_before_it(talk_to):
    with talk_to(lambda conn: (WebSocketSink(conn).emit(EVENTS[0]), conn.send("hi"))) as conn:
        source = WebSocketSource(conn)
        assert next(source) == EVENTS[0]
        with pytest.raises(TransportError, match="Expected a WebSocket frame"):
            next(source)


def test_a_quiet_source_times_out_and_closing_wakes_its_reader_and_ends_its_thread(talk_to):
    with talk_to(lambda conn: None) as conn:
        before = set(threading.enumerate())
        source = WebSocketSource(conn)
        with pytest.raises(TimeoutError):
            source.get(0.01)
        [thread] = [t for t in set(threading.enumerate()) - before if t.name == "essessey-ws"]
        reading = in_thread(list, source)
        source.close()
        assert reading.result(20) == []
        wait_until(lambda: not thread.is_alive())


def test_a_function_will_do_as_a_way_to_receive():
    frames = iter(['{"event": "ping", "data": {}}', None])
    assert list(WebSocketSource(frames.__next__)) == [Event("ping", b"{}")]


@pytest.mark.parametrize("kind", [WebSocketSink, WebSocketSource])
def test_an_async_connection_or_a_url_is_refused(kind):
    with pytest.raises(TypeError, match="async"):
        kind(AsyncConnection.__new__(AsyncConnection))
    with pytest.raises(TypeError, match="not str"):
        kind("ws://127.0.0.1")
