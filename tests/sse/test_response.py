import pytest

from essessey_sync import Event, EventQueue, pipe, reassemble, spawn
from essessey_sync.sse import HEADERS, SSESource, body, frame
from tests.support.turns import published, rich_turn
from tests.support.waiting import in_thread

EVENTS = published(rich_turn)


def is_comment(chunk):
    return chunk.startswith(b":") and chunk.count(b"\n") == 1


def test_the_headers_stop_buffering_and_leave_the_connection_to_the_server():
    assert HEADERS["Content-Type"].startswith("text/event-stream")
    assert (HEADERS["X-Accel-Buffering"], HEADERS["Content-Encoding"]) == ("no", "identity")
    assert "Connection" not in HEADERS


@pytest.mark.parametrize("kind", [list, iter])
def test_a_body_carries_any_iterable_of_events(kind):
    assert list(SSESource(body(kind(EVENTS)))) == EVENTS


def test_the_first_bytes_do_not_wait_for_an_event():
    assert is_comment(next(body(EventQueue(), heartbeat=1000)))
    assert is_comment(next(body(iter(EventQueue()))))


def test_ready_events_make_one_chunk_and_a_lone_one_is_not_held_back():
    queue = EventQueue()
    chunks = body(queue, heartbeat=1000)
    pipe(EVENTS[:5], queue)
    assert next(chunks) == b"".join(map(frame, EVENTS[:5]))
    queue.emit(EVENTS[5])
    assert next(chunks) == frame(EVENTS[5])


def test_a_quiet_source_gets_comment_lines():
    chunks = body(EventQueue(), heartbeat=0.01)
    assert all(is_comment(next(chunks)) for _ in range(3))
    with pytest.raises(ValueError, match="heartbeat"):
        body([], heartbeat=0)


def test_closing_a_body_that_never_started_frees_everything_once():
    queue, calls = EventQueue(), []
    chunks = body(queue)
    chunks.call_on_close(lambda: calls.append("closed"))
    chunks.close()
    chunks.close()
    assert queue.closed and calls == ["closed"] and list(chunks) == []


def test_close_callbacks_run_even_if_the_source_fails_to_close():
    class Stubborn(EventQueue):
        def close(self):
            raise OSError

    chunks, calls = body(Stubborn()), []
    chunks.call_on_close(lambda: calls.append("closed"))
    with pytest.raises(OSError):
        chunks.close()
    assert calls == ["closed"]


def test_closing_from_another_thread_ends_a_waiting_body():
    chunks = body(EventQueue(), heartbeat=1000)
    next(chunks)
    reader = in_thread(list, chunks)
    chunks.close()
    assert reader.result(20) == []


def test_a_detached_source_is_left_to_its_new_writer():
    queue = EventQueue()
    chunks = body(queue)
    assert chunks.detach() is queue
    assert list(chunks) == []
    chunks.close()
    queue.emit(Event("e", b""))


def test_a_spawned_turn_ends_its_body():
    assert (
        reassemble(SSESource(b"".join(body(spawn(rich_turn))))).blocks == reassemble(EVENTS).blocks
    )


def test_a_generator_of_text_is_refused_with_what_to_pass():
    with pytest.raises(TypeError, match=r"got str.*spawn"):
        list(body(word for word in ["Hello"]))
