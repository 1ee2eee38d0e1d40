"""Every release must open what the first one wrote. Never edit the samples: add new ones.

redis.jsonl has a command on each line, with a character for each byte, and sets no expiry.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from redis import Redis

from essessey_sync import ANYONE, Event, Hub, reassemble, stores
from tests.support.servers import redis_server

SAMPLES = Path(__file__).with_name("format-1")
EVENTS = {
    stream_id: [Event(name, data.encode(), id) for name, data, id in events]
    for stream_id, events in json.loads((SAMPLES / "events.json").read_text()).items()
}


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.slow)])
def url(request, tmp_path):
    if request.param == "sqlite":
        with closing(sqlite3.connect(tmp_path / "turns.db")) as db:
            db.executescript((SAMPLES / "sqlite.sql").read_text())
        yield f"sqlite:///{tmp_path}/turns.db"
        return
    with redis_server(tmp_path) as server, Redis.from_url(server.url) as client:
        for line in (SAMPLES / "redis.jsonl").read_text().splitlines():
            command, *arguments = json.loads(line)
            client.execute_command(command, *(word.encode("latin-1") for word in arguments))
        yield server.url


@pytest.fixture
def hub(url):
    with closing(Hub(url, lease=1)) as hub:
        yield hub


def test_ended_turns_replay_and_resume_byte_for_byte(hub):
    for stream_id, owner in (("completed", ANYONE), ("reaped", "ann")):
        turn, events = hub.get(stream_id, owner=owner), EVENTS[stream_id]
        assert list(turn.events()) == events
        assert list(turn.events(events[2].id)) == events[3:]


def test_live_turns_can_be_claimed_and_reaped(hub):
    waiting = hub.get("unclaimed", owner="ann")
    hub.run(waiting.id, lambda pub: pub.text(pub.model))
    assert waiting.result(30).text == "model"
    orphan = reassemble(hub.get("orphaned", owner="ann").events())
    assert (orphan.text, orphan.error.type) == ("So far", "producer_lost")


def test_a_plain_stream_can_be_read_and_continued(url):
    second, third = Event("second", b'{"n":2}'), Event("third", b"{}", "3")
    with stores.from_url(url) as store:
        store.append("plain", third)
        assert store.since("plain", "1") == ([second, third], True)
