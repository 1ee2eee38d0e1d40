"""A stand-in for a model. It streams Chat Completions chunks, so it is relayed like a real one."""

import json
import os
import re
import secrets
import time
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

PACE = float(os.environ.get("DEMO_PACE") or 0.05)
ECHO = """You said:

> {}

I am only a script, but the stream is real. Things to try:

- **Reload** the page while I write, or open a second tab.
- Ask for a `refund`, which waits for your approval.
- Tell me to *talk forever*, *say nothing* or *fail*."""


def stream(messages: list[Json]) -> Iterator[Json]:
    text, call = reply(messages[-1])
    for word in re.findall(r"\s*\S+", text):
        time.sleep(PACE)
        yield {"choices": [{"index": 0, "delta": {"content": word}}]}
    calls = [{"index": 0, "id": secrets.token_hex(8), "function": call}] if call else []
    finish = "tool_calls" if call else "stop"
    yield {"choices": [{"index": 0, "delta": {"tool_calls": calls}, "finish_reason": finish}]}


def reply(last: Json) -> tuple[str, Json | None]:
    """Return what to say after a question or a tool's result, and the tool to call."""
    said = last["content"].lower()
    if last["role"] == "tool":
        if '"paid"' in said:
            call = {"name": "refund", "arguments": json.dumps({"number": 1042, "amount": 24})}
            return "You paid **€24** for a blue teapot, and I can return all of it.", call
        return ("The money is on its way." if '"refunded"' in said else "I have left it."), None
    if "refund" in said:
        return "Let me find the order.", {"name": "find_order", "arguments": '{"number": 1042}'}
    if said == "talk forever":
        return "On" + " and on" * 50_000, None
    if said == "fail":
        raise ConnectionError("The script was told to fail.")
    return ("" if said == "say nothing" else ECHO.format(last["content"])), None
