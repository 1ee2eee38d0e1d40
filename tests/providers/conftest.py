import pytest

from essessey_sync import InMemorySink, Publisher
from tests.providers.hosts import Sdks


@pytest.fixture
def sink():
    return InMemorySink()


@pytest.fixture
def pub(sink):
    return Publisher(sink)


@pytest.fixture(scope="session")
def shared_sdks():
    return Sdks()


@pytest.fixture
def sdks(shared_sdks):
    yield shared_sdks
    shared_sdks.requests.clear()
