"""Run a page's Python examples from top to bottom, with the names that the docs take as given."""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx2
import openai
from flask import Flask

from essessey_sync import InMemorySink, Publisher
from essessey_sync.flask import FlaskHub
from tests.support.turns import rich_turn

EXAMPLE = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def model(request):
    """Asks for the weather once if it has tools, and otherwise answers."""
    body = json.loads(request.content)
    delta, finish = {"content": "It is 4 °C."}, "stop"
    if body.get("tools") and body["messages"][-1]["role"] != "tool":
        call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
        delta, finish = {"tool_calls": [{"index": 0, "id": "c", "function": call}]}, "tool_calls"
    chunk = json.dumps({"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})
    return httpx2.Response(200, content=f"data: {chunk}\n\ndata: [DONE]\n\n".encode())


def given_names():
    app = Flask("docs")
    transport = httpx2.MockTransport(model)
    return {
        "__name__": "docs",
        "app": app,
        "hub": FlaskHub(app),
        "current_user": SimpleNamespace(id=1),
        "llm": openai.OpenAI(api_key="unused", http_client=httpx2.Client(transport=transport)),
        "MODEL": "scripted",
        "messages": [{"role": "user", "content": "How warm is Oslo?"}],
        "produce": rich_turn,
        "pub": Publisher(InMemorySink()),
        **json.loads(os.environ["URLS"]),
    }


if __name__ == "__main__":
    text, names = Path(sys.argv[1]).read_text(), given_names()
    if "pydantic_model" in text:  # The frameworks take seconds to import.
        from tests.support.refunding import Script

        names |= Script().models()
    for example in EXAMPLE.finditer(text):
        same_lines = "\n" * text.count("\n", 0, example.start(1)) + example[1]
        exec(compile(same_lines, sys.argv[1], "exec"), names)
    for name, test in list(names.items()):
        if name.startswith("test_"):
            test()
