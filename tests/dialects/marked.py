"""Turns with a marker in everything that `HIDE` hides, and a word in all that it leaves."""

import json
import random

from essessey_sync.providers import tool_loop
from tests.providers.hosts import call, chunk

MARKER = "XSECRETX"
HIDE = {"thinking", "tool_input:fraud", "tool_result:fraud", "tool_result:web_search"}
_KEPT = {"format": "openai-chat", "reasoning": MARKER}


def secretive(seed):
    """Return a producer that takes the same random steps each time, and never finishes itself."""

    def produce(pub):
        rng = random.Random(seed)

        def block(start, *writes, deltas=(), closes=True):
            opened = pub.open_block(start)
            for piece in writes:
                opened.write(piece)
            for delta in deltas:
                opened.delta(delta)
            if closes:
                opened.close()

        def thinking(id):
            start = {"type": "thinking", "thinking": MARKER, "signature": MARKER}
            signature = {"type": "signature_delta", "signature": MARKER}
            block(start, MARKER, MARKER, deltas=[signature], closes=rng.random() < 0.8)

        def text(id):
            kept = {"type": "provider_delta", "provider": _KEPT}
            block({"type": "text", "provider": _KEPT}, "shown ", id, deltas=[kept])

        def hidden_call(id):
            start = {"type": "tool_use", "id": id, "name": "fraud", "provider": _KEPT}
            if rng.random() < 0.5:
                block(start | {"input": {MARKER: 1}, "caller": MARKER})
            else:
                block(start, '{"card": "', MARKER, rng.choice(['"}', ""]))
            pub.event("interrupt", {"id": id, "value": MARKER, "tool_use_id": id})
            if rng.random() < 0.5:
                pub.tool_result(id, MARKER, is_error=rng.random() < 0.5)
            else:
                block({"type": "tool_result", "tool_use_id": id, "content": MARKER}, MARKER)

        def shown_call(id):
            block({"type": "tool_use", "id": id, "name": "look", "provider": _KEPT}, '{"a": 1}')
            pub.tool_result(id, "found")

        def search(id):
            block({"type": "server_tool_use", "id": id, "name": "web_search"}, '{"q": "x"}')
            found = [{"title": MARKER, "url": f"https://{MARKER}.example"}]
            block({"type": "web_search_tool_result", "tool_use_id": id, "content": found})
            citation = {"type": "citations_delta", "citation": {**found[0], "cited_text": MARKER}}
            block({"type": "text", "citations": found}, "shown", deltas=[citation])

        def foreign(id):
            more = {"type": "field_delta", "data": MARKER}
            kind = rng.choice(["redacted_thinking", "mcp_call", "inlineData"])
            block({"type": kind, "data": MARKER}, deltas=[more])

        def retry(id):
            pub.begin_round()
            pub.thinking(MARKER)
            pub.end_round("error")
            pub.begin_round()

        text("first")
        steps = [thinking, text, hidden_call, shown_call, search, foreign, retry]
        for number, step in enumerate(rng.sample(steps, len(steps))):
            step(f"c{number}")

    return produce


def pausing(seed):
    """Return a producer that pauses for the approval of a hidden call, and then goes on."""

    def produce(pub, turn):
        def ask(so_far):
            yield chunk(reasoning_content=MARKER)
            yield chunk(content="shown")
            if turn.part == 1:
                yield call(json.dumps({"card": MARKER}), "fraud", id="last")
            yield chunk("tool_calls" if turn.part == 1 else "stop")

        def fraud(card):
            return card

        if turn.part == 1:
            secretive(seed)(pub)
            pub.end_round("end_turn")
        tool_loop(pub, ask, {"fraud": fraud}, needs_approval={"fraud"})

    return produce
