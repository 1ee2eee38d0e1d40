"""A model host on loopback, and a turn with one tool call in each format."""

import json
import threading
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.providers.hosts import DONE, call, chunk, message, response_event, sse, text_block
from tests.support.waiting import in_thread


class Silence(NamedTuple):
    """Send this much of the body, or not even the headers, and then wait for the client to go."""

    body: bytes | None = None


class Refusal(NamedTuple):
    status: int
    body: dict
    headers: tuple = ()


class LoopbackHost(ThreadingHTTPServer):
    """Gives the answers that `play` was given, one for each request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers, self.requests, self.clients = deque(), [], set()
        self.silent, self.hung_up = threading.Event(), threading.Event()
        in_thread(self.serve_forever, 0.01)

    def play(self, *answers):
        self.answers.extend(answers)

    def __exit__(self, *exc_info):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        host = self.server
        host.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        host.clients.add(self.client_address)
        answer = host.answers.popleft()
        if isinstance(answer, Refusal):
            body = json.dumps(answer.body).encode()
            self._begin(answer.status, "application/json", body, answer.headers)
        elif (body := getattr(answer, "body", answer)) is not None:
            self._begin(200, "text/event-stream", body)
        if isinstance(answer, Silence):
            host.silent.set()
            with suppress(ConnectionError):
                self.rfile.read()
            host.hung_up.set()
        else:
            self.wfile.write(b"0\r\n\r\n")

    def _begin(self, status, content_type, body, headers=()):
        self.send_response(status)
        for header in ("content-type", content_type), ("transfer-encoding", "chunked"), *headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(body), body))

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, *args):
        pass


# Each returns one answer's frames: `text`, and then a call of `weather` if there is a city.
# Every answer uses 3 tokens in and 5 out.


def chat_answer(text, city=None, id="call_1"):
    frames = [chunk(role="assistant", content=text[:2]), chunk(content=text[2:])]
    if city:
        frames += [
            call('{"city": ', "weather", id=id, index=0, type="function"),
            call(f'"{city}"}}', index=0),
        ]
    usage = {"prompt_tokens": 3, "completion_tokens": 5, "total_tokens": 8}
    frames += [chunk("tool_calls" if city else "stop"), chunk() | {"choices": [], "usage": usage}]
    return [*(frame | {"created": 1} for frame in frames), DONE]


def anthropic_answer(text, city=None):
    blocks = [text_block(text[:2], text[2:])]
    if city:
        start = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {}}
        arguments = {"type": "input_json_delta", "partial_json": json.dumps({"city": city})}
        blocks.append([start, arguments])
    return message(*blocks, stop="tool_use" if city else "end_turn")


def responses_answer(text, city=None):
    head = {"id": "resp", "object": "response", "created_at": 1, "model": "m", "output": []}
    said = {"type": "message", "id": "msg", "role": "assistant", "content": []}
    where = {"item_id": "msg", "output_index": 0, "content_index": 0}
    content = [{"type": "output_text", "text": text, "annotations": []}]
    output = [said | {"content": content, "status": "completed"}]
    frames = [
        response_event("created", response=head),
        response_event("output_item.added", output_index=0, item=said),
        *(response_event("output_text.delta", delta=d, **where) for d in (text[:2], text[2:])),
        response_event("output_item.done", output_index=0, item=output[0]),
    ]
    if city:
        arguments = json.dumps({"city": city})
        asked = {"type": "function_call", "id": "fc", "call_id": "call_1", "name": "weather"}
        output.append(asked | {"arguments": arguments, "status": "completed"})
        frames += [
            response_event("output_item.added", output_index=1, item=asked | {"arguments": ""}),
            response_event(
                "function_call_arguments.delta", item_id="fc", output_index=1, delta=arguments
            ),
            response_event("output_item.done", output_index=1, item=output[1]),
        ]
    usage = {
        "input_tokens": 3,
        "output_tokens": 5,
        "total_tokens": 8,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    ending = head | {"status": "completed", "output": output, "usage": usage}
    frames.append(response_event("completed", response=ending))
    return [frame | {"sequence_number": number} for number, frame in enumerate(frames)]


def weather_turn(answer):
    return sse(*answer("Checking. ", "Oslo")), sse(*answer("It is cold."))


def first_words(answer):
    """The body of an answer, up to the frame that has "It"."""
    frames = answer("It is cold.")
    return sse(*frames[: next(n for n, each in enumerate(frames, 1) if b'"It"' in sse(each))])
