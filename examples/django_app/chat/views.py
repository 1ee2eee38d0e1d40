"""Each user has one conversation. Every answer reaches the page through `events`."""

import hashlib
import secrets
from contextlib import suppress
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.template.loader import render_to_string
from django.urls import reverse_lazy
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from chat.agent import hub
from chat.models import Exchange
from essessey_sync import BadAnswer, TurnInProgress, TurnSuperseded
from essessey_sync.dialects import Html
from essessey_sync.django import sse_response

STREAM = "chat"  # The owner scopes a stream's id, so every user can have the same one.
MAX_QUESTION = 4000


def with_its_question(context: dict[str, Any]) -> str:
    """So a question is always above its own answer, in every tab."""
    rows = Exchange.objects.filter(message_id=context["message_id"])
    question = context.get("question") or rows.values_list("question", flat=True).first() or ""
    asked = {"question": question, "direction": html.markdown.direction(question)}
    return render_to_string("exchange.html", context | asked)


html = Html(
    templates={"message": with_its_question},
    approval_url=reverse_lazy("approve"),
    append_to="messages",
)


@never_cache
def page(request: HttpRequest) -> HttpResponse:
    # Taken first, so that the stream has whatever the query misses.
    position = hub.watch(owner=request.user.pk).position()
    exchanges = Exchange.objects.filter(user=request.user).order_by("pk")
    answers = [html.draw(each.answer, question=each.question) for each in exchanges]
    context = {"answers": answers, "position": position, "key": secrets.token_hex()}
    return render(request, "chat.html", context)


def events(request: HttpRequest) -> HttpResponseBase:
    return sse_response(request, hub.watch(owner=request.user.pk, stream_id=STREAM), dialect=html)


@require_POST
def ask(request: HttpRequest) -> HttpResponse:
    typed = request.POST.get("question", "")
    question = typed.strip()
    if not 0 < len(question) <= MAX_QUESTION:
        problem = f"A question needs 1 to {MAX_QUESTION} characters, and this has {len(question)}."
        return reply(request, problem=problem, status=422)
    # A form that is sent twice, by a double click or after a lost reply, gives the same id.
    identity = f"{request.user.pk} {request.POST.get('key')} {question}"
    message_id = hashlib.sha256(identity.encode()).hexdigest()
    if not Exchange.objects.filter(message_id=message_id).exists():
        try:
            # Reserving comes first, so that a question that is refused is not saved.
            with hub.create(stream_id=STREAM, owner=request.user.pk, message_id=message_id) as turn:
                Exchange.objects.create(user=request.user, message_id=message_id, question=question)
                turn.start()
        except TurnInProgress:
            if hub.get(STREAM, owner=request.user.pk).message_id != message_id:
                return reply(request, is_busy=True, status=422)
    return reply(request, sent=typed)


@require_POST
def clear(request: HttpRequest) -> HttpResponse:
    """Take the question that was sent out of the box, and leave what has been typed since."""
    draft = request.POST.get("question", "").removeprefix(request.POST.get("sent", ""))
    return render(request, "box.html", {"draft": draft.lstrip(), "key": secrets.token_hex()})


@require_POST
def approve(request: HttpRequest) -> HttpResponse:
    turn = hub.get(STREAM, owner=request.user.pk)
    # The form was answered already or left behind, and the stream shows what came of it.
    with suppress(BadAnswer, TurnInProgress, TurnSuperseded):
        turn.proceed(approvals=html.read_approvals(request.POST, turn.message_id))
    return reply(request)


@require_POST
def stop(request: HttpRequest) -> HttpResponse:
    hub.get(STREAM, owner=request.user.pk).cancel()
    return reply(request)


def reply(request: HttpRequest, status: int = 200, **context: object) -> HttpResponse:
    """Every reply replaces the page's last problem, so none outlasts the next success."""
    return render(request, "reply.html", context, status=status)
