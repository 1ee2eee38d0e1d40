"""The client's two short ways, against the general ones."""

import http.client
import io
import random
from types import SimpleNamespace

import pytest
import urllib3

from essessey_sync import EssesseyError, Event
from essessey_sync.sse import endpoint, resumption
from essessey_sync.sse.resumption import Resumption


class Trickle(io.RawIOBase):
    def __init__(self, data, chance):
        self._data, self._chance = io.BytesIO(data), chance

    def readable(self):
        return True

    def readinto(self, buffer):
        return self._data.readinto(memoryview(buffer)[: self._chance.randint(1, 90)])


def read_body(body, seed):
    raw = Trickle(
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n" + body, random.Random(seed)
    )
    inner = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BufferedReader(raw)))
    inner.begin()
    response = urllib3.HTTPResponse(inner, inner.getheaders(), 200, preload_content=False)
    chunks = []
    try:
        chunks += endpoint.Endpoint("http://127.0.0.1/", {}, 1)._chunks(response)
    except endpoint.Dropped:
        chunks.append(b"(dropped)")
    return chunks


def test_chunks_that_are_taken_together_are_the_same_bytes_in_fewer_reads(monkeypatch):
    bodies = []
    for chance in map(random.Random, range(300)):
        pieces = [bytes(chance.choices(b"a0\r\n", k=chance.randint(1, 20))) for _ in range(12)]
        forms = [b"%x\r\n%b\r\n"] * 40 + [b"%X;a\r\n%b\r\n", b"%x\r\n%b!!", b"?%x\r\n%b\r\n"]
        body = b"".join(chance.choice(forms) % (len(piece), piece) for piece in pieces)
        bodies.append(chance.choice([body + b"0\r\n\r\n", body[: chance.randrange(len(body))]]))
    short = [read_body(body, seed) for seed, body in enumerate(bodies)]
    monkeypatch.setattr(endpoint, "HTTPResponse", None)
    general = [read_body(body, seed) for seed, body in enumerate(bodies)]
    assert list(map(b"".join, short)) == list(map(b"".join, general))
    assert sum(map(len, short)) < sum(map(len, general))


def admissions(seed):
    chance, reader, number = random.Random(seed), Resumption(), 0
    for _ in range(40):
        if chance.random() < 0.08:
            reader.reconnected()
            number = chance.choice([number, chance.randint(0, number)])
        number = max(1, number + chance.choices([1, 0, -2, 2], [100, 4, 2, 0.5])[0])
        odd = chance.choice(["ping", "error", "message_start", "other"])
        name = "message_start" if number == 1 else odd if chance.random() < 0.03 else "delta"
        try:
            yield reader.admit(Event(name, b"%d" % number, f"e.{number}")), reader.last_event_id
        except EssesseyError as error:
            yield repr(error)
            return


@pytest.mark.parametrize("first_seed", [0, 1000])
def test_a_run_of_counted_events_is_admitted_as_each_would_be(first_seed, monkeypatch):
    seeds = range(first_seed, first_seed + 300)
    short = [list(admissions(seed)) for seed in seeds]
    monkeypatch.setattr(
        resumption, "_CHECKED_NAMES", {"message_start", "error", "ping", "other", "delta"}
    )
    assert [list(admissions(seed)) for seed in seeds] == short
