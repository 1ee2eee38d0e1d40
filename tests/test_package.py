"""The package installs outside the checkout, and runs the README's first example."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from essessey_sync import reassemble
from tests.support.corpus import ROOT
from tests.support.servers import Server, free_port, program
from tests.support.site import message, read_until_text, request, stream

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

OUTSIDE = {"PYTHONPATH": ""}
BARE_CHECK = """
import importlib, importlib.resources, threading
import essessey_sync
from essessey_sync import dialects, nats, providers, sse, stores, testing, ws
assert "site-packages" in essessey_sync.__file__
assert threading.active_count() == 1
for name in ("py.typed", "static/essessey/client.js", "stores/redis/store.lua"):
    assert importlib.resources.files(essessey_sync).joinpath(name).is_file(), name
hub = essessey_sync.Hub("sqlite:///turns.db")
assert hub.start(lambda pub: pub.text("hi"), owner=1).result(30).text == "hi"

def module(name):
    return lambda: importlib.import_module("essessey_sync." + name)

for extra, use in {
    "flask": module("flask"),
    "django": module("django"),
    "gunicorn": module("gunicorn"),
    "langchain": module("providers.langchain"),
    "redis": lambda: essessey_sync.Hub("redis://127.0.0.1"),
    "postgres": lambda: essessey_sync.Hub("postgresql://127.0.0.1"),
    "nats": lambda: nats.connect("nats://127.0.0.1"),
    "html": dialects.Html,
    "client": lambda: sse.connect("http://127.0.0.1"),
}.items():
    try:
        use()
    except ImportError as error:
        assert f"essessey-sync[{extra}]" in str(error), error
    else:
        raise AssertionError(extra)
"""


def run(*command, cwd):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | OUTSIDE, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    """A repository of what the checkout holds now, committed or not."""
    git, path = program("git"), tmp_path / "clone"
    ignored = shutil.ignore_patterns(".*", "node_modules", "__pycache__", "*.egg-info", "build")
    shutil.copytree(ROOT, path, ignore=ignored)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for words in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "All"]):
        run(git, *words, cwd=path)
    return path


def fresh_environment(folder):
    folder.mkdir()
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    return folder / "env" / "bin"


def run_the_readme(folder, programs):
    readme = (ROOT / "README.md").read_text()
    (folder / "app.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    _, *options = re.search(r"^gunicorn .*", readme, re.MULTILINE)[0].split()
    port = free_port()
    command = [programs / "gunicorn", "--bind", f"127.0.0.1:{port}", *options]
    with Server(command, port, env=OUTSIDE | {"HOME": str(folder)}, cwd=folder) as site:
        with stream(site, "POST", "/chats/1/turn") as source:
            head = read_until_text(source)
        rest = stream(site, "GET", "/chats/1/turn", after=head[-1].id)
        assert reassemble([*head, *rest]).text == "This answer survives a reload."
        assert request(site, "DELETE", "/chats/1/turn").status == 204
        assert message(site, "GET", "/chats/1/turn").status == "completed"


def test_the_wheel_needs_only_msgspec_and_with_extras_runs_the_readme(clone, tmp_path):
    run(sys.executable, "-m", "build", cwd=clone)  # The sdist, and from it the wheel.
    [wheel] = clone.glob("dist/*.whl")
    folder = tmp_path / "user"
    programs = fresh_environment(folder)
    run(programs / "pip", "install", wheel, cwd=folder)
    installed = json.loads(run(programs / "pip", "list", "--format", "json", cwd=folder))
    names = {package["name"].replace("_", "-") for package in installed} - {"pip", "setuptools"}
    assert names == {"essessey-sync", "msgspec"}
    run(programs / "python", "-c", BARE_CHECK, cwd=folder)
    assert "--json" in run(programs / "essessey", "tail", "--help", cwd=folder)
    run(programs / "pip", "install", f"{wheel}[flask,gunicorn]", cwd=folder)
    run_the_readme(folder, programs)


def test_a_git_url_runs_the_readme(clone, tmp_path):
    folder = tmp_path / "user"
    programs = fresh_environment(folder)
    requirement = f"essessey-sync[flask,gunicorn] @ git+file://localhost{clone}"
    run(programs / "pip", "install", requirement, cwd=folder)
    run_the_readme(folder, programs)
