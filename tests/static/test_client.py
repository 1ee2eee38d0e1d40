"""The browser client, in Chromium, against real servers."""

import json
import secrets

import pytest

from tests.apps.scripts import counted
from tests.support.servers import OUR_WORKER, gunicorn, nginx
from tests.support.site import APPS, app_env, message, request

pytestmark = pytest.mark.slow

FOLLOW = """async ([url, options]) => {
    const { follow } = await import("/essessey/client.js");
    window.sources = [];
    window.EventSource = class extends EventSource {
        constructor(...args) { super(...args); sources.push(this); }
    };
    window.heard = [];
    window.statuses = [];
    window.turn = follow(url, {
        onEvent: (name, data) => heard.push([name, data]),
        onChange: ({ status }) => statuses.push(status),
        ...options,
    });
}"""


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("client")


def site(scratch, framework="flask", **hub_options):
    env = app_env(scratch, store=f"sqlite:///{scratch}/turns.db", **hub_options)
    return gunicorn(APPS[framework], worker=OUR_WORKER, env=env)


@pytest.fixture(scope="module")
def server(scratch):
    with site(scratch, max_turn_bytes=10_000) as server:
        yield server


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture
def id():
    return secrets.token_hex(8)


def follow(page, server, id, **options):
    page.goto(f"{server.url}/stats")
    page.evaluate(FOLLOW, [f"/turn/{id}", options])


def follow_to_mid_answer(page, server, id, *, through=None, **options):
    request(server, "POST", f"/turn/{id}?count=50&gate={id}").close()
    follow(page, through or server, id, **options)
    page.wait_for_function("turn.text === '0 '")


def ended(page):
    """Return the turn once it has ended. It must have said so once, and left nothing open."""
    page.wait_for_function("turn.status !== 'streaming'")
    assert page.evaluate("sources.every((source) => source.readyState === source.CLOSED)")
    assert page.evaluate("statuses.filter((status) => status !== 'streaming').length") == 1
    return page.evaluate("turn.done.then((turn) => ({ ...turn, done: 0, text: turn.text }))")


def test_the_blocks_and_events_are_those_that_python_reassembles(page, server, id):
    want = message(server, "POST", f"/turn/{id}")
    follow(page, server, id, events=["status"])
    turn = ended(page)
    for block in turn["blocks"]:
        assert block.pop("open") is False
        if block["type"] == "tool_use":
            assert json.loads(block.pop("arguments")) == block["input"]
    assert (turn["status"], turn["blocks"], turn["text"]) == ("completed", want.blocks, want.text)
    assert (turn["messageId"], turn["usage"]["output_tokens"]) == (want.message_id, 40)
    assert turn["events"] == [{"name": "status", "data": {"step": "searching"}}]
    assert page.evaluate("heard") == [["status", {"step": "searching"}]]


def test_a_reconnect_asks_only_for_what_it_has_not_had(page, server, scratch, id):
    follow_to_mid_answer(page, server, id)
    with page.expect_request("**/turn/*last_event_id=*"):
        page.evaluate("turn.reconnect()")
    (scratch / id).touch()
    assert ended(page)["text"] == counted(50)


def test_a_cancel_ends_the_turn_as_cancelled(page, server, id):
    follow_to_mid_answer(page, server, id)
    request(server, "DELETE", f"/turn/{id}").close()
    assert ended(page)["status"] == "cancelled"


def test_the_wires_error_fails_the_turn_and_is_not_taken_for_a_drop(page, server, id):
    want = message(server, "POST", f"/turn/{id}?count=50&pad=1000")
    follow(page, server, id)
    turn = ended(page)
    assert (turn["status"], turn["text"]) == ("failed", want.text)
    assert turn["error"] == {"type": want.error.type, "message": want.error.message}
    assert page.evaluate("sources.length") == 1


def test_it_outlasts_a_restart_during_which_the_proxy_answers_502(page, server, scratch, id):
    with site(scratch, "django") as follower, nginx(follower) as proxy:
        follow_to_mid_answer(page, server, id, through=proxy)
        with page.expect_response(lambda r: r.status == 502 and r.request.resource_type == "fetch"):
            follower.stop()
        assert page.evaluate("[turn.status, turn.connected]") == ["streaming", False]
        (scratch / id).touch()
        follower.start()
        turn = ended(page)
    assert (turn["status"], turn["text"]) == ("completed", counted(50))


def test_a_stream_with_no_turn_ends_as_none(page, server, id):
    follow(page, server, id)
    turn = ended(page)
    assert (turn["status"], turn["error"]) == ("none", None)


@pytest.mark.parametrize(
    ("status", "body", "cause"),
    [
        (204, "", "http_204"),
        (404, '{"error": {"type": "turn_not_found", "message": "Gone."}}', "turn_not_found"),
        (403, "Forbidden", "http_403"),
        (200, "<form>Log in</form>", "http_200"),
        (502, "Bad Gateway", "connection_lost"),
    ],
)
def test_a_refusal_in_mid_answer_is_truncated_with_its_cause(page, server, id, status, body, cause):
    follow_to_mid_answer(page, server, id, **({"giveUpAfter": 1} if status == 502 else {}))
    page.route("**/turn/*", lambda route: route.fulfill(status=status, body=body))
    page.evaluate("turn.reconnect()")
    turn = ended(page)
    assert (turn["status"], turn["text"], turn["error"]["type"]) == ("truncated", "0 ", cause)


def test_a_resume_point_that_is_not_retained_is_truncated_with_the_hubs_cause(page, server, id):
    message(server, "POST", f"/turn/{id}")
    follow(page, server, f"{id}?last_event_id=unknown")
    turn = ended(page)
    assert (turn["status"], turn["error"]["type"]) == ("truncated", "cannot_resume")


def test_closing_leaves_the_turn_running(page, server, scratch, id):
    follow_to_mid_answer(page, server, id)
    page.evaluate("turn.close(), turn.reconnect()")
    (scratch / id).touch()
    assert message(server, "GET", f"/turn/{id}").text == counted(50)
    turn = ended(page)
    assert (turn["status"], turn["text"]) == ("truncated", "0 ")
