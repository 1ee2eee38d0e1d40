"""Every dialect, hidden view and watch, under our worker with one request thread."""

import secrets
from contextlib import ExitStack

import pytest
from websockets.sync.client import connect

from essessey_sync import reassemble
from essessey_sync.dialects import DIALECTS
from tests.dialects.marked import MARKER
from tests.support.servers import OUR_WORKER, gunicorn
from tests.support.site import app_env, read_until_text, request, stats, stream
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("views")


@pytest.fixture(scope="module")
def server(scratch):
    env = app_env(scratch, store=f"sqlite:///{scratch}/turns.db")
    with gunicorn(
        "tests.dialects.apps:hiding_app()", worker=OUR_WORKER, threads=1, env=env
    ) as server:
        yield server


@pytest.fixture
def chat():
    return secrets.token_hex(8)


def until(source, text):
    """Return the events up to the one that holds `text`."""
    events = []
    while not (events and text in events[-1].data):
        events.append(next(source))
    return events


def test_no_form_holds_a_thread_or_sends_what_is_hidden(server, scratch, chat):
    forms = ["", "transcript", *DIALECTS]
    with ExitStack() as stack:

        def opened(method, path):
            return stack.enter_context(stream(server, method, path))

        readers = [opened("GET", f"/watch/{chat}?dialect={form}") for form in forms[:2]]
        readers += [opened("POST", f"/turn/{chat}")]
        readers += [opened("GET", f"/turn/{chat}?dialect={form}") for form in forms]
        sent = [until(reader, b"waiting") for reader in readers]
        late = [opened("GET", f"/turn/{chat}?dialect={form}") for form in forms]
        count = len(readers + late)
        wait_until(lambda: stats(server)["taken_over"] == stats(server)["readers"] == count)
        (scratch / chat).touch()
        sent += [until(reader, b"the end") for reader in readers + late]
    assert MARKER not in repr(sent)
    wait_until(lambda: stats(server)["readers"] == 0)


def test_a_repeated_post_goes_on_after_its_id_and_starts_no_turn(server, scratch, chat):
    with stream(server, "POST", f"/turn/{chat}") as first:
        had = read_until_text(first)
    with stream(server, "POST", f"/turn/{chat}", after=had[-1].id) as again:
        wait_until(lambda: stats(server)["taken_over"] == 1)
        (scratch / chat).touch()
        events = [*had, *again]
    with stream(server, "GET", f"/turn/{chat}") as whole:
        assert events == list(whole)
    with request(server, "POST", f"/turn/{chat}", after=events[-1].id) as over:
        assert over.status == 204


def test_a_watch_that_reconnects_gets_the_turn_that_it_missed(server, scratch, chat):
    with stream(server, "GET", f"/watch/{chat}") as watch:
        ping = next(watch)
    (scratch / chat).touch()
    with stream(server, "POST", f"/turn/{chat}") as turn:
        message = reassemble(turn)
    with stream(server, "GET", f"/watch/{chat}", after=ping.id) as watch:
        assert reassemble(until(watch, b"message_stop")) == message


def test_a_websocket_sends_nothing_hidden_from_any_resume_point(server, scratch, chat):
    def frames(query):
        with connect(f"ws://127.0.0.1:{server.port}/ws/{chat}?{query}", proxy=None) as client:
            return "".join(client)

    (scratch / chat).touch()
    with stream(server, "POST", f"/turn/{chat}") as turn:
        turn_id, _, count = list(turn)[-1].id.partition(".")
    for number in range(0, int(count) - 5, 3):
        sent = frames(f"last_event_id={turn_id}.{number}")
        assert "the end" in sent and MARKER not in sent
