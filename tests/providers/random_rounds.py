"""Random answers of a model in each format, with the awkward things that real ones hold."""

from itertools import count

from tests.providers.hosts import call, candidate, chunk, completed, message, response_event

SIGNATURE = "U0lHTkVE"
NAMES = ["f", "f", "f", "multi_tool_use.parallel", "9 lives", "天气", "n" * 200]
_TEXTS = ["Hello.", " ", "\n\n", "<think>Hm</think> So.", "<thi"]
_ARGUMENTS = ['{"n": 1}', '{"n": 1}', "", '{"n": ', "[1]"]
_numbers = count()


def converse(*blocks, stop="end_turn"):
    """Bedrock's events. Each block is its start, or None, and then its deltas."""
    events = [{"messageStart": {"role": "assistant"}}]
    for index, (start, *deltas) in enumerate(blocks):
        at = {"contentBlockIndex": index}
        events += [{"contentBlockStart": {"start": start, **at}}] if start else []
        events += [{"contentBlockDelta": {"delta": delta, **at}} for delta in deltas]
        events.append({"contentBlockStop": at})
    usage = {"inputTokens": 3, "outputTokens": 5, "totalTokens": 8}
    return [*events, {"messageStop": {"stopReason": stop}}, {"metadata": {"usage": usage}}]


def random_round(rng, format):
    return _ROUNDS[format](rng)


def _some(rng, *makers):
    """Each maker gives a list, and is passed an id that no other has."""
    chosen = rng.choices(makers, k=rng.randint(0, 4))
    return [item for make in chosen for item in make(f"id_{next(_numbers)}")]


def _call_id(rng, id):
    return rng.choice([id, id, "call_0", f"functions.f:{id}", id + "_thought_" * 40, "\ud800", ""])


def _anthropic(rng):
    def use(id, kind="tool_use", **fields):
        start = {"type": kind, "id": id, "name": rng.choice(NAMES), "input": {}, **fields}
        return [start, {"type": "input_json_delta", "partial_json": rng.choice(_ARGUMENTS)}]

    def search(id):
        return use(id, "server_tool_use", name="web_search")

    def from_code(id):
        caller = {"type": "code_execution_20250825", "tool_id": id}
        return [use(id, "server_tool_use", name="code_execution"), use(f"{id}c", caller=caller)]

    found = {"type": "web_search_tool_result", "content": []}
    thought = [{"type": "thinking"}, {"type": "thinking_delta", "thinking": "Hm"}]
    blocks = _some(
        rng,
        lambda _: [[{"type": "text"}, {"type": "text_delta", "text": rng.choice(_TEXTS)}]],
        lambda _: [[*thought, {"type": "signature_delta", "signature": SIGNATURE}]],
        lambda _: [[{"type": "redacted_thinking", "data": SIGNATURE}]],
        lambda _: [[{"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}}]],
        lambda id: [use(_call_id(rng, id))],
        lambda id: [use(id, toolset_name="computer")],
        lambda id: [search(id)],
        lambda id: [search(id), [found | {"tool_use_id": id}]],
        from_code,
    )
    stop = rng.choice(["end_turn", "tool_use", "tool_use", "pause_turn", "refusal", "max_tokens"])
    events = message(*blocks, stop=stop)
    for event in events:
        if event["type"] == "content_block_stop" and rng.random() < 0.1:
            event["incomplete"] = True
    return events


def _chat(rng):
    def use(id):
        extra = rng.choice([{}, {"extra_content": {"google": {"thought_signature": SIGNATURE}}}])
        start = call("", rng.choice(NAMES), id=_call_id(rng, id), index=id, **extra)
        return [start, call(rng.choice(_ARGUMENTS), index=id)]

    signed = {"type": "thinking", "thinking": "Hm", "signature": SIGNATURE}
    frames = _some(
        rng,
        lambda _: [chunk(content=rng.choice(_TEXTS))],
        lambda _: [chunk(reasoning_content=rng.choice(["", "Hm"]))],
        lambda _: [chunk(thinking_blocks=[signed])],
        lambda _: [chunk(images=[{"type": "image_url", "image_url": {"url": "data:,"}}])],
        lambda _: [chunk(audio={"data": "AAAA", "transcript": "Hi"})],
        lambda id: [chunk(tool_calls=[{"index": id, "custom": {"name": "f", "input": "x"}}])],
        use,
        use,
    )
    return [*frames, chunk(rng.choice(["stop", "tool_calls", "length", "content_filter"]))]


def _responses(rng):
    def function(id, **fields):
        named = {"call_id": _call_id(rng, id), "name": rng.choice(NAMES), **fields}
        return {"type": "function_call", "id": id, "arguments": rng.choice(_ARGUMENTS), **named}

    def from_code(id):
        program = {"type": "program", "id": id, "call_id": id, "code": "f()", "fingerprint": "x"}
        return [program, function(f"{id}c", caller={"type": "program", "caller_id": id})]

    said = {"type": "message", "content": [{"type": "output_text", "text": rng.choice(_TEXTS)}]}
    reasoning = {"type": "reasoning", "status": "completed", "encrypted_content": SIGNATURE}
    image = {"type": "image_generation_call", "status": "completed", "action": "generate"}
    shell = {"type": "shell_call", "action": {"commands": ["ls"]}, "created_by": "x"}
    items = _some(
        rng,
        lambda id: [said | {"id": id}],
        lambda id: [reasoning | {"id": id}],
        lambda id: [image | {"id": id, "result": "A" * 6000}],
        lambda id: [shell | {"id": id, "call_id": id}],
        lambda id: [function(id)],
        from_code,
    )
    events = [response_event("output_item.done", item=i, output_index=i["id"]) for i in items]
    cut = rng.choice([None, None, {"reason": "content_filter"}, {"reason": "max_output_tokens"}])
    return [*events, completed(incomplete_details=cut)]


def _gemini(rng):
    def use(id):
        fields = {"name": rng.choice(NAMES), "args": {"n": 1}, "id": rng.choice([id, None])}
        return [{"functionCall": fields, "thoughtSignature": rng.choice([SIGNATURE, None])}]

    parts = _some(
        rng,
        lambda _: [{"text": rng.choice(_TEXTS)}],
        lambda _: [{"text": "Hm", "thought": True, "thoughtSignature": SIGNATURE}],
        lambda _: [{"text": "", "thoughtSignature": SIGNATURE}],
        lambda _: [{"inlineData": {"mimeType": "image/png", "data": "A" * 6000}}],
        lambda id: [{"toolCall": {"id": id}}, {"toolResponse": {"id": id}}],
        use,
    )
    finish = rng.choice(["STOP", "STOP", "MAX_TOKENS", "SAFETY"])
    return [*map(candidate, parts), candidate(finish=finish)]


def _bedrock(rng):
    def use(id, **fields):
        start = {"toolUse": {"toolUseId": id, "name": rng.choice(NAMES), **fields}}
        return [start, {"toolUse": {"input": rng.choice(_ARGUMENTS[:4])}}]

    def on_server(id):
        start = {"toolResult": {"toolUseId": id, "type": "code_result", "status": "success"}}
        result = [start, {"toolResult": [{"json": {"n": 1}}]}]
        return [use(id, name="code", type="server_tool_use"), result]

    def reasoning(*deltas):
        return [[None, *({"reasoningContent": delta} for delta in deltas)]]

    blocks = _some(
        rng,
        lambda _: [[None, {"text": rng.choice(_TEXTS)}]],
        lambda _: reasoning({"text": "Hm"}, {"signature": SIGNATURE}),
        lambda _: reasoning({"redactedContent": "A" * 6000}),
        lambda id: [use(_call_id(rng, id))],
        on_server,
    )
    return converse(*blocks, stop=rng.choice(["end_turn", "tool_use", "guardrail_intervened"]))


_ROUNDS = {
    "anthropic": _anthropic,
    "openai-chat": _chat,
    "openai-responses": _responses,
    "gemini": _gemini,
    "bedrock": _bedrock,
}
