"""Streaming through each server and proxy, and to the official SDK."""

import shlex
import sys
from contextlib import ExitStack
from pathlib import Path

import anthropic
import psutil
import pytest

from essessey_sync import reassemble
from essessey_sync.ws import WebSocketSource
from tests.support.servers import Server, free_port, gunicorn, nginx
from tests.support.site import (
    APPS,
    app_env,
    message,
    read_until_text,
    records,
    request,
    stats,
    stream,
)
from tests.support.waiting import wait_until
from tests.ws.helpers import close_of, dial

pytestmark = pytest.mark.slow

GUNICORN = "gunicorn --no-control-socket --bind 127.0.0.1:{port}"
GRANIAN = "granian --interface wsgi --blocking-threads 4 --port {port}"
UWSGI = (
    "uwsgi --master --need-app --http-socket 127.0.0.1:{port} "
    "--hook-master-start 'unix_signal:15 gracefully_kill_them_all'"
)
COMMANDS = {
    "waitress-flask": "waitress --listen 127.0.0.1:{port} tests.apps.flask_app:app",
    "waitress-django": "waitress --listen 127.0.0.1:{port} tests.apps.django_app:app",
    "flask-run": "flask --app tests.apps.flask_app:app run --port {port}",
    "runserver": "django runserver --noreload --settings tests.apps.django_settings {port}",
    "uvicorn-django": "uvicorn --lifespan off --port {port} tests.apps.django_app:asgi",
    "daphne-django": "daphne --port {port} tests.apps.django_app:asgi",
    "gevent-flask": f"{GUNICORN} -k gevent tests.apps.flask_app:app",
    "gevent-django": f"{GUNICORN} -k gevent tests.apps.django_app:app",
    "granian-flask": f"{GRANIAN} tests.apps.flask_app:app",
    "granian-django": f"{GRANIAN} tests.apps.django_app:app",
    "uwsgi-flask": f"{UWSGI} --threads 4 --module tests.apps.flask_app:app",
    "uwsgi-django": f"{UWSGI} --threads 4 --module tests.apps.django_app:app",
}
GUNICORN_APPS = {
    "nginx-flask": APPS["flask"],
    "nginx-django": APPS["django"],
    "nginx-flask-compress": "tests.apps.wrapped:compressed()",
}


def launch(command, env):
    port = free_port()
    program, *words = shlex.split(command.format(port=port))
    if program == "uwsgi":  # It has no module to run.
        return Server([Path(sys.executable).with_name(program), *words], port, env=env)
    return Server([sys.executable, "-m", program, *words], port, env=env)


@pytest.fixture(params=[*COMMANDS, *GUNICORN_APPS])
def site(request, tmp_path):
    env = app_env(tmp_path, heartbeat=0.1, on_end=True)
    with ExitStack() as stack:
        if request.param in COMMANDS:
            server = front = stack.enter_context(launch(COMMANDS[request.param], env))
        else:
            server = stack.enter_context(gunicorn(GUNICORN_APPS[request.param], env=env))
            front = stack.enter_context(nginx(server))
        yield front
        assert "Traceback" not in server.log


def start_resume_and_stop(site, scratch):
    with stream(site, "POST", "/turn/a?gate=g") as source:
        head = read_until_text(source)  # The first token comes before the second is produced.
    wait_until(lambda: stats(site)["readers"] == 0)
    assert request(site, "POST", "/turn/a").status == 409
    rest = stream(site, "GET", "/turn/a", after=head[-1].id)
    (scratch / "g").touch()
    events = [*head, *rest]
    assert reassemble(events).text == "0 1 "
    assert request(site, "GET", "/ask/a", after=events[-1].id).status == 204

    source = stream(site, "POST", "/turn/b?gate=never")
    head = read_until_text(source)
    assert request(site, "DELETE", "/turn/b").status == 204
    assert reassemble([*head, *source]).status == "cancelled"
    assert records(scratch, "ended") == [["a", "completed"], ["b", "cancelled"]]


def test_a_turn_is_started_resumed_stopped_and_saved(site, tmp_path):
    start_resume_and_stop(site, tmp_path)


@pytest.mark.parametrize(
    "name", ["uvicorn-django", "daphne-django", "gevent-flask", "granian-flask", "uwsgi-flask"]
)
def test_a_graceful_stop_saves_a_turn_that_nobody_reads(name, tmp_path):
    env = app_env(tmp_path, shutdown_grace=0.1, heartbeat=0.1, on_end=True)
    with launch(COMMANDS[name], env) as site:
        with stream(site, "POST", "/turn/a?gate=never") as source:
            read_until_text(source)
        wait_until(lambda: stats(site)["readers"] == 0)
        site.process.terminate()
        site.process.wait(30)
    assert records(tmp_path, "finished") == records(tmp_path, "ended") == [["a", "failed"]]


@pytest.mark.parametrize(
    "command",
    [
        f"{GRANIAN} --workers 2 tests.apps.flask_app:app",
        f"{COMMANDS['uwsgi-flask']} --processes 2",
        f"{COMMANDS['uvicorn-django']} --workers 2",
        f"{GUNICORN} --workers 2 -k uvicorn.workers.UvicornWorker tests.apps.django_app:asgi",
    ],
    ids=["granian", "uwsgi", "uvicorn", "gunicorn-asgi"],
)
def test_several_processes_on_the_memory_store_are_refused(command, tmp_path):
    with launch(command, app_env(tmp_path)) as site:
        assert {request(site, "POST", f"/turn/{n}").status for n in range(6)} == {500}
        wait_until(lambda: "This server runs several worker processes" in site.log)


def test_uwsgi_forks_sound_workers_after_the_hub_was_used_at_import(tmp_path):
    command = f"{UWSGI} --threads 4 --processes 2 --module tests.apps.wrapped:used_at_import()"
    env = app_env(tmp_path, store=f"sqlite:///{tmp_path}/turns.db", heartbeat=0.1, on_end=True)
    with launch(command, env) as site:
        start_resume_and_stop(site, tmp_path)
        [(refusal, threads)] = records(tmp_path, "refused")
        assert ("--lazy-apps" in refusal, threads) == (True, 1)
        master = psutil.Process(site.process.pid)
        assert not [file for file in master.open_files() if "turns.db" in file.path]
        assert request(site, "GET", "/turn/at-import").status == 404
        assert "DAMN" not in site.log  # How uWSGI reports a worker's death.


def test_uwsgi_with_one_thread_is_warned_of_once(tmp_path):
    with launch(f"{UWSGI} --module {APPS['flask']}", app_env(tmp_path)) as site:
        assert [message(site, "POST", "/turn/a").status for _ in range(2)] == ["completed"] * 2
        assert site.log.count("one stream blocks it") == 1


@pytest.mark.parametrize("name", ["runserver", "gevent-django"])
def test_django_serves_a_websocket_on_the_requests_thread(name, tmp_path):
    with launch(COMMANDS[name], app_env(tmp_path)) as site:
        stream(site, "POST", "/turn/a?gate=g").close()
        with dial(site, "/ws/a") as conn:
            (tmp_path / "g").touch()
            assert reassemble(WebSocketSource(conn)).text == "0 1 "
            assert close_of(conn) == (1000, "")
        assert stats(site)["readers"] == 0
        assert "Traceback" not in site.log


def test_gevent_that_patches_too_late_is_refused_instead_of_hanging(tmp_path):
    with launch(f"{COMMANDS['gevent-flask']} --preload", app_env(tmp_path)) as site:
        assert request(site, "POST", "/turn/a").status == 500
        assert "drop --preload" in site.log


def test_a_reader_under_asgi_takes_one_thread(tmp_path):
    with launch(COMMANDS["daphne-django"], app_env(tmp_path)) as site:
        readers = [stream(site, "POST", "/turn/a?gate=g")]
        head = read_until_text(readers[0])
        before = stats(site)["threads"]
        readers += [stream(site, "GET", "/turn/a", after=head[-1].id) for _ in range(20)]
        wait_until(lambda: stats(site)["threads"] <= before + 20)
        (tmp_path / "g").touch()
        assert {reassemble([*head, *reader]).text for reader in readers} == {"0 1 "}


def test_the_official_anthropic_sdk_rebuilds_a_turn(tmp_path):
    with gunicorn(APPS["flask"], env=app_env(tmp_path)) as site:
        client = anthropic.Anthropic(base_url=site.url, api_key="unused", max_retries=0)
        question = [{"role": "user", "content": "Weather?"}]
        with client.messages.stream(model="m", max_tokens=1, messages=question) as answer:
            final = answer.get_final_message()
    thinking, text, paris, oslo, *_, last = final.content
    assert (thinking.thinking, text.text) == ("Need the weather.", "Checking both 🌦\u2028\n")
    assert [(call.id, call.input) for call in (paris, oslo)] == [
        ("a", {"city": "Paris"}),
        ("b", {"city": "Oslo"}),
    ]
    assert (last.text, final.stop_reason) == ("Oslo has 4 °C.", "end_turn")
    assert (final.usage.input_tokens, final.usage.output_tokens) == (12, 40)
