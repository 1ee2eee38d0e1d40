"""A worker is the same size after many turns as before them."""

import json

import psutil
import pytest

from tests.support.servers import OUR_WORKER, gunicorn
from tests.support.site import APPS, app_env, message, read_until_text, request, stats, stream
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def use(site, ids):
    for id in ids:
        with stream(site, "POST", f"/turn/{id}?count=20&pad=1000") as source:
            read_until_text(source)
        assert message(site, "GET", f"/turn/{id}").status == "completed"
    wait_until(lambda: request(site, "GET", f"/turn/{id}").status == 404)


@pytest.mark.parametrize("worker", ["gthread", OUR_WORKER])
def test_threads_descriptors_and_memory_return_after_1000_turns_and_disconnects(tmp_path, worker):
    env = app_env(tmp_path, ttl=1.5) | {"PYTHONTRACEMALLOC": "1"}
    with gunicorn(APPS["flask"], worker=worker, threads=1, env=env) as site:
        process = psutil.Process(stats(site)["pid"])

        def footprint():
            with request(site, "GET", "/footprint") as response:
                return json.load(response) | {"descriptors": process.num_fds()}

        use(site, ["warm-up"])
        before = wait_until(
            lambda: "essessey-keeper" not in (now := footprint())["threads"] and now
        )
        use(site, range(1000))  # 20 MB of text.

        def is_back():
            now = footprint()
            return (
                now["threads"] == before["threads"]
                and now["descriptors"] <= before["descriptors"]
                and now["bytes"] < before["bytes"] + 400_000
            )

        wait_until(is_back, interval=0.2)
