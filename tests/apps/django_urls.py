from django.http import HttpResponse, JsonResponse
from django.urls import path

from essessey_sync.django import DjangoHub, client_js, sse_response, websocket_response
from tests.apps import scripts

hub = DjangoHub()


def ask(request, id):
    produce = scripts.producer(request.GET)
    return sse_response(request, hub.start(produce, stream_id=id, owner=1, on_finish=scripts.save))


def turn(request, id):
    if request.method == "POST":
        return ask(request, id)
    if request.method == "DELETE":
        hub.get(id, owner=1).cancel()
        return HttpResponse(status=204)
    return sse_response(request, hub.get(id, owner=1))


def websocket(request, id=None):
    what = hub.watch(owner=1) if id is None else hub.find(id, owner=1)
    response = websocket_response(request, what, hide=request.GET.getlist("hide") or None)
    response.set_cookie("seen", "1")
    return response


urlpatterns = [
    path("ws", websocket),
    path("ws/<id>", websocket),
    path("turn/<id>", turn),
    path("ask/<id>", ask),
    path("stats", lambda request: JsonResponse(scripts.stats(hub))),
    path("essessey/client.js", client_js),
]
