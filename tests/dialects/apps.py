"""The back end of `useChat` in both frameworks. A question names the producer that answers it."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

from essessey_sync import PublicError
from essessey_sync.dialects import DIALECTS, to_ui_message
from essessey_sync.providers import relay
from tests.apps.scripts import hub_options, scratch
from tests.dialects.marked import HIDE, MARKER, secretive
from tests.message.random_turns import random_turn, retried
from tests.support.agent import Agent
from tests.support.corpus import ROOT
from tests.support.dialects import Transcript
from tests.support.turns import rich_turn
from tests.support.waiting import wait_until

history = defaultdict(list)


def gated(pub):
    pub.tool_call("a", "weather", {"city": "Oslo"})
    pub.text("one ")
    wait_until(lambda: scratch(pub.stream_id).exists() or pub.cancelled, timeout=100)
    pub.text("two")


def failing(pub):
    pub.text("Half")
    pub.open_tool_call("a", "weather").write('{"city": "Os')
    raise PublicError("Out of credit.")


def awkward(pub):
    """Each step would make the client throw or lose something, if it were sent as it comes."""
    with pub.open_block({"type": "text"}) as running, pub.open_tool_call("a", "fetch") as call:
        running.write("Before, ")
        call.write('{"url": "u"}')
        pub.tool_result("a", {"__proto__": {"x": 1}})
        pub.thinking("A new round.")
        running.write("after.")
    with pub.open_block({"type": "web_search_tool_result", "tool_use_id": "of an earlier turn"}):
        pub.event("note", {"constructor": {"prototype": 1}})


def producer(question):
    if question.endswith(".sse"):
        return lambda pub: relay(pub, [Path(question).read_bytes()])
    if question.isdigit():
        return random_turn(int(question))
    named = {"rich": rich_turn, "gated": gated, "failing": failing, "awkward": awkward}
    return (named | {"retried": retried})[question]


def start(hub, body):
    question = body["messages"][-1]

    def save(parsed):
        history[body["id"]] += [question, to_ui_message(json.loads(json.dumps(parsed.to_dict())))]

    produce = producer(question["parts"][0]["text"])
    return hub.start(produce, stream_id=body["id"], owner=1, replace=True, on_finish=save)


def flask_app():
    from flask import Flask, request

    from essessey_sync.flask import FlaskHub, sse_response

    app = Flask(__name__)
    hub = FlaskHub(app, **hub_options())

    @app.post("/api/chat")
    def ask():
        return sse_response(start(hub, request.json), dialect="ai-sdk")

    @app.post("/api/chat-7")
    def ask_as_version_7():
        return sse_response(start(hub, request.json), dialect="ai-sdk-7")

    @app.get("/api/chat/<id>/stream")
    def resume(id):
        return sse_response(hub.find(id, owner=1, live=True), dialect="ai-sdk")

    @app.delete("/api/chat/<id>/stream")
    def stop(id):
        hub.get(id, owner=1).cancel()
        return "", 204

    @app.get("/api/chat/<id>")
    def saved(id):
        return history[id]

    @app.post("/v1/messages")
    def messages():
        return sse_response(hub.start(producer(request.json["messages"][0]["content"]), owner=1))

    app.get("/stats")(hub.stats)
    return app


def manual_app():
    """The routes of docs/ai-sdk.md, with an agent that the question chooses."""
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/ai-sdk.md").read_text(), re.DOTALL)[1]

    def produce(pub):
        *_, question = (m for m in names["history"]["1", pub.stream_id] if m["role"] == "user")

        def pause(kind, round):
            if "slowly" in question["parts"][0]["text"] and round == 1:
                wait_until(lambda: scratch(pub.stream_id).exists() or pub.cancelled, timeout=100)

        match question["parts"][0]["text"].split()[0]:
            case "refund":
                Agent(["look", "refund"], needs_approval=["refund"], pause=pause)(pub)
            case "look":
                Agent(["look"], on_client=["look"], pause=pause)(pub)
            case word:
                pub.text(word.upper())

    names = {"__name__": __name__, "current_user": SimpleNamespace(id=1), "produce": produce}
    exec(code, names)
    return names["app"]


def recovering_app():
    """Its agent waits in its second round, until the test lets it go on."""
    from flask import Flask, request

    from essessey_sync.flask import FlaskHub, sse_response

    def agent(pub, turn):
        def pause(kind, round):
            if (kind, round, turn.part) == ("word", 1, 1) and "r1w2" in pub.snapshot().text:
                wait_until(lambda: pub.cancelled, timeout=100)

        Agent(["look"], pause=pause)(pub)

    app = Flask(__name__)
    hub = FlaskHub(app, producer=agent, **hub_options())

    @app.post("/api/chat")
    def ask():
        return sse_response(hub.start(stream_id=request.json["id"], owner=1), dialect="ai-sdk")

    @app.get("/api/chat/<id>/stream")
    def resume(id):
        return sse_response(hub.find(id, owner=1, live=True), dialect="ai-sdk")

    app.get("/stats")(hub.stats)
    return app


def hiding_app():
    """Its turn has much to hide, and then waits until the test lets it go on."""
    from flask import Flask, request

    from essessey_sync.flask import FlaskHub, sse_response, websocket_response

    def agent(pub, turn):
        secretive(0)(pub)
        pub.text("waiting")
        wait_until(lambda: scratch(pub.stream_id).exists() or pub.cancelled, timeout=100)
        pub.thinking(MARKER)
        pub.text("the end")

    app = Flask(__name__)
    hub = FlaskHub(app, producer=agent, hide=HIDE, **hub_options())
    DIALECTS["transcript"] = Transcript()

    @app.route("/turn/<id>", methods=["GET", "POST"])
    def turn(id):
        found = (
            hub.get(id, owner=1) if request.method == "GET" else hub.start(stream_id=id, owner=1)
        )
        return sse_response(found, dialect=request.args.get("dialect") or None)

    @app.get("/watch/<id>")
    def watch(id):
        dialect = request.args.get("dialect") or None
        return sse_response(hub.watch(owner=1, stream_id=id), dialect=dialect)

    @app.route("/ws/<id>", websocket=True)
    def websocket(id):
        return websocket_response(hub.get(id, owner=1))

    app.get("/stats")(hub.stats)
    return app


urlpatterns = []


def django_app():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse, JsonResponse
    from django.urls import path

    from essessey_sync.django import DjangoHub, sse_response

    os.environ["DJANGO_SETTINGS_MODULE"] = "tests.apps.django_settings"
    settings.ROOT_URLCONF = __name__
    hub = DjangoHub()

    def ask(request):
        return sse_response(request, start(hub, json.loads(request.body)), dialect="ai-sdk")

    def stream(request, id):
        if request.method == "DELETE":
            hub.get(id, owner=1).cancel()
            return HttpResponse(status=204)
        return sse_response(request, hub.find(id, owner=1, live=True), dialect="ai-sdk")

    urlpatterns[:] = [
        path("api/chat", ask),
        path("api/chat/<id>/stream", stream),
        path("api/chat/<id>", lambda request, id: JsonResponse(history[id], safe=False)),
        path("stats", lambda request: JsonResponse(hub.stats())),
    ]
    return get_wsgi_application()
