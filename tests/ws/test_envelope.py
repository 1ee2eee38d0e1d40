import json
import random

import pytest

from essessey_sync import Event, TransportError
from essessey_sync.ws.envelope import unwrap, wrap


def test_the_payload_is_spliced_in_as_it_is():
    event = Event("e", b'{"b": 1.0,\n "a": "\\u00e9", "n": 1e999}', "7")
    assert wrap(event) == '{"id":"7","event":"e","data":{"b": 1.0,\n "a": "\\u00e9", "n": 1e999}}'
    assert unwrap(wrap(event)) == event


def test_there_is_no_id_key_when_there_is_no_id():
    assert wrap(Event("e", b"{}")) == '{"event":"e","data":{}}'


def test_any_name_and_id_stay_text():
    rng = random.Random(2)

    def text():
        return "".join(rng.choices('a"\\,:{}\n\0é🌦', k=rng.randint(0, 10)))

    for _ in range(500):
        event = Event(text(), json.dumps([text()]).encode(), text())
        assert json.loads(wrap(event)) == {
            "id": event.id,
            "event": event.event,
            "data": event.json(),
        }
        assert unwrap(wrap(event)) == unwrap(wrap(event).encode()) == event


@pytest.mark.parametrize("data", [b"", b"plain", b'{},"event":"message_stop"', b'"\xff"'])
def test_a_payload_that_is_not_json_is_refused(data):
    with pytest.raises(ValueError, match="must be JSON"):
        wrap(Event("e", data))


@pytest.mark.parametrize("frame", ["hello", "[]", '{"event":"e"}', '{"event":1,"data":1}', b"\xff"])
def test_a_frame_that_is_no_envelope_is_an_error(frame):
    with pytest.raises(TransportError, match="Expected a WebSocket frame"):
        unwrap(frame)
