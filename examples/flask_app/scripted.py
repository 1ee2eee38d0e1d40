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
    "All that is made up, but the stream is real. While I am writing, drop the connection, "
    "reload the page or open it in a second tab. The answer runs on the server whether or not "
    "anyone is listening, so you will pick it up with no word lost and none repeated. Only Stop "
    "ends it early, and what I had said by then stays in the history."
)


def stream(messages: list[Json]) -> Iterator[Json]:
    calls_a_tool = False
    for delta in next_round(messages):
        time.sleep(SECONDS_PER_CHUNK)
        calls_a_tool |= "tool_calls" in delta
        yield chunk(delta)
    yield chunk({}, "tool_calls" if calls_a_tool else "stop")


def next_round(messages: list[Json]) -> Iterator[Json]:
    """Look up the question's cities, order an umbrella if it asks for one, and report."""
    question = next(m["content"] for m in reversed(messages) if m["role"] == "user").lower()
    named = [city for city in (*SAMPLES, "Atlantis") if city.lower() in question]
    cities = named or list(SAMPLES)[:3]
    results = list(takewhile(lambda message: message["role"] == "tool", reversed(messages)))[::-1]
    if not results:
        plan = "I need" if named else "My script only knows the weather, so I will get"
        thought = f"{plan} the conditions in {', '.join(cities)}. No look-up depends on another."
        yield from words("reasoning_content", thought)
        yield from words("content", "Let me check.")
        yield from calls("weather", cities)
        return
    made = [call["function"] for call in messages[-len(results) - 1]["tool_calls"]]
    yield from words("content", " ".join(map(sentence, made, results)))
    if "umbrella" in question and made[0]["name"] == "weather":
        yield from words("content", " I can order an umbrella, if you approve.")
        rainy = [city for city in cities if city in SAMPLES and SAMPLES[city][1] == "raining"]
        yield from calls("order_umbrella", (rainy or cities)[:1])
    else:
        yield from words("content", f"\n\n{INVITATION}")


def calls(name: str, cities: list[str]) -> Iterator[Json]:
    for index, city in enumerate(cities):
        start = {"index": index, "id": f"call_{os.urandom(6).hex()}", "type": "function"}
        yield {"tool_calls": [{**start, "function": {"name": name}}]}
        for piece in '{"city": ', json.dumps(city), "}":
            yield {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def sentence(call: Json, result: Json) -> str:
    city, is_order = json.loads(call["arguments"])["city"], call["name"] == "order_umbrella"
    try:
        found = json.loads(result["content"])
        if is_order:
            return f"An umbrella is on its way to {found['deliver_to']}."
        return f"In {city} it is {found['temp_c']} °C and {found['sky']}."
    except (ValueError, KeyError):
        return "I have no order to confirm." if is_order else f"The look-up for {city} failed."


def words(field: str, text: str) -> Iterator[Json]:
    return ({field: word} for word in re.findall(r"\s*\S+", text))


def chunk(delta: Json, finish_reason: str | None = None) -> Json:
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"object": "chat.completion.chunk", "model": "scripted", "choices": [choice]}
