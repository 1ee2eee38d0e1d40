"""Approvals, watches and many tabs, in Chromium, against a real server."""

import pytest

from tests.apps.scripts import counted
from tests.static.pages import ended, follow, run, site
from tests.support.agent import text_of_rounds
from tests.support.site import message, request

pytestmark = pytest.mark.slow

HIDE = "Object.defineProperty(document, 'hidden', { get: () => !window.isShown })"
SHOW = "isShown = true, document.dispatchEvent(new Event('visibilitychange'))"


def watch(page, server, id):
    run(page, server, f"watch('/watch/{id}', noting)")
    page.wait_for_function("turn.connected")


def has(page, id, status, text):
    wanted = "([id, ...want]) => (({ status, text } = {}) => `${[status, text]}` === `${want}`)"
    page.wait_for_function(f"{wanted}(turn.turns.get(id))", arg=[id, status, text])


def test_an_approval_goes_on_in_the_same_message_which_never_blanks(page, server, id):
    run(page, server, f"start('/turn/{id}?agent', {{}}, noting)")
    first = ended(page)
    [pending] = first["pending"]
    assert (pending["kind"], pending["call"]["input"]["amount"]) == ("approval", 5)
    options = "{ ...noting, method: 'PATCH' }"
    run(page, server, f"start('/turn/{id}', {{ refund0: true }}, {options})")
    second = ended(page)
    assert (second["messageId"], second["part"], second["pending"]) == (first["messageId"], 2, [])
    assert second["text"] == text_of_rounds(2)
    assert all(change["text"].startswith(first["text"]) for change in page.evaluate("changes"))


def test_a_watch_has_each_streams_turns_and_a_reconnect_repeats_nothing(page, server, scratch, id):
    live, done, missed = (f"{id}{n}" for n in range(3))
    request(server, "POST", f"/turn/{live}?count=50&gate={id}").close()
    watch(page, server, "all")
    rich = message(server, "POST", f"/turn/{done}")
    has(page, live, "streaming", "0 ")
    has(page, done, "completed", rich.text)
    page.evaluate("turn.reconnect(1e6)")
    message(server, "POST", f"/turn/{missed}?count=2")
    (scratch / id).touch()
    page.evaluate("turn.reconnect()")
    has(page, live, "completed", counted(50))
    has(page, missed, "completed", counted(2))
    changes = page.evaluate("changes")
    lengths = [len(change["text"]) for change in changes if change["streamId"] == live]
    assert lengths == sorted(lengths)
    endings = [change["streamId"] for change in changes if change["status"] != "streaming"]
    assert [endings.count(each) for each in (live, done, missed)] == [1, 1, 1]
    assert page.evaluate("heard") == [["status", {"step": "searching"}]]


def test_a_reconnect_does_not_bring_back_what_ended_before_the_watch_opened(page, server, id):
    message(server, "POST", f"/turn/{id}?count=1")
    watch(page, server, id)
    for count in 2, 3:
        message(server, "POST", f"/turn/{id}?count={count}")
        has(page, id, "completed", counted(count))
        page.evaluate("turn.reconnect()")
    endings = page.evaluate("changes.filter(({ status }) => status !== 'streaming')")
    assert [change["text"] for change in endings] == [counted(2), counted(3)]


def test_a_turn_whose_worker_dies_goes_on_with_no_failure_shown(page, tmp_path, id):
    with site(tmp_path, "tests.apps.agent_app:app", lease=2) as server:
        run(page, server, f"start('/turn/{id}?fail=die&failures=1&word=0.02', {{}}, noting)")
        turn = ended(page)
    assert (turn["status"], turn["text"]) == ("completed", text_of_rounds(3))
    assert turn["part"] > 1
    assert not any(change["error"] for change in page.evaluate("changes"))


def test_closing_a_watch_ends_its_live_turns(page, server, scratch, id):
    request(server, "POST", f"/turn/{id}?count=50&gate={id}").close()
    watch(page, server, id)
    has(page, id, "streaming", "0 ")
    assert page.evaluate("turn.close(), turn.done.then(({ status }) => status)") == "closed"
    has(page, id, "truncated", "0 ")
    (scratch / id).touch()


@pytest.mark.parametrize("are_hidden", [False, True])
def test_with_eight_tabs_open_a_stop_gets_through_and_each_sees_it(page, server, id, are_hidden):
    request(server, "POST", f"/turn/{id}?count=50&gate={id}").close()
    if are_hidden:
        page.context.add_init_script(HIDE)
    tabs = [page.context.new_page() for _ in range(8)]
    watchers, followers = tabs[::2], tabs[1::2]
    for watcher, follower in zip(watchers, followers, strict=True):
        watch(watcher, server, id)
        follow(follower, server, id)
        follower.wait_for_function("turn.text === '0 '")
    stop = f"fetch('/turn/{id}', {{ method: 'DELETE', signal: AbortSignal.timeout(20000) }})"
    assert tabs[0].evaluate(f"{stop}.then(({{ status }}) => status)") == 204
    for tab in tabs:
        tab.evaluate(SHOW)
    for watcher, follower in zip(watchers, followers, strict=True):
        has(watcher, id, "cancelled", "0 ")
        follower.wait_for_function("turn.status === 'cancelled' && turn.text === '0 '")
