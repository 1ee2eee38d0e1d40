import pytest

from tests.providers.hosts import Sdks


@pytest.fixture(scope="session")
def shared_sdks():
    return Sdks()


@pytest.fixture
def sdks(shared_sdks):
    yield shared_sdks
    shared_sdks.requests.clear()
