"""A client for the apps in tests/apps."""

import http.client
import json
from contextlib import closing

from essessey_sync import reassemble
from essessey_sync.sse import SSESource

APPS = {"flask": "tests.apps.flask_app:app", "django": "tests.apps.django_app:app"}


def app_env(scratch, **hub_options):
    return {"SCRATCH": str(scratch), "HUB": json.dumps(hub_options)}


def records(scratch, kind):
    """What the app wrote down: "started", "finished" or "lost"."""
    path = scratch / kind
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def request(server, method, path, *, after=None, headers=None, timeout=30):
    """Return the response, unread, on a connection that closes with it."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=timeout)
    headers = {"Accept-Encoding": "gzip", **(headers or {})}
    with closing(connection):
        connection.request(
            method, path, headers=headers | ({"Last-Event-ID": after} if after else {})
        )
        response = connection.response_class(connection.sock, method=method)
        response.begin()
        return response


def stream(server, method, path, **options):
    response = request(server, method, path, **options)
    assert response.status == 200, (response.status, response.read())
    return SSESource(response)


def read_until_text(source):
    """Return the events up to the first delta."""
    events = []
    for event in source:
        events.append(event)
        if event.event == "content_block_delta":
            return events
    raise AssertionError(f"the stream ended with no text: {events}")


def message(server, method, path, **options):
    with stream(server, method, path, **options) as source:
        return reassemble(source)


def stats(server):
    with request(server, "GET", "/stats", headers={"Accept-Encoding": "identity"}) as response:
        return json.load(response)
