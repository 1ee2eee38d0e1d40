"""A chat whose answers survive a dropped connection or a reload. Run it with `make demo`."""

import os
import secrets
from pathlib import Path
from typing import Any

from flask import Flask, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from history import History
from models import choose_model
from tools import TOOLS

from essessey_sync import PublicError, Publisher
from essessey_sync.flask import FlaskHub, sse_response
from essessey_sync.providers import relay, run_tools, to_messages

MAX_ROUNDS = 8
MAX_QUESTION_LENGTH = 8000

app = Flask(__name__)
data = Path(os.environ.get("DEMO_DATA") or app.instance_path).resolve()
data.mkdir(mode=0o700, parents=True, exist_ok=True)
history = History(data / "chats.db")
app.config.update(
    SECRET_KEY=history.session_secret(),
    SESSION_COOKIE_NAME="essessey_demo",
    SESSION_COOKIE_SAMESITE="Lax",
    MAX_CONTENT_LENGTH=128 * 1024,
)
hub = FlaskHub(
    app,
    store=f"sqlite:///{data}/turns.db",
    on_lost=lambda turn: history.save_answer(turn.snapshot()),
)
model = choose_model()


def answer(pub: Publisher, messages: list[Any]) -> None:
    """The tool loop. It runs on a background thread, whether or not anyone is connected."""
    for _ in range(MAX_ROUNDS):
        this_turn = to_messages(pub.snapshot(), model.format)
        reply = relay(pub, model.stream(messages + this_turn))
        if not run_tools(pub, reply, TOOLS):
            return
    raise PublicError(f"The model was still calling tools after {MAX_ROUNDS} rounds.")


def user() -> str:
    """Stands in for a login: each browser is its own user."""
    return str(session.setdefault("user", secrets.token_urlsafe(16)))


@app.get("/")
def home() -> ResponseReturnValue:
    return redirect(url_for("page", chat_id=session.get("chat") or secrets.token_hex(6)))


@app.get("/chats/<chat_id>")
def page(chat_id: str) -> ResponseReturnValue:
    user()
    session["chat"] = chat_id
    return render_template(
        "chat.html", model=model, new_chat=secrets.token_hex(6), max_length=MAX_QUESTION_LENGTH
    )


@app.get("/chats/<chat_id>/history")
def exchanges(chat_id: str) -> ResponseReturnValue:
    return history.exchanges(user(), chat_id), {"Cache-Control": "no-store"}


@app.post("/chats/<chat_id>/turn")
def ask(chat_id: str) -> ResponseReturnValue:
    body = request.get_json()  # Another site's form cannot send JSON, so this also stops CSRF.
    question = body.get("question") if isinstance(body, dict) else None
    if not isinstance(question, str) or not 0 < len(question.strip()) <= MAX_QUESTION_LENGTH:
        message = f"A question is text of 1 to {MAX_QUESTION_LENGTH} characters."
        return {"error": {"type": "bad_question", "message": message}}, 400

    # Reserving comes first, so that a question that gets a 409 is not saved.
    with hub.create(stream_id=chat_id, owner=user(), model=model.name) as turn:
        history.save_question(user(), chat_id, turn.message_id, question)
        messages = []
        for exchange in history.exchanges(user(), chat_id):
            messages.append({"role": "user", "content": exchange["question"]})
            if exchange["answer"]:
                messages += to_messages(exchange["answer"], model.format)
        turn.start(lambda pub: answer(pub, messages), on_finish=history.save_answer)
    return "", 202


@app.get("/chats/<chat_id>/turn")
def follow(chat_id: str) -> ResponseReturnValue:
    return sse_response(hub.get(chat_id, owner=user()))


@app.delete("/chats/<chat_id>/turn")
def stop(chat_id: str) -> ResponseReturnValue:
    hub.get(chat_id, owner=user()).cancel()
    return "", 204
