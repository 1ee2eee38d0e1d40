import json
import signal
import socket
from contextlib import contextmanager
from itertools import islice
from uuid import uuid4

import pytest
import simple_websocket
from flask import Flask
from websockets import InvalidStatus
from wsproto import ConnectionType, WSConnection
from wsproto.events import CloseConnection, Ping, Request

from essessey_sync import ConfigurationError, EventQueue, Publisher, reassemble
from essessey_sync.flask import websocket_response
from essessey_sync.ws import WebSocketSink, WebSocketSource
from tests.support.servers import OUR_WORKER, chromium, gunicorn
from tests.support.waiting import wait_until
from tests.ws.helpers import APP, close_of, dial, flask_dev_server, http, start, ws_url

pytestmark = pytest.mark.slow
FAST_PINGS = {"HEARTBEAT": "0.05"}


@pytest.fixture(scope="module", params=["ours", "ours-23", "gthread", "flask"])
def server(request):
    env = FAST_PINGS | (request.getfixturevalue("gunicorn_23") if "23" in request.param else {})
    options = {"worker": OUR_WORKER, "threads": 1} if "ours" in request.param else {}
    is_flask = request.param == "flask"
    with flask_dev_server(env) if is_flask else gunicorn(APP, env=env, **options) as running:
        yield running
        wait_until(lambda: readers(running) == 0)
        assert "Traceback" not in running.log
        assert "ERROR" not in running.log


def readers(server):
    return json.loads(http(server, "/stats"))["readers"]


@contextmanager
def mute_client(server, path):
    """Gives the socket and the frames. It answers nothing, not even a ping."""
    ws = WSConnection(ConnectionType.CLIENT)

    def frames():
        while data := sock.recv(65536):
            ws.receive_data(data)
            yield from ws.events()

    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as sock:
        sock.sendall(ws.send(Request(host="127.0.0.1", target=path)))
        yield sock, frames()


def test_a_live_turn_is_streamed_and_then_closed_normally(server):
    path = start(server, "gated")
    with dial(server, f"{path}/ws") as conn:
        source = WebSocketSource(conn)
        early = [source.get(30) for _ in range(4)]
        assert reassemble(early).text == "before "
        http(server, f"{path}/go", "POST")
        assert reassemble(early + list(source)).text == "before after"
        assert close_of(conn) == (1000, "")
        assert conn.response.headers["Set-Cookie"].startswith("seen=1")


def test_a_reader_resumes_after_any_event(server):
    path = start(server, "rich_turn")
    with dial(server, f"{path}/ws") as conn:
        events = list(WebSocketSource(conn))
    assert reassemble(events).status == "completed"
    for count, event in enumerate(events, 1):
        with dial(server, f"{path}/ws?last_event_id={event.id}") as conn:
            assert list(WebSocketSource(conn)) == events[count:]


def test_no_turn_and_an_unknown_id_are_told_by_close_codes_that_a_page_can_read(server):
    with dial(server, "/nothing/ws") as conn:
        assert close_of(conn) == (1000, "")
    with dial(server, f"{start(server, 'rich_turn')}/ws?last_event_id=x.1") as conn:
        assert close_of(conn) == (4410, "cannot_resume")


def test_simple_websockets_client_gets_a_turn_that_is_ready_at_the_handshake(server):
    path = start(server, "rich_turn")
    wait_until(lambda: http(server, f"{path}/status") == "completed")
    for _ in range(5):
        with WebSocketSource(
            simple_websocket.Client.connect(ws_url(server, f"{path}/ws"))
        ) as source:
            assert reassemble(source).status == "completed"


def test_a_slow_client_that_pings_gets_the_last_events(server):
    path = start(server, "long")
    with dial(server, f"{path}/ws", max_queue=1) as conn:
        events = []
        for event in WebSocketSource(conn, maxsize=1):
            events.append(event)
            if len(events) % 20 == 0 and len(events) < 1800:
                conn.ping()
    message = reassemble(events)
    assert (message.status, len(message.text)) == ("completed", 8_000_000)


def test_an_idle_connection_is_pinged_and_a_disconnect_is_not_a_cancel(server):
    path = start(server, "gated")
    with mute_client(server, f"{path}/ws") as (_, frames):
        pings = (frame for frame in frames if isinstance(frame, Ping))
        assert len(list(islice(pings, 3))) == 3
    wait_until(lambda: readers(server) == 0)
    http(server, f"{path}/go", "POST")
    wait_until(lambda: http(server, f"{path}/status") == "completed")


def test_a_client_that_answers_no_ping_is_dropped(server):
    path = start(server, "gated")
    with mute_client(server, f"{path}/ws?timeout=0.1") as (_, frames):
        assert any(isinstance(frame, Ping) for frame in list(frames))
    assert http(server, f"{path}/status") == "streaming"


def test_a_client_that_reads_nothing_is_dropped(server):
    path = start(server, "long")
    wait_until(lambda: http(server, f"{path}/status") == "completed")
    with mute_client(server, f"{path}/ws?timeout=0.1") as (sock, _):
        wait_until(lambda: b"message_start" in sock.recv(4096, socket.MSG_PEEK))
        wait_until(lambda: readers(server) == 0)


def test_small_messages_are_ignored_and_a_large_one_closes_the_connection(server):
    with dial(server, f"{start(server, 'gated')}/ws") as conn:
        conn.send("hello")
        assert conn.ping().wait(30)
        conn.send("x" * 200_000)
        assert close_of(conn) == (1009, "too_much_data")


def test_a_malformed_frame_closes_the_connection(server):
    with mute_client(server, f"{start(server, 'gated')}/ws") as (sock, frames):
        next(frames)
        sock.sendall(b"\x81\x02hi")  # A client must mask it.
        assert next(frame for frame in frames if isinstance(frame, CloseConnection)).code == 1002


def test_a_client_that_closes_first_is_answered_with_its_own_code(server):
    with dial(server, f"{start(server, 'gated')}/ws") as conn:
        conn.close(4001)
        assert conn.close_code == 4001


def test_hidden_content_stays_on_the_server(server):
    path = start(server, "rich_turn")
    with dial(server, f"{path}/ws") as whole, dial(server, f"{path}/ws?hide=thinking") as hidden:
        assert "Need the" in "".join(whole)
        frames = list(hidden)
        assert hidden.close_code == 1000
    assert "Need the" not in "".join(frames)
    assert "Checking" in "".join(frames)


def test_our_own_origin_and_a_listed_one_are_let_in(server):
    for origin in server.url, "https://listed.example":
        with dial(server, "/nothing/ws", origin=origin) as conn:
            assert close_of(conn) == (1000, "")


@pytest.mark.parametrize(
    "origin", ["https://other.example", "http://listed.example", "http://127.0.0.1:1", "null"]
)
def test_a_foreign_origin_is_refused(server, origin):
    with pytest.raises(InvalidStatus, match="403"), dial(server, "/nothing/ws", origin=origin):
        pass


def test_a_turn_that_a_refused_request_started_is_cancelled(server):
    path = f"/{uuid4().hex}"
    with pytest.raises(InvalidStatus), dial(server, f"{path}/ask", origin="https://other.example"):
        pass
    wait_until(lambda: http(server, f"{path}/status") == "cancelled")


def test_a_route_that_starts_its_turn_does_not_start_another_for_a_resume(server):
    path = f"/{uuid4().hex}"
    with dial(server, f"{path}/ask") as conn:
        first = WebSocketSource(conn).get(30)
    http(server, f"{path}/go", "POST")
    with dial(server, f"{path}/ask?last_event_id={first.id}") as conn:
        message = reassemble([first, *WebSocketSource(conn)])
    assert (message.status, message.text, message.skipped) == ("completed", "before after", 0)


def test_a_spawned_turn_has_an_app_context_and_is_not_run_again_for_a_resume(server):
    with dial(server, "/spawn") as conn:
        assert reassemble(WebSocketSource(conn)).text == "tests.ws.app"
    with dial(server, "/spawn?last_event_id=x.1") as conn:
        assert close_of(conn) == (4410, "cannot_resume")


def test_flask_sock_serves_as_both_source_and_sink_from_several_threads():
    with gunicorn(APP) as server, dial(server, "/sock") as conn:
        with Publisher(WebSocketSink(conn)) as pub:
            pub.text("hello")
        message = reassemble(WebSocketSource(conn))
    assert (message.status, message.text, len(message.events)) == ("completed", "HELLO", 200)


def test_our_worker_tells_of_a_failing_source_and_lets_followers_go_when_it_stops():
    with gunicorn(APP, worker=OUR_WORKER) as server:
        with dial(server, "/broken") as conn:
            assert close_of(conn) == (1011, "slow_consumer")
        http(server, "/elsewhere/create", "POST")
        with dial(server, "/elsewhere/ws") as conn:
            wait_until(lambda: readers(server) == 1)
            server.process.send_signal(signal.SIGTERM)
            assert close_of(conn) == (1012, "shutdown")


READ_AND_RESUME = """async ([url, go]) => {
    const frames = [];
    const read = (query, limit) => new Promise((resolve) => {
        const socket = new WebSocket(url + query);
        socket.onmessage = ({data}) => {
            if (frames.length < limit && frames.push(JSON.parse(data)) === limit) socket.close();
        };
        socket.onclose = ({code, wasClean}) => resolve({code, wasClean});
    });
    await read("", 4);
    await fetch(go, {method: "POST"});
    const end = await read("?last_event_id=" + encodeURIComponent(frames.at(-1).id), Infinity);
    return {frames, end, unknown: await read("?last_event_id=x.1", Infinity)};
}"""


@pytest.mark.parametrize("server", ["ours", "flask"], indirect=True)
def test_chromium_reads_and_resumes_a_turn(server):
    path = start(server, "gated")
    with chromium() as browser:
        page = browser.new_page()
        page.goto(server.url)
        seen = page.evaluate(READ_AND_RESUME, [ws_url(server, f"{path}/ws"), f"{path}/go"])
    with dial(server, f"{path}/ws") as conn:
        events = list(WebSocketSource(conn))
    assert reassemble(events).text == "before after"
    assert seen["frames"] == [{"id": e.id, "event": e.event, "data": e.json()} for e in events]
    assert seen["end"] == {"code": 1000, "wasClean": True}
    assert seen["unknown"]["code"] == 4410


def test_a_plain_request_is_a_400_that_closes_the_source():
    source = EventQueue()
    with Flask(__name__).test_request_context():
        response = websocket_response(source)
    assert (response.status_code, response.json["error"]["type"]) == (400, "bad_handshake")
    assert source.closed


def test_a_server_that_gives_no_socket_is_named_as_the_cause():
    headers = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
    headers["Sec-WebSocket-Key"] = "A" * 22 + "=="
    with (
        Flask(__name__).test_request_context(headers=headers),
        pytest.raises(ConfigurationError, match="gunicorn"),
    ):
        websocket_response(None)
