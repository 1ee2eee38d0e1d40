"""The real JavaScript clients, in a Node process."""

import fcntl
import json
import subprocess
from contextlib import contextmanager

from tests.support.corpus import ROOT
from tests.support.servers import program
from tests.support.waiting import wait_until

FOLDER = ROOT / "tests" / "node"


class NodeError(Exception):
    pass


def install(folder=FOLDER):
    """Install the packages unless this package.json has been. Test processes take turns."""
    stamp = folder / "node_modules" / ".installed"
    with (folder / "package.json").open() as manifest:
        fcntl.flock(manifest, fcntl.LOCK_EX)
        wanted = manifest.read()
        if not (stamp.exists() and stamp.read_text() == wanted):
            options = "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error"
            subprocess.run([program("npm"), "install", *options], cwd=folder, check=True)
            stamp.write_text(wanted)


@contextmanager
def driver(folder=FOLDER):
    """Yields a function that runs one of driver.js's commands."""
    command = [program("node"), folder / "driver.js"]
    install(folder)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def call(command, **options):
            process.stdin.write(json.dumps({"command": command, **options}).encode() + b"\n")
            process.stdin.flush()
            answer = json.loads(process.stdout.readline())
            if "thrown" in answer:
                raise NodeError(answer["thrown"])
            return answer.get("value")

        try:
            yield call
        finally:
            process.kill()


class Chat:
    """The `ai` package's Chat with its default transport: what `useChat` holds in one tab."""

    def __init__(self, node, **options):
        self._node = node
        self._handle = node("open", **options)

    def do(self, command, **options):
        return self._node(command, chat=self._handle, **options)

    def settled(self):
        """Wait until no request is under way, and return the state."""
        wait_until(lambda: not self.do("state")["pending"], timeout=60)
        return self.do("state")

    def ask(self, text):
        self.do("send", text=text)
        return self.settled()

    def texts(self):
        return [joined(message, "text") for message in self.do("state")["messages"]]


def joined(message, kind):
    return "".join(part["text"] for part in message["parts"] if part["type"] == kind)
