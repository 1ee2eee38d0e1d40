import random
import subprocess
import sys

import nats
import pytest

from essessey_sync import ConfigurationError, Event
from essessey_sync.nats import NatsSink, envelope
from tests.support.turns import published, rich_turn


class Recorder:
    def __init__(self):
        self.messages = []

    def publish(self, subject, data, headers=None):
        self.messages.append((subject, data, headers))


def test_the_raw_payload_goes_on_the_events_subject_with_its_id_in_a_header():
    client, events = Recorder(), published(rich_turn)
    sink = NatsSink(client, "chat.c1")
    for event in events:
        sink.emit(event)
    assert client.messages == [
        (f"chat.c1.{event.event}", event.data, {"Essessey-Id": event.id, "Essessey-Seq": str(n)})
        for n, event in enumerate(events, 1)
    ]


def test_a_client_that_takes_no_headers_still_gets_the_payloads():
    sent = []

    class Bare:
        def publish(self, subject, data):
            sent.append((subject, data))

    NatsSink(Bare(), "p").emit(Event("ping", b"{}", "1"))
    assert sent == [("p.ping", b"{}")]


def test_an_async_client_is_refused():
    with pytest.raises(TypeError, match="async"):
        NatsSink(nats.NATS(), "p")


def test_an_async_client_behind_a_plain_method_is_refused_at_the_first_event():
    class Wrapped:
        def publish(self, *args, **kwargs):
            return nats.NATS().publish(*args, **kwargs)

    with pytest.raises(TypeError, match="async"):
        NatsSink(Wrapped(), "p").emit(Event("ping", b"{}"))


def test_a_url_in_place_of_a_client_is_refused():
    with pytest.raises(TypeError, match="publish"):
        NatsSink("nats://127.0.0.1", "p")


@pytest.mark.parametrize(
    "prefix",
    [
        "",
        "a.*",
        "a.>",
        "a*b",
        "a..b",
        ".a",
        "a.",
        "a b",
        "a\tb",
        "a\r\nPUB x",
        "é" * 600,
        ("a", ""),
    ],
    ids=lambda prefix: ascii(prefix)[:20],
)
def test_a_prefix_that_is_not_one_literal_subject_is_refused(prefix):
    with pytest.raises(ConfigurationError, match="subject"):
        NatsSink(Recorder(), prefix)


@pytest.mark.parametrize("prefix", [None, b"chat", ("chat", None)])
def test_a_prefix_of_the_wrong_type_is_refused(prefix):
    with pytest.raises(TypeError, match="prefix"):
        NatsSink(Recorder(), prefix)


def test_any_text_stays_one_token_and_reads_back():
    rng = random.Random(4)

    def text():
        return "".join(rng.choices("a.*> \t\r\n\0%2E:é🌦", k=rng.randint(1, 12)))

    for _ in range(500):
        client, event = Recorder(), Event(text(), b"1", rng.choice([None, "", text()]))
        NatsSink(client, ("chat", text())).emit(event)
        [(subject, data, headers)] = client.messages
        assert subject.count(".") == 2
        assert not set(subject + "".join(headers.values())) & set("*> \t\r\n\0")
        assert envelope.read(subject, data, headers) == (event, 1)


def test_an_event_with_no_name_is_refused():
    with pytest.raises(ValueError, match="name"):
        NatsSink(Recorder(), "p").emit(Event("", b"{}"))


def test_only_connect_needs_the_extra():
    script = (
        "import sys; sys.modules['nats'] = None\n"
        "from essessey_sync.nats import connect\n"
        "print('imported'); connect('nats://127.0.0.1')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "imported\n"
    assert "essessey-sync[nats]" in done.stderr
