"""The browser client builds the same message as the Python accumulator, in Chromium."""

import json
from contextlib import suppress

import pytest

from essessey_sync import reassemble
from essessey_sync.providers import relay
from essessey_sync.sse import frame
from tests.message.events import arguments, block, call, delta, ending, start, stop, text
from tests.message.random_turns import random_turn, retried
from tests.support.corpus import ROOT, provider_cases
from tests.support.turns import published

pytestmark = pytest.mark.slow

FILES = {
    "/essessey/client.js": ROOT / "essessey_sync/static/essessey/client.js",
    "/exchange.js": ROOT / "examples/flask_app/static/exchange.js",
}
FOLLOW = """async () => {
    const { follow } = await import("/essessey/client.js");
    const { ExchangeView } = await import("/exchange.js");
    const view = new ExchangeView("");
    const onChange = (turn) => view.draw(turn);
    const turn = await follow("/turn", { events: ["progress"], onChange }).done;
    return JSON.stringify({ ...turn, text: turn.text, drawn: view.element.textContent });
}"""


@pytest.fixture(scope="module")
def in_browser(browser):
    """Returns the turn that the client makes of these events. No request leaves the browser."""
    body = [b""]

    def answer(route):
        path = route.request.url.removeprefix("http://localhost")
        if path in FILES:
            route.fulfill(path=FILES[path], content_type="text/javascript")
        elif path == "/turn":
            route.fulfill(body=body[0], content_type="text/event-stream")
        else:
            route.fulfill(body="", content_type="text/html")

    def in_browser(events):
        body[0] = b"".join(map(frame, events))
        return json.loads(page.evaluate(FOLLOW))

    with browser.new_context() as context:
        page = context.new_page()
        page.route("**/*", answer)
        page.goto("http://localhost/")
        yield in_browser


def assert_agree(turn, events):
    want = reassemble(events).to_dict()
    blocks = want["blocks"]
    for position, (live, saved) in enumerate(zip(turn["blocks"], blocks, strict=True)):
        is_open, damaged = live.pop("open"), live.pop("damaged", False)
        assert is_open == (position in want["unfinished_blocks"])
        if live["type"].endswith("tool_use"):
            del live["arguments"]
            if is_open or damaged:  # The browser offers no input until it is whole.
                blocks[position] = saved | {"input": None}
    assert turn["blocks"] == blocks
    assert (turn["status"], turn["stopReason"]) == (want["status"], want["stop_reason"])
    assert turn["events"] == want["events"]


def test_a_retracted_round_leaves_the_turn_and_the_example_page(in_browser):
    turn = in_browser(published(retried))
    assert (turn["text"], turn["retracted"]) == ("The dose is 50 mg.", 3)
    assert turn["drawn"] == "The dose is 50 mg.orderno resultmg: 50"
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


@pytest.mark.parametrize("case", provider_cases())
def test_they_agree_on_every_recording(in_browser, case):
    def produce(pub):
        with suppress(Exception):  # The turn then fails as it finishes.
            relay(pub, [case.read_bytes()])

    events = published(produce)
    assert_agree(in_browser(events), events)
