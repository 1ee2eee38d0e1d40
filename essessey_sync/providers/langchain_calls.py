"""Which of the turn's calls a LangChain tool run or result belongs to."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.agents.pauses import publish_call, renamed_calls, results_by_call
from essessey_sync.providers.round_writer import RoundWriter
from essessey_sync.providers.translator import argument_text


class GraphCall(NamedTuple):
    id: str  # In the turn.
    given_id: str  # In the graph.
    name: str


class GraphCalls:
    """The calls that a model has asked for and no tool has started. It is thread-safe."""

    def __init__(self, pub: Publisher) -> None:
        self._pub = pub
        self._lock = threading.Lock()  # Guards the next two, which hold the same calls in order.
        self._by_id: defaultdict[str, dict[GraphCall, None]] = defaultdict(dict)
        self._by_name: defaultdict[str, dict[GraphCall, None]] = defaultdict(dict)
        self._open_in_state: dict[str, Any] = {}  # By id. An earlier run may have paused at these.
        self._claimed: set[str] = set()  # The graph's ids.
        so_far = pub.snapshot()
        self._renamed = renamed_calls(so_far)
        # From the turns that this one continues. A resumed node makes its calls once more.
        self.earlier_results = results_by_call(so_far) if pub.carried else {}

    def wait(self, call: GraphCall) -> None:
        with self._lock:
            self._by_id[call.given_id][call] = self._by_name[call.name][call] = None

    def claim(self, given_id: str, name: str = "") -> GraphCall | None:
        """Take the waiting call with this id. A tool that is invoked bare has only its name."""
        with self._lock:
            newest_first = reversed(self._by_id[given_id] if given_id else {})
            named = (call for call in self._by_name[name] if not (given_id and call.given_id))
            call = next(newest_first, None) or next(named, None)
            if call is not None:
                del self._by_id[call.given_id][call], self._by_name[call.name][call]
                self._claimed.add(call.given_id)
            return call

    def adopt(self, given_id: str, name: str, arguments: str) -> GraphCall:
        """Return a call that we did not hear. It is published, unless the message has it."""
        id = self._renamed.get(given_id, given_id)
        waits = self._pub.has_tool_call(id) and not self._pub.has_tool_result(id)
        taken = given_id in self._claimed
        self._claimed.add(given_id)
        if id not in self.earlier_results and (taken or not waits):
            writer = RoundWriter(self._pub, "langchain", is_for_framework=True)
            id = publish_call(writer, given_id, name, arguments)
        return GraphCall(id, given_id, name)

    def note_state(self, messages: object) -> None:
        """Remember the calls that have no result in a node's input."""
        calls, results = _newest_exchange(messages)
        answered = {result.tool_call_id for result in results}
        self._open_in_state |= {call["id"]: call for call in calls if call["id"] not in answered}

    def answered_in(self, messages: object) -> Iterator[tuple[GraphCall, Any]]:
        """Take each unstarted call to which the newest messages give a result."""
        for result in _newest_exchange(messages)[1]:
            id = result.tool_call_id
            call = self.claim(id)
            if call is None and id not in self._claimed and (asked := self._open_in_state.get(id)):
                call = self.adopt(id, asked["name"], argument_text(asked["args"]))
            if call is not None:
                yield call, result


def _newest_exchange(messages: object) -> tuple[list[Any], list[Any]]:
    """Return the calls of the last message that has any, and the results that follow it."""
    results: list[Any] = []
    for message in reversed(messages) if isinstance(messages, list) else ():
        if hasattr(message, "tool_call_id"):
            results.append(message)
        elif calls := getattr(message, "tool_calls", None):
            return calls, results[::-1]
    return [], results[::-1]
