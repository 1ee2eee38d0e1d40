"""A scripted support agent. What its model says depends only on the message so far."""

import json
import time

from essessey_sync.providers import to_messages, tool_loop
from tests.providers.hosts import call, chunk

USAGE = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 1}}


def words(round):
    return [f"r{round}w{n} " for n in range(8)]


def text_of_rounds(count):
    return "".join(word for round in range(count) for word in words(round))


class Agent:
    """Round n says its words and makes the calls that `plan[n]` names. One more round ends it.

    `pause(kind, round)` is called before each word and in each tool, and `ran(id, amount)` as a
    tool starts.
    """

    def __init__(self, *plan, pause=lambda kind, round: None, ran=None, **options):
        self.plan, self.pause, self.options = plan, pause, options
        self.runs, self.requests = [], []
        self.ran = ran or (lambda *run: self.runs.append(run))

    def __call__(self, pub, turn=None):
        tools = dict.fromkeys(["look", "refund"], self.tool)
        tool_loop(pub, self.ask, tools, **self.options)

    def tool(self, id, amount):
        self.ran(id, amount)
        self.pause("tool", int(id[-1]))
        return {"done": id}

    def ask(self, so_far):
        self.requests.append(to_messages(so_far, "openai-chat"))
        round = len(so_far.rounds)
        for word in words(round):
            self.pause("word", round)
            yield chunk(content=word)
        names = self.plan[round] if round < len(self.plan) else ()
        for index, name in enumerate(names):
            arguments = json.dumps({"id": f"{name}{round}", "amount": 5})
            yield call(arguments, name, index=index, id=f"{name}{round}")
        yield chunk("tool_calls" if names else "stop")
        yield USAGE


def sleeping(word, tool):
    return lambda kind, round: time.sleep(word if kind == "word" else tool)
