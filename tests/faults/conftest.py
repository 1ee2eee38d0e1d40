"""Clusters to break. `setup` names the server, and `kind` the store."""

import os
from contextlib import ExitStack

import pytest

from tests.support.cluster import Cluster, PostgresServer, RedisServer, SQLiteFile
from tests.support.redis_servers import RedisShards
from tests.support.servers import OUR_WORKER, gunicorn, nginx, postgres_server, redis_server
from tests.support.site import app_env
from tests.support.waiting import wait_until

DURABLE = "--appendonly", "yes", "--appendfsync", "always"


@pytest.fixture
def setup():
    return "ours"


@pytest.fixture(params=["sqlite", "redis", "cluster", "postgres"])
def kind(request):
    return request.param


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def store(kind, tmp_path, stack):
    if kind.endswith("sqlite"):
        return SQLiteFile(tmp_path)
    if kind == "postgres":
        return PostgresServer(stack.enter_context(postgres_server()))
    options = DURABLE if kind.startswith("durable-") else ()
    if kind.endswith("cluster"):
        return RedisServer(stack.enter_context(RedisShards(tmp_path, *options)))
    return RedisServer(stack.enter_context(redis_server(tmp_path, *options)))


@pytest.fixture
def serve(request, setup, store, tmp_path, stack):
    """Starts the cluster. Keywords that it does not name are the hub's."""
    servers = []

    def serve(*options, workers=2, threads=8, preload=True, env=None, **hub_options):
        env = app_env(tmp_path, **{"store": store.url} | hub_options) | (env or {})
        if "23" in setup:
            env |= request.getfixturevalue("gunicorn_23")
        server = gunicorn(
            "tests.apps.fault_app:app",
            *options,
            *["--preload"] * preload,
            worker="gthread" if "gthread" in setup else OUR_WORKER,
            workers=workers,
            threads=threads,
            env=env,
        )
        servers.append(stack.enter_context(server))
        front = stack.enter_context(nginx(server)) if "nginx" in setup else server
        wait_until(lambda: len(server.workers) == workers)
        cluster = Cluster(server, front, store, tmp_path, env)
        for worker in server.workers:
            assert cluster.stats(worker.pid)["pid"] == worker.pid
        return cluster

    yield serve
    for server in servers:
        print(server.log)
        assert "Traceback" not in server.log
        assert "holding a request thread" not in server.log


def pytest_collection_modifyitems(config, items):
    """Every server runs on SQLite and every store on our worker. ALL_SETUPS=1 crosses them."""

    def is_crossed(item):
        chosen = item.callspec.params if hasattr(item, "callspec") else {}
        return chosen.get("setup", "ours") != "ours" and chosen.get("kind", "sqlite") != "sqlite"

    if not os.environ.get("ALL_SETUPS"):
        config.hook.pytest_deselected(items=[item for item in items if is_crossed(item)])
        items[:] = [item for item in items if not is_crossed(item)]
