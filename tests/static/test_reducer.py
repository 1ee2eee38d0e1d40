"""The browser client builds the same message as the Python accumulator, in Chromium."""

import json
import random
import re
from contextlib import suppress

import pytest

from essessey_sync import Event, Usage, reassemble
from essessey_sync.message.opening import Answers
from essessey_sync.providers import relay
from essessey_sync.sse import frame
from tests.message.events import arguments, block, call, delta, ending, start, stop, text
from tests.message.random_turns import random_turn, retried
from tests.message.test_continuing import LOST, continued
from tests.support.agent import Agent
from tests.support.corpus import ROOT, bedrock_cases, provider_cases
from tests.support.turns import published, rich_turn

pytestmark = pytest.mark.slow

FILES = {
    "/essessey/client.js": ROOT / "essessey_sync/static/essessey/client.js",
    "/exchange.js": ROOT / "examples/flask_app/static/exchange.js",
}
FOLLOW = """async () => {
    const { follow } = await import("/essessey/client.js");
    const { ExchangeView } = await import("/exchange.js");
    const [view, shown, heard] = [new ExchangeView(""), [], []];
    const onChange = (turn) => (view.draw(turn), shown.push([turn.status, turn.text]));
    const turn = await follow("/turn", { onChange, onEvent: (name) => heard.push(name) }).done;
    const drawn = [...view.element.querySelectorAll(".text, .card b")].map((e) => e.textContent);
    return JSON.stringify({ ...turn, drawn, shown, heard });
}"""
WATCH = """async () => {
    const { watch } = await import("/essessey/client.js");
    const turns = new Set();
    await watch("/turn", { onChange: (turn) => turns.add(turn) }).done;
    return JSON.stringify([...turns]);
}"""
# Gives the client these bytes with no network, in pieces of one size.
IN_PIECES = """async ([text, size]) => {
    const { follow } = await import("/essessey/client.js");
    const [plainFetch, bytes] = [fetch, new TextEncoder().encode(text)];
    let at = 0;
    const pull = (stream) => stream.enqueue(bytes.subarray(at, (at += size)));
    const headers = { "Content-Type": "text/event-stream" };
    window.fetch = async () => new Response(new ReadableStream({ pull }), { headers });
    const turn = await follow("/turn", { onChange: (turn) => turn.text.length }).done;
    window.fetch = plainFetch;
    return turn.text;
}"""
GAP = b"retry: 1\n"
FIELDS = "stream_id", "message_id", "model", "status", "stop_reason", "stop_sequence", "skipped"


@pytest.fixture(scope="module")
def bodies():
    """What the next requests for the turn get. After the last comes a 204."""
    return []


@pytest.fixture(scope="module")
def page(browser, bodies):
    """No request leaves the browser."""

    def answer(route):
        path = route.request.url.removeprefix("http://localhost")
        if path in FILES:
            route.fulfill(path=FILES[path], content_type="text/javascript")
        elif path != "/turn":
            route.fulfill(body="", content_type="text/html")
        elif bodies:
            route.fulfill(body=bodies.pop(0), content_type="text/event-stream")
        else:
            route.fulfill(status=204)

    with browser.new_context() as context:
        page = context.new_page()
        page.route("**/*", answer)
        page.goto("http://localhost/")
        yield page


@pytest.fixture
def in_browser(page, bodies):
    """Returns what the client makes of these responses, each a list of events or bytes."""

    def in_browser(*responses, script=FOLLOW):
        bodies[:] = [r if isinstance(r, bytes) else b"".join(map(frame, r)) for r in responses]
        return json.loads(page.evaluate(script))

    return in_browser


def assert_agree(turn, events):
    message = reassemble(events)
    want = message.to_dict()
    pending = [(each["call"]["id"], each["kind"]) for each in turn["pending"]]
    assert pending == [(each.call.id, each.kind) for each in message.pending]
    blocks = want["blocks"]
    for position, (live, saved) in enumerate(zip(turn["blocks"], blocks, strict=True)):
        is_open, damaged = live.pop("open"), live.pop("damaged", False)
        assert is_open == (position in want["unfinished_blocks"])
        if live["type"].endswith("tool_use"):
            del live["arguments"]
            if is_open or damaged:  # The browser offers no input until it is whole.
                blocks[position] = saved | {"input": None}
    assert turn["blocks"] == blocks
    for field in (*FIELDS, "events", "error"):
        assert turn[re.sub("_(.)", lambda found: found[1].upper(), field)] == want[field], field
    assert (turn["text"], turn["thinking"]) == (message.text, message.thinking)
    assert (Usage(**turn["usage"] or {}) or None) == message.usage
    assert turn["callStates"] == message.call_states


def lost_and_recovered(seed):
    """Return the events of the two parts of an agent's message, the first cut off at random."""
    plan = ["look", "refund"], ["look", "refund"]
    policy = {"needs_approval": lambda call: call.id == "refund1" and seed % 2}

    def produce(pub):
        pub.event("progress", pub.snapshot().text)
        Agent(*plan, **policy)(pub)

    whole = published(produce, message_id="m", stream_id="s", epoch="earlier")
    first = [*whole[: random.Random(seed).randrange(3, len(whole) - 2)], LOST]
    return first, continued(first, Agent(*plan, **policy))


def on_a_watch(events):
    return [Event(event.event, event.data, f"{event.id}~1") for event in events]


def test_a_retracted_round_leaves_the_turn_and_the_example_page(in_browser):
    turn = in_browser(published(retried))
    assert (turn["text"], turn["retracted"]) == ("The dose is 50 mg.", 3)
    assert turn["drawn"] == ["The dose is 50 mg.", "order"]
    assert turn["events"] == [{"name": "progress", "data": "second try", "key": "dose"}]


def test_they_agree_on_any_mix_of_retractions_and_keyed_events(in_browser):
    for seed in range(30):
        events = published(random_turn(seed))
        assert_agree(in_browser(events), events)


def test_they_agree_on_what_other_producers_send(in_browser):
    whole = [{"type": "text", "text": "Whole."}, {"type": "tool_use", "id": "w", "name": "f"}]
    blocks = [
        [call(2, "carried", input={"city": "Oslo"})],
        [call(3, "replaced", input={"city": "Oslo"}), arguments(3, '{"city": "Rome"}')],
        [call(4, "deep"), arguments(4, "[" * 65 + "]" * 65)],
        [call(5, "deepest"), arguments(5, "[" * 64 + "]" * 64)],
        [call(6, "renamed"), delta(6, "field_delta", id="x", name="y", note="z", extra=None)],
        [call(7, "mistyped"), text(7, "prose"), arguments(7, "{}")],
        [block(8, "tool_result", tool_use_id="carried", content=[{"ok": True}])],
        [block(9, "thinking"), delta(9, "thinking_delta", thinking="", text="Hm.")],
        [block(10, "text"), block(10, "text", text="Twice."), text(99, "Stray.")],
        [block(11, "novel", size=1), text(11, "a"), delta(11, "field_delta", size="b")],
    ]
    stopped = [event for at, events in enumerate(blocks, 2) for event in (*events, stop(at))]
    events = [start(content=whole), *stopped, text(0, "Late."), *ending()]
    turn = in_browser(events)
    assert turn["blocks"][2]["input"] == {"city": "Oslo"}
    assert_agree(turn, events)


def test_they_agree_on_events_that_are_damaged_unnamed_or_unknown(in_browser):
    odd = [
        call(0),
        Event("content_block_delta", b"{"),
        arguments(0, "{}"),
        stop(0),
        stop(0),
        Event("message", block(1, "text", text="Unnamed.").data),
        Event("other", b'{"of": "another shape"}'),
        Event("other", b"not JSON"),
        Event("frames_skipped", b'{"type": "frames_skipped", "data": 2}'),
    ]
    for last in ending("max_tokens", output_tokens=3), [Event("error", b'{"error": "Broke."}')]:
        events = [start(usage={"input_tokens": 5}), *odd, *last]
        assert_agree(in_browser(events), events)


@pytest.mark.parametrize("approval", [True, "No."])
def test_they_agree_on_a_pause_and_on_the_part_after_it(in_browser, approval):
    agent = Agent(["refund", "look"], ["locate"], needs_approval=["refund"], on_client=["locate"])
    first = published(agent)
    second = continued(first, agent, answers=Answers({"refund0": approval}))
    for events, kind in (first, "approval"), (second, "result"):
        turn = in_browser(events)
        assert [each["kind"] for each in turn["pending"]] == [kind]
        assert_agree(turn, events)


def test_a_recovered_message_shows_no_failure_and_repeats_no_event(in_browser):
    for seed in range(12):
        first, second = lost_and_recovered(seed)
        turn = in_browser(first, GAP, second)
        assert {status for status, _ in turn["shown"][:-1]} == {"streaming"}
        kept = reassemble(second[: second[0].json()["message"]["carried"]["events"]]).text
        texts = [text for _, text in turn["shown"]]
        assert all(text.startswith(kept) for text in texts[texts.index(reassemble(first).text) :])
        assert turn["retracted"] > 0 or reassemble(first).text == kept
        assert turn["heard"] == ["progress"]
        assert turn["drawn"] == in_browser(second)["drawn"]
        assert_agree(turn, second)


def test_a_failure_stands_if_a_new_question_wins_over_the_recovery(in_browser):
    first, _ = lost_and_recovered(0)
    assert_agree(in_browser(first, GAP), first)
    later = published(retried, stream_id="s", epoch="later")
    for events in first + later, first[:-1] + later + first[-1:]:
        lost, _ = in_browser(on_a_watch(events), script=WATCH)
        assert_agree(lost, first)


def test_a_watch_sorts_turns_that_are_mixed_cut_off_and_repeated(in_browser):
    for seed in range(8):
        chance = random.Random(seed)
        first, second = lost_and_recovered(seed)
        others = [published(random_turn(seed + n), stream_id=f"s{n}") for n in range(2)]

        def mixed(turns, chance=chance):
            slots = [slot for events in turns for slot in [iter(events)] * len(events)]
            return on_a_watch(map(next, chance.sample(slots, len(slots))))

        turns = [first + second, *others]
        cut_off = mixed(turns)[: chance.randrange(1, 150)]
        found = in_browser(cut_off, mixed(turns), script=WATCH)
        found.sort(key=lambda turn: turn["streamId"])
        for turn, events in zip(found, [second, *others], strict=True):
            assert_agree(turn, events)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_stream_may_be_split_at_any_byte(page, line_end):
    body = "\ufeff: comment\n" + b"".join(map(frame, published(rich_turn))).decode()
    body = body.replace("data: {", "data:{\ndata: ").replace("\n", line_end)
    assert page.evaluate(IN_PIECES, [body, 1]) == reassemble(published(rich_turn)).text


def test_the_time_grows_linearly_with_the_answer(page):
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")

    def cpu_seconds():  # Unlike the clock's, they do not grow on a busy machine.
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return next(each["value"] for each in metrics if each["name"] == "ThreadTime")

    def cost(count):
        blocks = ([block(n, "text"), *[text(n, "word")] * 4, stop(n)] for n in range(count))
        events = [start(), *(event for events in blocks for event in events), *ending()]
        began = cpu_seconds()
        got = page.evaluate(IN_PIECES, [b"".join(map(frame, events)).decode(), 4096])
        assert got == "word" * 4 * count
        return cpu_seconds() - began

    assert cost(6000) < 3 * 10 * cost(600)


@pytest.mark.parametrize("case", [*provider_cases(), *bedrock_cases()])
def test_they_agree_on_every_recording(in_browser, case):
    def produce(pub):
        with suppress(Exception):  # The turn then fails as it finishes.
            relay(pub, [case.read_bytes()])

    events = published(produce)
    assert_agree(in_browser(events), events)
