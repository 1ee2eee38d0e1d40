"""One contract over every binding: a turn produced under gunicorn reads the same on each."""

import urllib.request
from contextlib import ExitStack
from uuid import uuid4

import pytest

from essessey_sync import reassemble
from essessey_sync.nats import NatsSource, connect
from essessey_sync.sse import SSESource
from essessey_sync.ws import WebSocketSource
from tests.support.servers import gunicorn, nats_server
from tests.support.turns import published
from tests.ws.app import PRODUCERS
from tests.ws.helpers import APP, dial, start

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def servers():
    with (
        nats_server() as nats,
        gunicorn(APP, "--preload", env={"NATS_URL": nats.url}) as web,
        connect(nats.url, timeout=20) as conn,
    ):
        yield web, conn


def read_on_every_binding(web, conn, producer):
    name = uuid4().hex
    with ExitStack() as stack:
        # NATS keeps nothing, so its readers come first.
        sources = {
            "nats": NatsSource(conn, ("turns", name), idle_timeout=60),
            "nats to ws": WebSocketSource(stack.enter_context(dial(web, f"/{name}/relay"))),
        }
        path = start(web, producer, name)
        sources["ws"] = WebSocketSource(stack.enter_context(dial(web, f"{path}/ws")))
        sources["sse"] = SSESource(urllib.request.urlopen(f"{web.url}{path}/sse", timeout=60))
        return {binding: list(stack.enter_context(source)) for binding, source in sources.items()}


@pytest.mark.parametrize(
    ("producer", "status"),
    [
        ("rich_turn", "completed"),
        ("awkward", "completed"),
        ("long", "completed"),
        ("failing", "failed"),
        ("cancelled", "cancelled"),
    ],
)
def test_every_binding_gives_the_same_names_ids_bytes_and_message(servers, producer, status):
    readings = read_on_every_binding(*servers, producer)
    reference = readings.pop("sse")
    assert reassemble(reference).status == status
    for binding, events in readings.items():
        assert events == reference, binding
        assert reassemble(events) == reassemble(reference), binding


@pytest.mark.parametrize("producer", ["rich_turn", "awkward"])
def test_every_binding_gives_the_bytes_that_need_no_transport(servers, producer):
    def content(events):  # The start holds ids that each turn mints.
        return [(event.event, event.data) for event in events[1:]]

    expected = content(published(PRODUCERS[producer]))
    for binding, events in read_on_every_binding(*servers, producer).items():
        assert content(events) == expected, binding
