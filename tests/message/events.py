"""Events spelled out in full, as another producer would send them."""

import json

from essessey_sync import Event


def event(name, /, **fields):
    return Event(name, json.dumps({"type": name, **fields}).encode())


def start(id="m", **fields):
    return event("message_start", message={"id": id, "model": "x", **fields})


def block(index, type, **fields):
    return event("content_block_start", index=index, content_block={"type": type, **fields})


def call(index, id="c", **fields):
    return block(index, "tool_use", **{"id": id, "name": "f", "input": {}, **fields})


def delta(index, type, **fields):
    return event("content_block_delta", index=index, delta={"type": type, **fields})


def text(index, chunk):
    return delta(index, "text_delta", text=chunk)


def arguments(index, fragment):
    return delta(index, "input_json_delta", partial_json=fragment)


def stop(index):
    return event("content_block_stop", index=index)


def ending(reason="end_turn", **usage):
    return event("message_delta", delta={"stop_reason": reason}, usage=usage), event("message_stop")


def error():
    return event("error", error={"type": "overloaded_error", "message": "Overloaded"})


def failing_after(events):
    yield from events
    raise ConnectionResetError("reset by peer")


HELLO = [start(), block(0, "text"), text(0, "Hello")]
