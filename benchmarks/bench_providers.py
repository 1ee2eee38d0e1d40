"""Raw bytes to our events, against each provider SDK's own accumulating stream."""

import json
from functools import partial

import anthropic
import httpx2
import openai

from benchmarks.measure import cpu_costs, report, tokens
from essessey_sync import InMemorySink, Publisher
from essessey_sync.providers import relay

DELTAS = 3000
FRAGMENT_CHARS = 16
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}


def framed(payload):
    name = f"event: {payload['type']}\n" if "type" in payload else ""
    data = json.dumps(payload, ensure_ascii=False, separators=(",", ":"))
    return f"{name}data: {data}\n\n".encode()


def anthropic_body(pieces, *, tool=False):
    if tool:
        block = {"type": "tool_use", "id": "toolu_1", "name": "write", "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
    else:
        block = {"type": "text", "text": ""}
        deltas = [{"type": "text_delta", "text": piece} for piece in pieces]
    usage = {"input_tokens": 10, "output_tokens": len(pieces)}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": [], "usage": usage}
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]
    return list(map(framed, events))


def chat_body(pieces, *, tool=False):
    def chunk(delta, finish=None):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
        return framed({**head, "system_fingerprint": "fp_1", "choices": [choice], "usage": None})

    if tool:
        start = {"index": 0, "id": "call_1", "type": "function", "function": {"name": "write"}}
        rest = ({"index": 0, "function": {"arguments": piece}} for piece in pieces)
        deltas = [{"tool_calls": [call]} for call in (start, *rest)]
    else:
        deltas = [{"content": piece} for piece in pieces]
    ending = [chunk({}, "stop"), b"data: [DONE]\n\n"]
    return [chunk({"role": "assistant"}), *map(chunk, deltas), *ending]


def serving(body):
    """An HTTP client that answers with one frame a chunk, as a live host does."""

    def answer(request):
        headers = {"content-type": "text/event-stream"}
        return httpx2.Response(200, headers=headers, content=iter(body))

    return httpx2.Client(transport=httpx2.MockTransport(answer))


def relayed(upstream):
    with Publisher(InMemorySink()) as pub:
        return relay(pub, upstream)


def anthropic_sdk(body):
    """Return a function that opens the SDK's helper, and one that reads the text from it."""
    client = anthropic.Anthropic(api_key="k", http_client=serving(body))
    return partial(client.messages.stream, **REQUEST, max_tokens=1), lambda s: s.get_final_text()


def openai_sdk(body):
    client = openai.OpenAI(api_key="k", http_client=serving(body))
    helper = partial(client.chat.completions.stream, **REQUEST)
    return helper, lambda stream: stream.get_final_completion().choices[0].message.content


def compare(name, make_body, make_sdk):
    pieces = tokens(DELTAS)
    body = make_body(pieces)
    helper, final_text = make_sdk(body)

    def accumulated():
        with helper() as stream:
            return final_text(stream)

    contenders = {
        "relay, from raw bytes": lambda: relayed(body).text,
        "relay, given the SDK's stream": lambda: relayed(helper()).text,
        "the SDK's accumulating stream": accumulated,
    }
    for work in contenders.values():
        assert work() == "".join(pieces)
    report(f"{name}: CPU per text delta", cpu_costs(contenders, DELTAS, rounds=5))


def scale(name, make_body):
    """A cost per fragment that stays level as the argument grows is linear time."""
    costs = {}
    for size in (125_000, 250_000, 500_000, 1_000_000):
        value = {"text": "".join(tokens(size // 3))[:size]}
        text = json.dumps(value, ensure_ascii=False)
        pieces = [text[at : at + FRAGMENT_CHARS] for at in range(0, len(text), FRAGMENT_CHARS)]
        body = make_body(pieces, tool=True)
        assert relayed(body).runnable_tool_calls[0].input == value
        costs |= cpu_costs({f"{size // 1000} kB": partial(relayed, body)}, len(pieces), rounds=3)
    report(f"{name}: CPU per {FRAGMENT_CHARS}-character fragment of one tool argument", costs)


def main():
    compare("Anthropic", anthropic_body, anthropic_sdk)
    compare("Chat", chat_body, openai_sdk)
    scale("Anthropic", anthropic_body)
    scale("Chat", chat_body)


if __name__ == "__main__":
    main()
