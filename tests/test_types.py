"""What an application writes passes both type checkers, and its mistakes do not."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.dialects import node
from tests.support.corpus import ROOT
from tests.support.servers import program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

APPLICATION = """
from django.http import HttpRequest, HttpResponseBase

from essessey_sync import Hub, ParsedStream, Publisher, Turn
from essessey_sync.django import DjangoHub, sse_response

def agent(pub: Publisher, turn: Turn) -> None: ...
def save(turn: Turn) -> None: ...
def takes_a_message(message: ParsedStream) -> None: ...

hub = DjangoHub(producer="chat.agent", on_end="chat.save", on_lost=save, max_turns=5)
Hub(producer=agent, on_end=save)

def ask(request: HttpRequest) -> HttpResponseBase:
    hub.start(owner=request.user)  # wrong
    return sse_response(request, hub.start(owner=request.user.pk))

Hub(on_end="chat.save")  # wrong
DjangoHub(on_end=takes_a_message)  # wrong
DjangoHub(producer=save)  # wrong
"""
WRONG = {n for n, line in enumerate(APPLICATION.splitlines(), 1) if line.endswith("# wrong")}


def lines_with_errors(folder, *command):
    (folder / "app.py").write_text(APPLICATION)
    env = os.environ | {"MYPYPATH": str(ROOT)}
    done = subprocess.run([*command, "app.py"], cwd=folder, env=env, capture_output=True, text=True)
    found = re.findall(r"app\.py:(\d+):(?:\d+ -)? error", done.stdout)
    assert found, done.stdout + done.stderr
    return set(map(int, found))


def test_mypy(tmp_path):
    command = sys.executable, "-m", "mypy", "--strict", "--follow-imports", "silent"
    assert lines_with_errors(tmp_path, *command) == WRONG


def test_pyright(tmp_path):
    node.install()
    (tmp_path / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    command = program("node"), node.FOLDER / "node_modules" / "pyright" / "index.js"
    assert lines_with_errors(tmp_path, *command, "--pythonpath", sys.executable) == WRONG
