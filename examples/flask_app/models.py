"""The model that answers, as the environment chooses it."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import scripted
from tools import DECLARATIONS

SYSTEM = "Answer in plain text, without Markdown. Call tools in parallel where you can."


class Model(NamedTuple):
    name: str
    format: str  # As `to_messages` names it.
    stream: Callable[[list[Any]], object]  # From messages to something that `relay` takes.
    is_scripted: bool = False


def choose_model() -> Model:
    if os.environ.get("ANTHROPIC_API_KEY"):
        return anthropic_model(os.environ.get("ANTHROPIC_MODEL") or "claude-sonnet-5")
    if os.environ.get("OPENAI_API_KEY") or os.environ.get("OPENAI_BASE_URL"):
        return openai_model(os.environ.get("OPENAI_MODEL") or "gpt-5.4-mini")
    return Model("scripted", "openai-chat", scripted.stream, is_scripted=True)


def anthropic_model(name: str) -> Model:
    from anthropic import Anthropic

    client = Anthropic()
    tools: list[Any] = [
        {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
        for t in DECLARATIONS
    ]

    def stream(messages: list[Any]) -> object:
        return client.messages.create(
            model=name,
            system=SYSTEM,
            messages=messages,
            tools=tools,
            thinking={"type": "adaptive", "display": "summarized"},
            max_tokens=8192,
            stream=True,
        )

    return Model(name, "anthropic", stream)


def openai_model(name: str) -> Model:
    from openai import OpenAI

    client = OpenAI(api_key=os.environ.get("OPENAI_API_KEY") or "none")  # A local host needs none.

    def stream(messages: list[Any]) -> object:
        return client.chat.completions.create(
            model=name,
            messages=[{"role": "system", "content": SYSTEM}, *messages],
            tools=[{"type": "function", "function": tool} for tool in DECLARATIONS],
            stream=True,
            stream_options={"include_usage": True},
        )

    return Model(name, "openai-chat", stream)
