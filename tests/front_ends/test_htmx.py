"""`Html` in Chromium, with the real htmx 2 and 4, under gunicorn."""

import random
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from essessey_sync import ParsedStream, reassemble
from essessey_sync.dialects import Html
from essessey_sync.dialects.translation import Form, Translation
from tests.message.random_turns import random_turn
from tests.support.agent import text_of_rounds
from tests.support.site import records, stats
from tests.support.turns import published

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

# What a reader can tell apart: no ids, no bare wrappers, and no white space between blocks.
SHAPE = """element => element.innerHTML.replace(/<.?div[^>]*>|\\n| class=""/g, "")"""
DOCUMENT = """# Title

A paragraph with **bold**, `code` and a [link](https://example.org/a_b).
Its second line.

1. One

2. Two
   - inner

```python
def f():

    return 1 < 2
```

| a | b |
|---|--:|
| 1 | 2 |

> Quoted\r
\r
#hashtag and the end"""


@pytest.fixture(scope="module", params=["2", "4"], ids=["htmx2", "htmx4"])
def context(request, browser, server):
    with browser.new_context(base_url=server.url) as context:
        context.add_cookies([{"name": "htmx", "value": request.param, "url": server.url}])
        yield context


@pytest.fixture
def page(context):
    """An error in the console fails the test, unless it is about the network."""
    errors = []
    with context.new_page() as page:
        page.on("pageerror", errors.append)
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        yield page
    assert [each for each in errors if "Failed to load resource" not in each] == []


def start(page, chat, question):
    assert page.request.post(f"/turn/{chat}/{question}").ok
    page.goto(f"/page/{chat}")


def has_status(page, *statuses):
    endings = page.locator(".essessey-ending")
    expect(endings).to_have_count(len(statuses))
    for at, status in enumerate(statuses):
        expect(endings.nth(at)).to_have_attribute("data-status", status)


def test_text_is_live_survives_a_reload_and_after_the_end_nothing_reconnects(
    page, chat, scratch, server
):
    start(page, chat, "gated")
    expect(page.locator("strong")).to_have_text("One")
    assert stats(server)["taken_over"] >= 1
    page.clock.install()
    page.reload()
    expect(page.locator(".essessey-text")).to_have_text("One")
    page.get_by_text("Thinking").click()
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.evaluate("""() => {
        window.hasClosed = new Promise(resolve => {
            for (const name of ["htmx:sseClose", "htmx:sse:close"]) addEventListener(name, resolve)
        })
    }""")
    (scratch / chat).touch()
    has_status(page, "completed")
    expect(page.locator(".essessey-text")).to_have_text("One two")
    expect(page.get_by_text("Hm.")).to_be_visible()
    page.evaluate("hasClosed.then(() => null)")
    page.clock.run_for(120_000)
    assert requests == []


def test_a_stop_keeps_the_text_and_says_so(page, chat):
    start(page, chat, "gated")
    expect(page.locator("strong")).to_have_text("One")
    page.request.delete(f"/turn/{chat}")
    expect(page.locator(".essessey-ending")).to_have_text("Stopped.")
    expect(page.locator(".essessey-text")).to_have_text("One")


@pytest.mark.parametrize(
    ("question", "note"),
    [("failing", "Out of <b>credit</b>."), ("unclaimed", "No worker took up the turn in time.")],
)
def test_a_failure_is_shown_as_text(page, chat, question, note):
    start(page, chat, question)
    expect(page.locator(".essessey-ending")).to_have_text(note)


def test_an_approval_survives_a_reload_and_the_same_message_goes_on(page, chat, scratch):
    before = len(records(scratch, "ran"))
    start(page, chat, "refund")
    expect(page.locator("form")).to_contain_text('"amount": 5')
    page.reload()
    page.get_by_role("button", name="Approve").dblclick()
    expect(page.locator(".essessey-text")).to_have_text(
        [text_of_rounds(1), "r1w0 r1w1 r1w2 r1w3 r1w4 r1w5 r1w6 r1w7"]
    )
    expect(page.locator(".essessey-tool")).to_have_attribute("data-state", "done")
    expect(page.locator("form")).to_have_count(0)
    assert len(records(scratch, "ran")) == before + 1


def test_a_watch_adds_each_message_and_continues_it_in_its_place(page, chat):
    page.goto(f"/page/{chat}?watch")
    page.request.post(f"/turn/{chat}/rich")
    has_status(page, "completed")
    page.request.post(f"/turn/{chat}/both")
    page.get_by_label("Approve").first.check()
    page.get_by_label("Deny", exact=True).last.check()
    page.get_by_label("Reason").last.fill("Too <i>much</i>")
    page.get_by_role("button", name="Continue").click()
    expect(page.locator(".essessey-tool span")).to_have_text(["failed", "done", "done", "denied"])
    expect(page.locator(".essessey-tool").last).to_contain_text("Too <i>much</i>")
    has_status(page, "completed", "completed")


def play(page, html, events, rng):
    """Swap in what a reader gets who joins at a random moment, in batches of random sizes."""
    shared, late = Translation(Form(html)), Translation(Form(html))
    joins_at = rng.randrange(1, len(events))
    for event in events[:joins_at]:
        shared.feed([event])
    sent, rest = list(late.feed(events[:joins_at])), events[joins_at:]
    while rest:
        size = rng.choice([1, 1, 1, 4])
        sent, rest = [*sent, *shared.feed(rest[:size])], rest[size:]
    swaps = [event.data.decode() for event in sent if not event.event]
    page.evaluate(
        """async ([drawn, swaps]) => {
            document.body.innerHTML = drawn
            htmx.config.defaultSettleDelay = 0
            for (const text of swaps) await (htmx.version < "4"
                ? htmx.swap(document.body, text, {swapStyle: "none"})
                : htmx.swap({text, swap: "none", sourceElement: document.body}))
        }""",
        [html.draw(ParsedStream(message_id="m")), swaps],
    )


def test_a_live_message_ends_as_the_saved_one_is_drawn(page, chat):
    html = Html(templates={"event": lambda event: "<i>{key} {data}</i>".format_map(event)})
    page.goto(f"/page/{chat}")
    for seed in range(12):
        events = published(random_turn(seed), message_id="m")
        play(page, html, events, random.Random(seed))
        live = page.locator("body").evaluate(SHAPE)
        page.evaluate("html => document.body.innerHTML = html", html.draw(reassemble(events)))
        assert live == page.locator("body").evaluate(SHAPE), seed


def test_unfinished_markdown_reads_as_the_whole_does_wherever_a_reader_joins(page, chat):
    html = Html()
    page.goto(f"/page/{chat}")
    page.evaluate("html => document.body.innerHTML = html", html.markdown.render(DOCUMENT))
    wanted = page.locator("body").inner_text().split()
    for seed in range(6):
        rng = random.Random(seed)
        cuts = [0, *sorted(rng.sample(range(1, len(DOCUMENT)), 70)), len(DOCUMENT)]
        events = published(
            lambda pub, cuts=cuts: [pub.text(DOCUMENT[a:b]) for a, b in pairwise(cuts)],
            message_id="m",
        )
        play(page, html, events[:-3], rng)  # The block never stops, so it is never drawn whole.
        assert page.locator("body").inner_text().split() == wanted, seed
        assert page.locator("h1, ol, ol ul, pre, table, blockquote, a").count() == 7, seed
