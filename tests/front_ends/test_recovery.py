"""One worker's death, as every front end sees it."""

import pytest
from playwright.sync_api import expect

from tests.front_ends.agent import Tab
from tests.support.agent import text_of_rounds
from tests.support.site import records
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

NOTE_STATUSES = """() => {
    window.seen = new Set()
    new MutationObserver(() => seen.add(document.querySelector("[data-status]").dataset.status))
        .observe(document.body, {childList: true, subtree: true})
}"""


def test_the_answer_is_finished_exactly_and_no_failure_is_shown(
    browser, node, server, chat, scratch
):
    tab = Tab(node, f"{server.url}/agent", chat)
    tab.send("dying")
    wait_until(lambda: tab.said().endswith("r1w1 "))
    pages = []
    for version, query in ("2", ""), ("4", "?watch"):
        pages.append(page := browser.new_page())
        page.context.add_cookies([{"name": "htmx", "value": version, "url": server.url}])
        page.goto(f"{server.url}/page/{chat}{query}")
        expect(page.locator(".essessey-text").last).to_have_text("r1w0 r1w1", timeout=30_000)
        page.evaluate(NOTE_STATUSES)
    (scratch / chat).touch()
    tab.do("ended")  # Its connection was to the process that died.
    assert tab.run()["events"][-1]["outcome"] == {"type": "success"}
    assert tab.said() == text_of_rounds(2)
    [[lost_id]] = records(scratch, "died")
    unbroken = Tab(node, f"{server.url}/both-parts/{chat}/{lost_id}", chat)
    kinds = [event["type"] for event in unbroken.run()["events"]]
    assert [kind for kind in kinds if "RUN" in kind] == ["RUN_STARTED", "RUN_FINISHED"]
    assert "ACTIVITY_SNAPSHOT" in kinds and unbroken.said() == text_of_rounds(2)
    for page in pages:
        page.locator("[data-status=completed]").wait_for(state="attached")
        shown = page.locator(".essessey-text").all_inner_texts()
        assert " ".join(shown) == text_of_rounds(2).strip()
        assert set(page.evaluate("[...seen]")) <= {"streaming", "completed"}
