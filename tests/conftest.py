"""Fixtures that several folders share."""

import os
import secrets
import sys
from pathlib import Path

import pytest

from essessey_sync import Hub, InMemorySink, Publisher, stores
from tests.support.corpus import ROOT
from tests.support.redis_servers import RedisShards
from tests.support.servers import chromium, missing, pgbouncer_server, postgres_server, redis_server


@pytest.fixture
def sink():
    return InMemorySink()


@pytest.fixture
def pub(sink):
    return Publisher(sink)


# Not for the session: Playwright's event loop would stay running under other modules' tests.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def gunicorn_23():
    """What to add to a server's environment to run gunicorn 23."""
    folder = Path(sys.prefix, "gunicorn-23")
    if not folder.is_dir():
        missing(f"gunicorn 23 is not installed: pip install --target {folder} gunicorn==23.0.0")
    return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "GUNICORN_VERSION": "23"}


@pytest.fixture(scope="session")
def redis(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    with RedisShards(tmp_path_factory.mktemp("shards")) as servers:
        yield servers


@pytest.fixture(scope="session")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture(scope="session")
def pgbouncer(postgres):
    with pgbouncer_server(postgres) as server:
        yield server


_SERVED = [pytest.param(name, marks=pytest.mark.slow) for name in ("redis", "cluster", "postgres")]


@pytest.fixture(params=["memory", "sqlite", *_SERVED])
def store_url(request, tmp_path):
    """The URL of an empty store. A test may also ask for "pgbouncer"."""
    if request.param == "memory":
        return "memory://"
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/turns.db"
    server = request.getfixturevalue("shards" if request.param == "cluster" else request.param)
    return f"{server.url}?prefix=t{secrets.token_hex(6)}"


@pytest.fixture
def make_hub(store_url):
    """Makes hubs on one store. Each has its own logs and threads, as another process would."""
    in_memory = stores.from_url(store_url) if store_url == "memory://" else None
    hubs = []

    def make(**options):
        hubs.append(Hub(in_memory or store_url, **options))
        return hubs[-1]

    yield make
    for hub in hubs:
        hub.close(0)


@pytest.fixture
def hub(make_hub):
    return make_hub()
