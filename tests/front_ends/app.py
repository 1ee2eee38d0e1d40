"""The back end of the htmx pages and of the AG-UI client. A question names its producer."""

import os
from pathlib import Path

from flask import Flask, abort, request, send_from_directory

from essessey_sync import ParsedStream, PublicError
from essessey_sync.dialects import AgUi, Html, read_ag_ui_request
from essessey_sync.flask import FlaskHub, sse_response
from essessey_sync.providers import relay
from tests.apps.scripts import record, scratch
from tests.message.random_turns import random_turn, retried
from tests.support.agent import Agent
from tests.support.turns import rich_turn
from tests.support.waiting import wait_until

SCRIPTS = {
    "2": ["htmx2/dist/htmx.js", "htmx-ext-sse/dist/sse.js"],
    "4": ["htmx4/dist/htmx.js", "htmx4/dist/ext/hx-sse.js"],
}
CONNECTIONS = {
    "2": '<div hx-ext="sse" sse-connect="{}" sse-swap="message" sse-close="done" '
    'hx-swap="none settle:0ms">',
    "4": '<div hx-sse:connect="{}" hx-sse:close="done" hx-swap="none">',
}


def gated(pub, turn):
    """It goes on when a file named after its stream exists."""
    pub.thinking("Hm.")
    pub.text("**One** ")
    wait_until(lambda: scratch(pub.stream_id).exists() or pub.cancelled, timeout=100)
    pub.text("two")


def failing(pub, turn):
    pub.text("Half")
    pub.open_tool_call("a", "weather").write('{"city": "Os')
    raise PublicError("Out of <b>credit</b>.")


def dying(pub, turn):
    """Its process dies in the second round, once a file named after its stream exists."""

    def pause(kind, round):
        if turn.part == 1 and round == 1 and pub.snapshot().text.endswith("r1w1 "):
            wait_until(scratch(pub.stream_id).exists, timeout=100)
            record("died", turn.id)
            os._exit(1)

    Agent(["look"], pause=pause)(pub)


def ran(id, amount):
    record("ran", id)


PRODUCERS = {
    "gated": gated,
    "failing": failing,
    "dying": dying,
    "rich": lambda pub, turn: rich_turn(pub),
    "retried": lambda pub, turn: retried(pub),
    "refund": Agent(["refund"], needs_approval={"refund"}, ran=ran),
    "both": Agent(["look", "refund"], needs_approval={"look", "refund"}),
    "client": Agent(["look"], on_client={"look"}),
    "mixed": Agent(["look", "refund"], on_client={"look"}, needs_approval={"refund"}),
}


def produce(pub, turn):
    question = turn.metadata
    if question.endswith((".sse", ".jsonl")):
        relay(pub, [Path(question).read_bytes()])
    elif question.isdigit():
        random_turn(int(question))(pub)
    else:
        PRODUCERS[question](pub, turn)


app = Flask(__name__)
hub = FlaskHub(app, f"sqlite:///{scratch('turns.db')}", producer=produce, lease=3)
in_place = Html(approval_url="/approve/{stream_id}")
appending = Html(approval_url="/approve/{stream_id}?watching", append_to="messages")
app.get("/stats")(hub.stats)


@app.get("/modules/<path:name>")
def module(name):
    return send_from_directory("node_modules", name)


def connection(url):
    return CONNECTIONS[request.cookies["htmx"]].format(url) + "</div>"


@app.get("/page/<chat>")
def page(chat):
    scripts = (
        f'<script src="/modules/{name}"></script>' for name in SCRIPTS[request.cookies["htmx"]]
    )
    head = f'<!doctype html><link rel="icon" href="data:,">{"".join(scripts)}'
    head += '<input type="hidden" name="csrf_token" value="secret">'
    if "watch" in request.args:
        position = hub.watch(owner=1).position()
        return (
            head
            + '<div id="messages"></div>'
            + connection(f"/watch/{chat}?last_event_id={position}")
        )
    turn = hub.find(chat, owner=1)
    drawn = in_place.draw(ParsedStream(message_id=turn.message_id if turn else ""))
    return head + drawn + connection(f"/turn/{chat}")


@app.get("/saved/<chat>")
def saved(chat):
    return in_place.draw(hub.get(chat, owner=1).snapshot().to_dict())


@app.post("/turn/<chat>/<question>")
def ask(chat, question):
    if question == "unclaimed":
        return hub.create(stream_id=chat, owner=1, claim_timeout=0.2).id
    return hub.start(stream_id=chat, owner=1, metadata=question).id


@app.get("/turn/<chat>")
def follow(chat):
    return sse_response(hub.find(chat, owner=1), dialect=in_place)


@app.get("/watch/<chat>")
def watch(chat):
    return sse_response(hub.watch(owner=1, stream_id=chat), dialect=appending)


@app.delete("/turn/<chat>")
def stop(chat):
    hub.get(chat, owner=1).cancel()
    return "", 204


@app.post("/approve/<chat>")
def approve(chat):
    if request.form.get("csrf_token") != "secret":
        abort(403)
    turn = hub.get(chat, owner=1)
    turn.proceed(approvals=in_place.read_approvals(request.form, turn.message_id))
    return ("", 204) if "watching" in request.args else connection(f"/turn/{chat}")


@app.post("/agent")
def run():
    asked = read_ag_ui_request(request.get_data())
    if asked.kind == "message":
        question = asked.question["parts"][0]["text"]
        turn = hub.start(stream_id=asked.chat_id, owner=1, model="m", metadata=question)
    else:
        turn = hub.find(asked.chat_id, owner=1)
        if asked.kind == "answers":
            turn = turn.proceed(**asked.answers(turn.snapshot()))
    hide = request.args.getlist("hide")
    return sse_response(turn, dialect=AgUi(request.get_data()), hide=hide)


@app.post("/attach/<chat>")
def attach(chat):
    return sse_response(hub.find(chat, owner=1), dialect="ag-ui")


@app.post("/both-parts/<chat>/<lost_id>")
def both_parts(chat, lost_id):
    """What a reader has whose own process outlives the producer's."""
    turn = hub.get(chat, owner=1)
    return sse_response([*turn.events(f"{lost_id}.0"), *turn.events()], dialect="ag-ui")


@app.get("/message/<chat>")
def message(chat):
    return hub.get(chat, owner=1).snapshot().to_dict()
