"""Each user has one conversation."""

import time

from django.http import HttpRequest, HttpResponse, HttpResponseBadRequest, HttpResponseBase
from django.shortcuts import render
from django.views import View

from chat.models import Exchange
from essessey_sync import ParsedStream, Publisher
from essessey_sync.django import DjangoHub, sse_response

STREAM = "chat"  # The owner scopes a stream's id, so every user can have the same one.


def save_answer(answer: ParsedStream) -> None:
    Exchange.objects.filter(message_id=answer.message_id).update(saved_answer=answer.to_dict())


hub = DjangoHub(on_lost=lambda turn: save_answer(turn.snapshot()))


def echo(pub: Publisher, question: str) -> None:
    """Stands in for a model. With a real one, this is `relay(pub, <its SDK's stream>)`."""
    pub.text("You said:")
    for word in question.split():
        time.sleep(0.2)
        pub.text(f" {word}")


def page(request: HttpRequest) -> HttpResponse:
    exchanges = Exchange.objects.filter(user_id=request.user.pk).order_by("pk")
    return render(request, "chat.html", {"exchanges": exchanges})


class TurnView(View):
    def post(self, request: HttpRequest) -> HttpResponse:
        question = request.POST.get("question", "").strip()
        if not question:
            return HttpResponseBadRequest("The form needs a question.")
        # Reserving comes first, so that a question that gets a 409 is not saved.
        with hub.create(stream_id=STREAM, owner=request.user.pk) as turn:
            Exchange.objects.create(
                user=request.user, message_id=turn.message_id, question=question
            )
            turn.start(lambda pub: echo(pub, question), on_finish=save_answer)
        return HttpResponse(status=202)

    def get(self, request: HttpRequest) -> HttpResponseBase:
        return sse_response(request, hub.get(STREAM, owner=request.user.pk))

    def delete(self, request: HttpRequest) -> HttpResponse:
        hub.get(STREAM, owner=request.user.pk).cancel()
        return HttpResponse(status=204)
