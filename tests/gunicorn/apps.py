"""Variants of the Flask test app, as factories for gunicorn."""

import fcntl
import resource
import threading
import time
from contextlib import suppress

from flask import Flask, request

from essessey_sync import spawn
from essessey_sync.flask import FlaskHub, sse_response
from tests.apps import scripts, wrapped
from tests.apps.flask_app import app


def _lazy(inner):
    """It calls neither the app nor `start_response` until the server reads the body."""

    def lazily(environ, start_response):
        yield from inner(environ, start_response)

    return lazily


def lazy_redactor():
    return _lazy(wrapped.wsgi_redactor())


def lazy_counter():
    return _lazy(wrapped.wsgi_counter())


def with_plain_sources():
    @app.post("/spawn")
    def spawned():
        return sse_response(spawn(scripts.producer(request.args)))

    @app.get("/events/<id>")
    def events(id):
        return sse_response(app.hub.get(id, owner=1).events())

    return app


def with_slow_saves(seconds):
    """Its saves wait for one database connection, and take that long."""
    slow, connection = Flask("slow"), threading.Lock()

    def save(turn):
        with connection:
            time.sleep(seconds)
            scripts.save(turn.snapshot())

    hub = FlaskHub(slow, on_end=save, **scripts.hub_options())

    @slow.post("/turn/<id>")
    def ask(id):
        return sse_response(hub.start(scripts.producer(request.args), stream_id=id, owner=1))

    return slow


def hoarding():
    """The application has taken all the descriptors that streams would get."""

    @app.before_request
    def hoard():
        with suppress(OSError):
            while True:
                fcntl.fcntl(2, fcntl.F_DUPFD, 64)

    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    return app
