"""Streams that the worker cannot take over."""

import json
import socket

import pytest

from essessey_sync import ConfigurationError, Hub, reassemble
from tests.apps.scripts import counted
from tests.support.site import read_until_text, records, request, stats, stream
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

WRAPPED = "tests.apps.wrapped:wsgi_counter()"


def cause(response):
    return response.status, json.load(response)["error"]["type"]


@pytest.mark.parametrize("app", [WRAPPED, "tests.gunicorn.apps:lazy_counter()"])
def test_wrapped_streams_leave_the_request_thread_free_up_to_a_limit(serve, tmp_path, app):
    with serve("--worker-connections", "20", app=app) as site:
        readers = [stream(site, "POST", "/turn/a?gate=g")]
        threads = stats(site)["threads"]
        readers += [stream(site, "GET", "/turn/a") for _ in range(19)]
        refused = request(site, "GET", "/turn/a")
        assert cause(refused) == (503, "too_many_readers")
        assert refused.headers.get_all("Content-Type") == ["application/json"]
        assert refused.headers["Access-Control-Allow-Origin"] == "*"
        told_to_wait = stream(site, "GET", "/turn/a", headers={"Accept": "text/event-stream"})
        assert (list(told_to_wait), told_to_wait.retry >= 2) == ([], True)

        readers.append(stream(site, "POST", "/turn/b?gate=g"))  # A start is never refused.
        assert stats(site).items() >= {"readers": 21, "taken_over": 0}.items()
        (tmp_path / "g").touch()
        assert {reassemble(list(reader)).text for reader in readers} == {counted(2)}
        wait_until(lambda: stats(site)["threads"] < threads)
        assert reassemble(stream(site, "GET", "/turn/a")).text == counted(2)
        assert "Traceback" not in site.log


def test_a_spawn_past_the_limit_is_refused_before_its_producer_runs(serve, tmp_path):
    app = "tests.gunicorn.apps:with_plain_sources()"
    with serve("--worker-connections", "5", app=app) as site:
        sources = [stream(site, "POST", "/spawn?gate=g") for _ in range(5)]
        heads = list(map(read_until_text, sources))
        assert cause(request(site, "POST", "/spawn")) == (503, "too_many_readers")
        assert reassemble(stream(site, "POST", "/turn/a?count=2")).text == counted(2)
        (tmp_path / "g").touch()
        for head, source in zip(heads, sources, strict=True):
            assert reassemble([*head, *source]).text == counted(2)
        assert len(records(tmp_path, "started")) == 6


@pytest.mark.parametrize("names", [[int], ["Timer"], 5])
def test_trusted_wrappers_must_be_dotted_names(names):
    with pytest.raises(ConfigurationError, match="trusted_wrappers"):
        Hub(trusted_wrappers=names)


def test_a_stalled_reader_gives_its_thread_back(serve):
    with serve(app=WRAPPED, stall_timeout=0.5) as site, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        stalled.connect(("127.0.0.1", site.port))
        stalled.sendall(b"POST /turn/a?count=3000&pad=4000 HTTP/1.0\r\n\r\n")
        stalled.recv(1, socket.MSG_PEEK)
        wait_until(lambda: stats(site)["readers"] == 0)
        assert "Traceback" not in site.log
