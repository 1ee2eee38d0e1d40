"""The site on this library. `flask_app()` and `django_app()` are factories for gunicorn."""

import os
from queue import SimpleQueue

from benchmarks.server import model

STORE = os.environ["STORE"]
_go = SimpleQueue()


def _say(tokens):
    def produce(pub):
        for token in tokens():
            pub.text(token)

    return produce


def route(hub, name, count):
    """Return the turn to stream, or None for an empty answer."""
    if name in ("fast", "paced"):
        return hub.start(_say(lambda: getattr(model, name)(count)), owner=1)
    if name == "join":
        return hub.get("shared", owner=1)
    if name == "open":
        hub.start(_say(lambda: model.paced(_go.get())), owner=1, stream_id="shared")
    elif name == "go":
        _go.put(count)
    return None


def flask_app():
    from flask import Flask, request

    from essessey_sync.flask import FlaskHub, sse_response

    app = Flask(__name__)
    hub = FlaskHub(app, store=STORE)

    @app.get("/<name>")
    def view(name):
        return sse_response(route(hub, name, int(request.args.get("count", 0))))

    return app


urlpatterns = []


def django_app():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.urls import path

    from essessey_sync.django import DjangoHub, sse_response

    middleware = ["essessey_sync.django.HubMiddleware"]
    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], MIDDLEWARE=middleware)
    hub = DjangoHub(STORE)

    def view(request, name):
        return sse_response(request, route(hub, name, int(request.GET.get("count", 0))))

    urlpatterns.append(path("<name>", view))
    return get_wsgi_application()
