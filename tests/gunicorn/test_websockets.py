"""WebSockets on the pump. tests/ws runs the protocol against it too."""

from contextlib import ExitStack

import pytest
from websockets import InvalidStatus

from essessey_sync import Hub, reassemble
from essessey_sync.ws import WebSocketSource
from tests.apps.scripts import counted
from tests.support.site import APPS, message, request, stats, stream
from tests.support.waiting import wait_until
from tests.ws.helpers import close_of, dial

pytestmark = pytest.mark.slow

newest_only = pytest.mark.parametrize("serve", ["newest"], indirect=True)


@pytest.mark.parametrize("app", APPS.values(), ids=APPS)
def test_one_thread_holds_many_websockets_beside_event_streams(serve, tmp_path, app):
    with serve("--access-logfile", "-", app=app) as site, ExitStack() as stack:
        source = stream(site, "POST", "/turn/a?gate=g&count=50")
        threads = stats(site)["threads"]
        conns = [stack.enter_context(dial(site, "/ws/a")) for _ in range(40)]
        assert stats(site).items() >= {"threads": threads, "taken_over": 41}.items()
        (tmp_path / "g").touch()
        events = list(source)
        assert reassemble(events).text == counted(50)
        for conn in conns:
            assert list(WebSocketSource(conn)) == events
            assert close_of(conn) == (1000, "")
        assert stats(site)["readers"] == 0
        assert site.log.count('"GET /ws/a HTTP/1.1" 101') == 40
        assert not any(word in site.log for word in ("ERROR", "WARNING", "Traceback"))


@newest_only
def test_a_wrapper_of_the_body_does_not_keep_a_websocket_on_a_thread(serve):
    with serve(app="tests.gunicorn.apps:lazy_counter()") as site:
        stream(site, "POST", "/turn/a?gate=g").close()
        with dial(site, "/ws/a"):
            assert stats(site)["taken_over"] == 1


@newest_only
def test_djangos_response_checks_the_origin_sets_cookies_and_hides(serve):
    with serve(app=APPS["django"], hide=["thinking"]) as site:
        assert message(site, "POST", "/turn/a").status == "completed"
        with dial(site, "/ws/a", origin=site.url) as conn:
            assert conn.response.headers["Set-Cookie"].startswith("seen=1")
            assert "Need the" not in (frames := "".join(conn))
            assert "Paris" in frames
        with dial(site, "/ws/a?hide=tool_input") as conn:
            assert "Need the" in "".join(conn)
        with dial(site, "/ws/none") as conn:
            assert close_of(conn) == (1000, "")
        with pytest.raises(InvalidStatus, match="403"), dial(site, "/ws/a", origin="null"):
            pass
        assert request(site, "GET", "/ws/a").status == 400


@newest_only
def test_a_watch_gets_each_new_turn_and_is_told_to_reconnect_when_the_worker_stops(serve):
    with serve() as site, dial(site, "/ws") as conn:
        assert stats(site)["taken_over"] == 1
        for id in "ab":
            message(site, "POST", f"/turn/{id}?count=1")
            while '"message_stop"' not in conn.recv(30):
                pass
        site.process.terminate()
        assert close_of(conn) == (1012, "shutdown")


@newest_only
def test_a_turn_that_will_be_recovered_closes_with_a_code_to_reconnect(serve, tmp_path):
    store = f"sqlite:///{tmp_path}/turns.db"
    hub = Hub(store, producer=lambda pub, turn: wait_until(lambda: pub.cancelled))
    hub.start(stream_id="a", owner=1)
    with serve(store=store) as site, dial(site, "/ws/a") as conn:
        hub.close(0)
        while '"recovering":true' not in conn.recv(30):
            pass
        assert close_of(conn) == (1012, "shutdown")


@newest_only
def test_websockets_past_the_descriptor_limit_are_told_to_try_later(serve):
    site = serve(max_readers=1000)
    site.command = ["sh", "-c", 'ulimit -n 64 && exec "$@"', "sh", *site.command]
    with site, ExitStack() as stack:
        stack.enter_context(stream(site, "POST", "/turn/a?gate=g"))
        conns = [stack.enter_context(dial(site, "/ws/a")) for _ in range(40)]
        assert close_of(conns[-1]) == (1013, "too_many_readers")
        assert 25 < stats(site)["taken_over"] <= 32
        assert request(site, "DELETE", "/turn/a").status == 204
        assert reassemble(WebSocketSource(conns[0])).status == "cancelled"
        assert "Traceback" not in site.log
