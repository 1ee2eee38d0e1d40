"""The routes that the browser client's tests need."""

from flask import Flask, redirect, request

from essessey_sync.flask import FlaskHub, sse_response
from tests.apps import scripts
from tests.apps.flask_routes import add_follow_stop_and_stats
from tests.support.agent import Agent

app = Flask(__name__)
hub = FlaskHub(app, **scripts.hub_options())
add_follow_stop_and_stats(app, hub)
agent = Agent(["look", "refund"], needs_approval=["refund"])


@app.after_request
def note_and_allow_other_origins(response):
    scripts.record("requests", request.path, request.method, request.headers.get("Authorization"))
    response.access_control_allow_origin = "*"
    return response


@app.post("/turn/<id>")
def ask(id):
    produce = agent if "agent" in request.args else scripts.producer(request.args)
    turn = hub.start(produce, stream_id=id, owner=1)
    return ("", 202) if "reply" in request.args else sse_response(turn, resume_url=request.path)


@app.patch("/turn/<id>")
def approve(id):
    return sse_response(hub.get(id, owner=1).proceed(agent, approvals=request.json))


@app.get("/watch/<id>")
def watch(id):
    return sse_response(hub.watch(owner=1, stream_id=None if id == "all" else id))


@app.route("/elsewhere/<id>", methods=["GET", "POST"])
def name_another_origin(id):
    url = f"http://localhost:{request.server[1]}/turn/{id}"
    return redirect(url) if request.method == "GET" else ("", 202, {"Content-Location": url})
