"""A chat whose answers survive a reload, a deploy or a crash. Run it with `make demo`."""

import os
import secrets
from pathlib import Path
from typing import Any

from flask import Flask, abort, make_response, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from history import History
from models import choose_model
from tools import NEEDS_APPROVAL, TOOLS

from essessey_sync import ParsedStream, PublicError, Publisher, Turn, TurnSuperseded
from essessey_sync.flask import FlaskHub, sse_response
from essessey_sync.providers import to_messages, tool_loop

MAX_QUESTION_LENGTH = 8000
MAX_ID_LENGTH = 100

app = Flask(__name__)
data = Path(os.environ.get("DEMO_DATA") or app.instance_path).resolve()
data.mkdir(mode=0o700, parents=True, exist_ok=True)
history = History(data / "chats.db")
model = choose_model()
app.config.update(
    SECRET_KEY=history.session_secret(),
    SESSION_COOKIE_NAME="essessey_demo",
    SESSION_COOKIE_SAMESITE="Lax",
    MAX_CONTENT_LENGTH=128 * 1024,
)
app.config.from_prefixed_env()


def agent(pub: Publisher, turn: Turn) -> None:
    """Writes an answer on a background thread. It needs only the turn, so any worker can go on."""
    if not history.awaits(turn):  # The hub's store has gone back to an old snapshot.
        raise PublicError("This answer has already been given.")
    messages = []
    for exchange in history.exchanges(str(turn.owner), turn.stream_id):
        messages.append({"role": "user", "content": exchange["question"]})
        if exchange["id"] == turn.message_id:
            break
        if exchange["answer"]:
            messages += to_messages(exchange["answer"], model.format)

    def ask(so_far: ParsedStream) -> object:
        return model.stream(messages + to_messages(so_far, model.format))

    tool_loop(pub, ask, TOOLS, needs_approval=NEEDS_APPROVAL)


hub = FlaskHub(app, store=f"sqlite:///{data}/turns.db", producer=agent, on_end=history.save_answer)


def user() -> str:
    """Stands in for a login: each browser is its own user."""
    return str(session.setdefault("user", secrets.token_urlsafe(16)))


def field(name: str) -> Any:
    body = request.get_json()  # Another site's form cannot send JSON, so this also stops CSRF.
    return body.get(name) if isinstance(body, dict) else None


def text_field(name: str, limit: int) -> str:
    text = field(name)
    if not isinstance(text, str) or not text.strip() or len(text) > limit:
        message = f"The {name} must be text of 1 to {limit} characters."
        abort(make_response({"error": {"type": f"bad_{name}", "message": message}}, 400))
    return text


@app.get("/")
def home() -> ResponseReturnValue:
    return redirect(url_for("page", chat_id=session["chat"])) if "chat" in session else new_chat()


@app.get("/new")
def new_chat() -> ResponseReturnValue:
    return redirect(url_for("page", chat_id=secrets.token_hex(6)))


@app.get("/chats/<chat_id>")
def page(chat_id: str) -> ResponseReturnValue:
    user()
    session["chat"] = chat_id
    return render_template("chat.html", model=model, max_length=MAX_QUESTION_LENGTH)


@app.get("/chats/<chat_id>/history")
def exchanges(chat_id: str) -> ResponseReturnValue:
    saved = history.exchanges(user(), chat_id)
    turn = hub.find(chat_id, owner=user())
    for exchange in saved:  # Only the message of the hub's newest turn can still go on.
        exchange["is_current"] = turn is not None and turn.message_id == exchange["id"]
    return saved, {"Cache-Control": "no-store"}


@app.get("/chats/<chat_id>/watch")
def watch(chat_id: str) -> ResponseReturnValue:
    return sse_response(hub.watch(owner=user(), stream_id=chat_id))


@app.post("/chats/<chat_id>/turn")
def ask(chat_id: str) -> ResponseReturnValue:
    question = text_field("question", MAX_QUESTION_LENGTH)
    # The page names the message, so a question that is sent twice is asked once.
    message_id = text_field("message_id", MAX_ID_LENGTH)
    if not history.has_question(user(), chat_id, message_id):
        # Reserving comes first, so that a question that gets a 409 is not saved.
        turn = hub.create(stream_id=chat_id, owner=user(), message_id=message_id, model=model.name)
        with turn:
            history.save_question(turn, question)
            turn.start()
    return "", 202


@app.patch("/chats/<chat_id>/turn")
def approve(chat_id: str) -> ResponseReturnValue:
    turn = hub.get(chat_id, owner=user())
    # A model may use a call's id again, so a stale tab's answer could fit a later message.
    if turn.message_id != text_field("message_id", MAX_ID_LENGTH):
        raise TurnSuperseded("That approval is for an earlier answer.")
    turn.proceed(approvals=field("approvals"))
    return "", 202


@app.delete("/chats/<chat_id>/turn")
def stop(chat_id: str) -> ResponseReturnValue:
    hub.get(chat_id, owner=user()).cancel()
    return "", 204
