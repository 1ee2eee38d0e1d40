"""Streaming through each server and proxy, and to the official SDK."""

import sys
from contextlib import ExitStack

import anthropic
import pytest

from essessey_sync import reassemble
from tests.support.servers import Server, free_port, gunicorn, nginx
from tests.support.site import APPS, app_env, read_until_text, records, request, stats, stream
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

COMMANDS = {
    "waitress-flask": "waitress --listen 127.0.0.1:{port} tests.apps.flask_app:app",
    "waitress-django": "waitress --listen 127.0.0.1:{port} tests.apps.django_app:app",
    "flask-run": "flask --app tests.apps.flask_app:app run --port {port}",
    "runserver": "django runserver --noreload --settings tests.apps.django_settings {port}",
    "uvicorn-django": "uvicorn --lifespan off --port {port} tests.apps.django_app:asgi",
}
GUNICORN_APPS = {
    "nginx-flask": APPS["flask"],
    "nginx-django": APPS["django"],
    "nginx-flask-compress": "tests.apps.wrapped:compressed()",
}


@pytest.fixture(params=[*COMMANDS, *GUNICORN_APPS])
def site(request, tmp_path):
    env = app_env(tmp_path, heartbeat=0.1)
    with ExitStack() as stack:
        if request.param in COMMANDS:
            port = free_port()
            words = COMMANDS[request.param].format(port=port).split()
            server = front = stack.enter_context(
                Server([sys.executable, "-m", *words], port, env=env)
            )
        else:
            server = stack.enter_context(gunicorn(GUNICORN_APPS[request.param], env=env))
            front = stack.enter_context(nginx(server))
        yield front
        assert "Traceback" not in server.log


def test_the_first_token_arrives_before_the_second_is_produced(site, tmp_path):
    with stream(site, "POST", "/turn/a?gate=g") as source:
        head = read_until_text(source)
    wait_until(lambda: stats(site)["readers"] == 0)
    assert request(site, "POST", "/turn/a").status == 409
    rest = stream(site, "GET", "/turn/a", after=head[-1].id)
    (tmp_path / "g").touch()
    events = [*head, *rest]
    assert reassemble(events).text == "0 1 "
    assert request(site, "GET", "/ask/a", after=events[-1].id).status == 204


def test_a_graceful_stop_of_uvicorn_saves_a_turn_that_nobody_reads(tmp_path):
    port = free_port()
    words = COMMANDS["uvicorn-django"].format(port=port).split()
    env = app_env(tmp_path, shutdown_grace=0.1)
    with Server([sys.executable, "-m", *words], port, env=env) as site:
        with stream(site, "POST", "/turn/a?gate=never") as source:
            read_until_text(source)
        site.process.terminate()
        site.process.wait(30)
    assert records(tmp_path, "finished") == [["a", "failed"]]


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
