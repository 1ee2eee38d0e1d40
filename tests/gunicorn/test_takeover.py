"""Which streams the worker takes over, and how it holds them."""

import http.client
import re
import socket
import ssl
import subprocess

import pytest
from websockets.sync.client import connect

from essessey_sync import reassemble
from essessey_sync.sse import SSESource
from essessey_sync.ws import WebSocketSource
from tests.apps.scripts import counted
from tests.support.servers import nginx, program
from tests.support.site import APPS, message, read_until_text, records, request, stats, stream
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

EXPLAINED = "Streams are each holding a thread"
COUNTING = "tests.apps.wrapped.Counting"


@pytest.mark.parametrize("app", APPS.values(), ids=APPS)
def test_one_thread_holds_hundreds_of_streams_and_logs_each_request(serve, tmp_path, app):
    with serve("--access-logfile", "-", app=app) as site:
        readers = [stream(site, "POST", "/turn/a?gate=g&count=500")]
        threads = stats(site)["threads"]
        readers += [stream(site, "GET", "/turn/a") for _ in range(300)]
        assert stats(site).items() >= {"threads": threads, "taken_over": 301}.items()
        for reader in readers[200:]:
            reader.close()
        wait_until(lambda: stats(site)["readers"] == 200)
        (tmp_path / "g").touch()
        assert {reassemble(list(reader)).text for reader in readers[:200]} == {counted(500)}
        wait_until(lambda: stats(site)["readers"] == 0)
        assert site.log.count('"GET /turn/a HTTP/1.1" 200') == 300
        assert not any(word in site.log for word in ("ERROR", "WARNING", "Traceback"))


def test_turns_that_pause_on_a_busy_worker_go_on_once_it_is_quiet(serve, tmp_path):
    with serve(heartbeat=600) as site:
        busy = [stream(site, "POST", f"/turn/{n}?count=200&delay=0.005") for n in range(30)]
        paused = [stream(site, "POST", f"/turn/{id}?gate={id}") for id in "abc"]
        assert {reassemble(source).text for source in busy} == {counted(200)}
        for id, source in zip("abc", paused, strict=True):
            (tmp_path / id).touch()
            assert reassemble(source).text == counted(2)


def test_a_stream_is_taken_over_behind_nginx(serve, tmp_path):
    with serve() as site, nginx(site) as proxy:
        source = stream(proxy, "POST", "/turn/a?gate=g")
        head = read_until_text(source)
        assert stats(proxy)["taken_over"] == 1
        (tmp_path / "g").touch()
        assert reassemble([*head, *source]).text == counted(2)


def test_a_request_body_that_the_view_ignores_does_not_cost_the_end_of_the_stream(serve):
    with serve() as site:
        connection = http.client.HTTPConnection("127.0.0.1", site.port, timeout=30)
        connection.request("POST", "/turn/a?count=2000", body=b"x" * 50_000)
        assert reassemble(SSESource(connection.getresponse().read())).text == counted(2000)


def test_a_stalled_reader_delays_nobody_is_dropped_and_can_resume(serve, tmp_path):
    with serve(stall_timeout=1) as site, socket.socket() as stalled:
        stream(site, "POST", "/turn/a?gate=g&count=4000&pad=4000").close()
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        stalled.connect(("127.0.0.1", site.port))
        stalled.sendall(b"GET /turn/a HTTP/1.0\r\n\r\n")
        stalled.recv(1, socket.MSG_PEEK)
        (tmp_path / "g").touch()
        wait_until(lambda: records(tmp_path, "finished"))
        wait_until(lambda: stats(site)["readers"] == 0)
        with stalled.makefile("rb") as file:
            head = list(SSESource(file.read().partition(b"\r\n\r\n")[2]))
        assert reassemble(head).status == "truncated"
        whole = reassemble([*head, *stream(site, "GET", "/turn/a", after=head[-1].id)])
        assert whole == message(site, "GET", "/turn/a")
        assert whole.text.replace(".", "") == counted(4000)


def test_connections_are_capped_below_the_descriptor_limit(serve, tmp_path):
    site = serve()
    site.command = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *site.command]
    with site:
        stream(site, "POST", "/turn/a?gate=g").close()
        responses = [request(site, "GET", "/turn/a") for _ in range(150)]
        held = [response for response in responses if response.status == 200]
        assert {response.status for response in responses} == {200, 503}
        assert 50 < len(held) <= 64
        (tmp_path / "g").touch()
        assert {reassemble(SSESource(response)).text for response in held} == {counted(2)}
        assert "Traceback" not in site.log


@pytest.mark.parametrize("serve", ["newest"], indirect=True)
def test_a_stream_that_can_get_no_descriptor_stays_on_its_thread(serve):
    with serve(app="tests.gunicorn.apps:hoarding()") as site:
        assert message(site, "POST", "/turn/a?count=3").text == counted(3)
        assert "descriptor" in site.log
        assert "Traceback" not in site.log


@pytest.mark.parametrize(
    "setup",
    [
        {"app": "tests.apps.wrapped:wsgi_redactor()"},
        {"app": "tests.apps.wrapped:flask_redactor()"},
        {"app": APPS["django"], "env": {"MORE_MIDDLEWARE": "tests.apps.wrapped.django_redactor"}},
        {"app": "tests.gunicorn.apps:lazy_redactor()"},
        {"app": "tests.apps.wrapped:counted_redactor()", "trusted_wrappers": [COUNTING]},
    ],
    ids=["wsgi", "flask", "django", "lazy", "under-a-trusted-one"],
)
def test_a_middleware_that_changes_the_body_is_never_bypassed(serve, setup):
    with serve(**setup) as site:
        assert [message(site, "POST", "/turn/a?count=2").text for _ in "ab"] == ["* 1 "] * 2
        assert site.log.count(EXPLAINED) == 1
        assert re.search("builtins.map wraps the body|lazily calls the view", site.log)


@pytest.mark.parametrize("framework", APPS)
def test_streams_under_sentry_and_opentelemetry_are_taken_over(serve, tmp_path, framework):
    with serve(app=f"tests.apps.wrapped:observed('{framework}')") as site:
        source = stream(site, "POST", "/turn/a?gate=g")
        assert stats(site)["taken_over"] == 1
        assert records(tmp_path, "wrappers")[0] == ["sentry_sdk.integrations.wsgi"]
        assert sum(name.startswith("POST") for (name,) in records(tmp_path, "spans")) == 2
        (tmp_path / "g").touch()
        assert reassemble(source).text == counted(2)
        assert "Traceback" not in site.log


@pytest.mark.parametrize("serve", ["newest"], indirect=True)
@pytest.mark.parametrize("framework", APPS)
def test_streams_under_new_relic_and_structlog_are_taken_over(serve, tmp_path, framework):
    env = {"MORE_MIDDLEWARE": "django_structlog.middlewares.RequestMiddleware"}
    with serve(app=f"tests.apps.wrapped:under_new_relic('{framework}')", env=env) as site:
        source = stream(site, "POST", "/turn/a?gate=g")
        assert stats(site)["taken_over"] == 1
        wrappers = ["_WSGIApplicationIterable", "_WSGIApplicationMiddleware"]
        assert records(tmp_path, "wrappers")[0] == wrappers
        (tmp_path / "g").touch()
        assert reassemble(source).text == counted(2)
        assert "Traceback" not in site.log


@pytest.mark.parametrize("serve", ["newest"], indirect=True)
@pytest.mark.parametrize(
    "setup",
    [
        {"app": "tests.apps.wrapped:wsgi_counter()"},
        {"app": "tests.apps.wrapped:flask_counter()"},
        {"app": APPS["django"], "env": {"MORE_MIDDLEWARE": "tests.apps.wrapped.django_counter"}},
    ],
    ids=["wsgi", "flask", "django"],
)
def test_the_name_that_the_log_gives_a_wrapper_makes_it_trusted(serve, setup):
    with serve(**setup) as site:
        assert message(site, "POST", "/turn/a?count=2").text == counted(2)
        name = re.search(r"because (\S+) wraps the body", site.log)[1]
    with serve(**setup, trusted_wrappers=name) as site, stream(site, "POST", "/turn/a?gate=g"):
        assert stats(site)["taken_over"] == 1


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    command = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", path, "-out", path], check=True, capture_output=True)
    return path


def test_tls_at_gunicorn_falls_back(serve, certificate):
    with serve("--certfile", certificate, "--keyfile", certificate) as site:
        context = ssl.create_default_context(cafile=certificate)
        connection = http.client.HTTPSConnection("127.0.0.1", site.port, context=context)
        connection.request("POST", "/turn/a?gate=never")
        held = connection.getresponse()
        with connect(f"wss://127.0.0.1:{site.port}/ws/a", ssl=context, proxy=None) as websocket:
            other = http.client.HTTPSConnection("127.0.0.1", site.port, context=context, timeout=30)
            other.request("DELETE", "/turn/a")  # On the worker's one request thread.
            assert other.getresponse().status == 204
            assert reassemble(WebSocketSource(websocket)).status == "cancelled"
        assert reassemble(SSESource(held)).status == "cancelled"
        assert "terminates TLS" in site.log


@pytest.mark.parametrize("serve", ["newest"], indirect=True)
def test_http2_falls_back(serve, certificate):
    import httpx

    tls = "--certfile", certificate, "--keyfile", certificate, "--http-protocols", "h2,h1"
    context = ssl.create_default_context(cafile=certificate)
    with serve(*tls) as site, httpx.Client(http2=True, verify=context, trust_env=False) as client:
        response = client.post(f"https://127.0.0.1:{site.port}/turn/a?count=3")
        assert response.http_version == "HTTP/2"
        assert reassemble(SSESource(response.content)).text == counted(3)
        assert "HTTP/2" in site.log


def test_a_gunicorn_whose_internals_differ_falls_back(serve):
    with serve(app="tests.apps.wrapped:unknown_gunicorn()") as site:
        assert message(site, "POST", "/turn/a?count=3").text == counted(3)
        assert "internals are not the ones we know" in site.log
