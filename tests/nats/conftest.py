import pytest

from essessey_sync.nats import connect
from tests.support.servers import nats_server


@pytest.fixture(scope="module")
def server():
    with nats_server() as running:
        yield running


@pytest.fixture
def conn(server):
    with connect(server.url, timeout=20) as connection:
        yield connection


@pytest.fixture
def own_server():
    """A server that the test may stop and start."""
    with nats_server() as running:
        yield running
