"""A stand-in for a model. It streams Chat Completions chunks, so it is relayed like a real one."""

import json
import os
import re
import time
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from tools import SAMPLES

Json = dict[str, Any]

SECONDS_PER_CHUNK = float(os.environ.get("DEMO_PACE") or 0.06)
INVITATION = (
    "That weather is made up, but the stream is real. While I am writing, drop the connection, "
    "reload the page or open it in a second tab. The answer runs on the server whether or not "
    "anyone is listening, so you will pick it up with no word lost and none repeated. Only Stop "
    "ends it early, and what I had said by then stays in the history."
)


def stream(messages: list[Json]) -> Iterator[Json]:
    """Ask for the weather in the question's cities, or report it once the results are in."""
    has_results = messages[-1]["role"] == "tool"
    for delta in report(messages) if has_results else look_up(messages[-1]["content"]):
        time.sleep(SECONDS_PER_CHUNK)
        yield chunk(delta)
    yield chunk({}, "stop" if has_results else "tool_calls")


def look_up(question: str) -> Iterator[Json]:
    named = [city for city in (*SAMPLES, "Atlantis") if city.lower() in question.lower()]
    cities = named or list(SAMPLES)[:3]
    plan = "I need" if named else "My script only knows the weather, so I will get"
    thought = f"{plan} the conditions in {', '.join(cities)}. No look-up depends on another."
    yield from words("reasoning_content", thought)
    yield from words("content", "Let me check.")
    for index, city in enumerate(cities):
        start = {"index": index, "id": f"call_{os.urandom(6).hex()}", "type": "function"}
        yield {"tool_calls": [{**start, "function": {"name": "weather"}}]}
        for piece in '{"city": ', json.dumps(city), "}":
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def report(messages: list[Json]) -> Iterator[Json]:
    results = list(takewhile(lambda message: message["role"] == "tool", reversed(messages)))[::-1]
    calls = messages[-len(results) - 1]["tool_calls"]
    sentences = []
    for call, result in zip(calls, results, strict=True):
        city = json.loads(call["function"]["arguments"])["city"]
        try:
            found = json.loads(result["content"])
            sentences.append(f"In {city} it is {found['temp_c']} °C and {found['sky']}.")
        except (ValueError, KeyError):
            sentences.append(f"The look-up for {city} failed.")
    yield from words("content", f"{' '.join(sentences)}\n\n{INVITATION}")


def words(field: str, text: str) -> Iterator[Json]:
    return ({field: word} for word in re.findall(r"\s*\S+", text))


def chunk(delta: Json, finish_reason: str | None = None) -> Json:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"object": "chat.completion.chunk", "model": "scripted", "choices": [choice]}
