"""Dialects with no server."""

import json
import threading
import time

from essessey_sync import Event
from essessey_sync.dialects import ContentAdded, Dialect, Translator, TurnEnded, find_dialect
from essessey_sync.dialects.sources import translated
from essessey_sync.dialects.translation import Form


def translate(events, dialect):
    """Return what a live reader of these events gets. `dialect` is a name or an object."""
    return list(translated(iter(events), Form(find_dialect(dialect))))


class Transcript(Dialect):
    """A dialect as an application would write one: it is not quick, and its client resumes."""

    resumes = True

    def __init__(self, interval=0.0):
        self.interval = interval
        self.threads = set()
        self.changes = 0

    def __repr__(self):
        return "Transcript"

    def translator(self, reading):
        return _Transcriber(self, reading)

    def nothing_to_send(self):
        return [Event("close", b"")]


class _Transcriber(Translator):
    def __init__(self, dialect, reading):
        self._dialect, self._reading, self._held = dialect, reading, []

    def translate(self, change):
        self._dialect.threads.add(threading.current_thread().name)
        self._dialect.changes += 1
        match change:
            case ContentAdded(_, "boom"):
                raise RuntimeError("The template is broken.")
            case ContentAdded(_, content):
                self._held.append(content)
            case TurnEnded():
                saved = json.dumps(self._reading.message.snapshot().to_dict())
                return [*self.flush(), Event("end", saved.encode())]
        return ()

    def flush(self):
        held, self._held = "".join(self._held), []
        return [Event("text", held.encode())] if held else []


def read_until(response, is_enough, timeout=30):
    """Return a response's text once it is enough, and close the response."""
    text, deadline = "", time.monotonic() + timeout
    with response:
        for chunk in response.response:
            if is_enough(text := text + chunk.decode()):
                return text
            assert time.monotonic() < deadline, text
    raise AssertionError(f"The response ended with: {text}")
