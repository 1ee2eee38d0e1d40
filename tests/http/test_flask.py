"""What is particular to Flask."""

import contextvars
import threading

import flask
import pytest
from flask import Flask, current_app, g
from werkzeug.local import LocalProxy

from essessey_sync import ConfigurationError, Event, Hub, spawn
from essessey_sync.flask import FlaskHub, sse_response, websocket_response
from essessey_sync.sse import SSESource
from essessey_sync.testing import read
from tests.support.turns import Gated, rich_turn

current_user = LocalProxy(lambda: None)  # As Flask-Login has it outside a request.


def serving(view, app=None):
    app = app or Flask(__name__)
    app.add_url_rule("/", view_func=view, methods=["GET", "POST"])
    return app.test_client()


def test_producers_and_callbacks_get_a_fresh_app_context_that_is_torn_down():
    app, seen, teardowns = Flask("mine"), [], []
    hub = FlaskHub(app)
    app.teardown_appcontext(lambda error: teardowns.append(g.get("role")))

    def look(role):
        seen.append((current_app.name, g.get("role"), flask.has_request_context()))
        g.role = role

    def view():
        g.role = "view"
        turn = hub.start(lambda pub: look("producer"), owner=1, on_finish=lambda _: look("saver"))
        return sse_response(turn)

    assert read(serving(view, app).post()).status == "completed"
    assert seen == [("mine", None, False)] * 2
    assert sorted(teardowns) == ["producer", "saver", "view"]


def test_a_plain_hub_carries_a_requests_variables_but_not_the_request():
    hub, tenant, seen = Hub(), contextvars.ContextVar("tenant"), []

    def view():
        tenant.set("acme")
        look = lambda _: seen.append((tenant.get(), flask.has_app_context()))  # noqa: E731
        return sse_response(hub.start(look, owner=1, on_finish=look))

    read(serving(view).post())
    assert seen == [("acme", False)] * 2


def test_a_turn_that_is_kept_from_its_request_is_like_any_other_in_the_next():
    app, kept = Flask(__name__), []
    hub, producer = FlaskHub(app), Gated()
    app.add_url_rule("/ws", "ws", lambda: websocket_response(kept[0]))

    def view():
        kept.append(kept[0] if kept else hub.start(producer, owner=1))
        return sse_response(kept[0])

    client = serving(view, app)
    client.post().close()
    assert client.get("/ws").status_code == 400
    producer.open()
    assert kept[0].result(30).status == "completed"
    *_, before_last, last = kept[0].events()
    assert list(SSESource(client.get(headers={"Last-Event-ID": before_last.id}).data)) == [last]
    assert client.post(headers={"Last-Event-ID": last.id}).status_code == 204


def test_an_id_that_is_too_long_is_the_clients_mistake():
    app = Flask(__name__)
    hub = FlaskHub(app)
    response = serving(lambda: hub.create(owner=1, stream_id="s" * 2000), app).post()
    assert (response.status_code, response.json["error"]["type"]) == (400, "too_long")


def test_one_extension_serves_several_apps_each_by_its_own_config():
    hub, eager, threaded = FlaskHub(), Flask("eager"), Flask("threaded")
    eager.config["ESSESSEY_EAGER"] = True
    threads = []
    for app in (eager, threaded):
        hub.init_app(app)
        with app.app_context():
            assert hub.find("s", owner=1) is None
            produce = lambda pub: threads.append(threading.current_thread())  # noqa: E731
            hub.start(produce, owner=1, stream_id="s").result(30)
    assert [thread is threading.current_thread() for thread in threads] == [True, False]
    with pytest.raises(ConfigurationError, match="app_context"):
        hub.find("s", owner=1)


@pytest.mark.parametrize(
    ("key", "cause"), [("ESSESSEY_STORAGE", "storage"), ("ESSESSEY", "_STORE")]
)
def test_a_misspelt_config_key_is_refused(key, cause):
    app = Flask(__name__)
    app.config[key] = "memory://"
    with pytest.raises(ConfigurationError, match=cause):
        FlaskHub(app)


def test_a_spawn_runs_in_the_app_and_not_for_a_head_or_a_reconnect():
    runs = []

    def view():
        return sse_response(spawn(lambda pub: runs.append(current_app.name)))

    client = serving(view, Flask("mine"))
    assert client.head().status_code == 200
    assert client.get(headers={"Last-Event-ID": "x.1"}).status_code == 204
    assert read(client.get()).status == "completed"
    assert runs == ["mine"]


def test_closing_the_response_cancels_a_spawn_and_runs_the_close_callbacks_once():
    producer, closed = Gated(), []

    def view():
        response = sse_response(spawn(producer))
        response.call_on_close(lambda: closed.append(True))
        return response

    response = serving(view).get()
    assert producer.waiting.wait(30)
    response.close()
    producer.open()
    assert producer.outcome.result(30) is not None
    assert closed == [True]


def test_none_is_204_and_a_list_streams():
    assert serving(lambda: sse_response(None)).get().status_code == 204
    response = serving(lambda: sse_response([Event("e", b"1")], resume_url="/again")).get()
    assert response.data == b"event: e\ndata: 1\n\n"
    assert response.headers["Content-Location"] == "/again"
    assert "Connection" not in response.headers


def test_a_bare_producer_is_refused_with_what_to_pass():
    with Flask(__name__).test_request_context(), pytest.raises(TypeError, match=r"hub\.start"):
        sse_response(rich_turn)


def test_read_shows_an_answer_that_is_no_stream():
    app = Flask(__name__)
    hub = FlaskHub(app)
    with pytest.raises(AssertionError, match=r"404.*turn_not_found"):
        read(serving(lambda: sse_response(hub.get("s", owner=1)), app).get())


@pytest.mark.parametrize(
    ("produce", "explained"),
    [
        (lambda pub: flask.request.path, True),
        (lambda pub: current_user.id, True),
        (lambda pub: {}.get("user").id, False),
    ],
)
def test_a_producer_that_uses_the_request_is_told_why_it_cannot(produce, explained, caplog):
    app = Flask(__name__)
    hub = FlaskHub(app)
    client = serving(lambda: sse_response(hub.start(produce, owner=1)), app)
    assert read(client.post()).status == "failed"
    assert ("run outside the request" in caplog.text) == explained


def test_an_eager_producer_does_not_see_the_request_either():
    app = Flask(__name__)
    hub = FlaskHub(app, eager=True)
    with app.test_request_context(), pytest.raises(RuntimeError, match="request context"):
        hub.start(lambda pub: pub.text(flask.request.path), owner=1)


def test_settings_may_be_text_from_the_environment():
    app = Flask(__name__)
    app.config.update(ESSESSEY_TTL="1.5", ESSESSEY_MAX_TURNS="10", ESSESSEY_EAGER="False")
    settings = FlaskHub(app).runtime().settings
    assert (settings.ttl, settings.max_turns, settings.eager) == (1.5, 10, False)
    for text in ("1h", "", "nan", "true"):
        app.config["ESSESSEY_TTL"] = text
        with pytest.raises(ConfigurationError, match="ttl must be"):
            FlaskHub(app)
