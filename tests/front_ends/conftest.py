import secrets
from pathlib import Path

import pytest

from tests.dialects.node import driver, install
from tests.support.servers import OUR_WORKER, gunicorn


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("front_ends")


@pytest.fixture(scope="session")
def server(scratch):
    install(Path(__file__).parent)
    env = {"SCRATCH": str(scratch)}
    with gunicorn("tests.front_ends.app:app", worker=OUR_WORKER, env=env) as server:
        yield server


@pytest.fixture
def chat():
    """The id of a new stream."""
    return secrets.token_hex(8)


@pytest.fixture(scope="module")
def node():
    with driver(Path(__file__).parent) as node:
        yield node
