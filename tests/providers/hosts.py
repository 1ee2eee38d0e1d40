"""Scripted model hosts: small bodies in each format, and the real SDKs on a mock transport."""

import json

import anthropic
import httpx
import httpx2
import openai
from google import genai

from essessey_sync import InMemorySink, Publisher, UpstreamError, reassemble
from essessey_sync.providers import relay
from essessey_sync.sse import SSESource, frame

DONE = b"data: [DONE]\n\n"
GARBAGE = b'data: {"broken\n\n'
QUESTION = [{"role": "user", "content": "Hi"}]
SSE = {"content-type": "text/event-stream"}


def sse(*frames):
    """Frame each dict, and leave bytes as they are."""

    def framed(payload):
        name = f"event: {payload['type']}\n" if "type" in payload else ""
        return f"{name}data: {json.dumps(payload)}\n\n".encode()

    return b"".join(each if isinstance(each, bytes) else framed(each) for each in frames)


def chunk(finish=None, **delta):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return {"id": "c", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}


def call(arguments=None, name=None, **fields):
    return chunk(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def candidate(*parts, finish=None, **fields):
    content = {"role": "model", "parts": list(parts)}
    return {"candidates": [{"content": content, "finishReason": finish, **fields}]}


def response_event(kind, **fields):
    return {"type": f"response.{kind}", **fields}


def completed(**response):
    return response_event("completed", response={"status": "completed", **response})


def message(*blocks, stop="end_turn"):
    """Anthropic's events. Each block is its start and then its deltas, or raw bytes among them."""
    usage = {"input_tokens": 3, "output_tokens": 1}
    head = {"id": "msg", "role": "assistant", "model": "m", "content": [], "usage": usage}
    events = [{"type": "message_start", "message": head}]
    for index, (start, *deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        for delta in deltas:
            event = {"type": "content_block_delta", "index": index, "delta": delta}
            events.append(delta if isinstance(delta, bytes) else event)
        events.append({"type": "content_block_stop", "index": index})
    ending = {"delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}}
    return [*events, {"type": "message_delta", **ending}, {"type": "message_stop"}]


def text_block(*pieces):
    return [{"type": "text", "text": ""}, *({"type": "text_delta", "text": p} for p in pieces)]


class Trip:
    """One relayed round: `round` as the producer got it, and `turn` as a client reads it."""

    def __init__(self, upstream, **options):
        sink, self.failure = InMemorySink(), None
        try:
            with Publisher(sink) as pub:
                self.round = relay(pub, upstream, **options)
        except UpstreamError as failure:
            self.failure, self.round = failure, failure.partial
        self.events = sink.events
        self.body = b"".join(map(frame, sink.events))
        self.turn = reassemble(SSESource(self.body))

    @property
    def calls(self):
        return [(call.name, call.input) for call in self.turn.tool_calls]

    @property
    def runnable(self):
        assert self.round.runnable_tool_calls == self.turn.runnable_tool_calls
        return [call.name for call in self.turn.runnable_tool_calls]


def trip(*frames):
    return Trip([sse(*frames)])


class Sdks:
    """The three official clients, all answering with `body`. `requests` is what they sent."""

    def __init__(self):
        self.body = b""
        self.requests = []
        self.openai = openai.OpenAI(api_key="k", http_client=self._client(httpx2))
        self.anthropic = anthropic.Anthropic(api_key="k", http_client=self._client(httpx2))
        self.gemini = genai.Client(api_key="k", http_options={"httpx_client": self._client(httpx)})

    def stream(self, format, body, messages=None, *, helper=False):
        self.body = body
        if format == "gemini":
            return self.gemini.models.generate_content_stream(model="m", contents=messages or "Hi")
        api, options = {
            "anthropic": (self.anthropic.messages, {"max_tokens": 9}),
            "openai-chat": (self.openai.chat.completions, {}),
            "openai-responses": (self.openai.responses, {}),
        }[format]
        options["input" if format == "openai-responses" else "messages"] = messages or QUESTION
        if helper:
            return api.stream(model="m", **options)
        return api.create(model="m", stream=True, **options)

    def _client(self, http):
        def answer(request):
            self.requests.append(json.loads(request.content))
            return http.Response(200, headers=SSE, content=iter([self.body]))

        return http.Client(transport=http.MockTransport(answer))
