"""The browser client, in Chromium, against real servers."""

import json

import pytest

from tests.apps.scripts import counted
from tests.static.pages import ended, follow, run, site
from tests.support.lossy_proxy import LossyProxy
from tests.support.servers import nginx
from tests.support.site import APPS, message, records, request

pytestmark = pytest.mark.slow


def follow_to_mid_answer(page, server, id, *, through=None, **options):
    request(server, "POST", f"/turn/{id}?count=50&gate={id}").close()
    follow(page, through or server, id, **options)
    page.wait_for_function("turn.text === '0 '")


def test_the_blocks_and_events_are_those_that_python_reassembles(page, server, id):
    want = message(server, "POST", f"/turn/{id}")
    follow(page, server, id)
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
    with page.expect_request(lambda request: "last-event-id" in request.headers):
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
    assert page.evaluate("requests.length") == 1


def test_it_outlasts_a_restart_during_which_the_proxy_answers_502(page, server, scratch, id):
    with site(scratch, APPS["django"]) as follower, nginx(follower) as proxy:
        follow_to_mid_answer(page, server, id, through=proxy)
        with page.expect_response(lambda r: r.status == 502):
            follower.stop()
        page.wait_for_function("turn.status === 'streaming' && !turn.connected")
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


def test_a_list_of_event_names_limits_on_event(page, server, id):
    message(server, "POST", f"/turn/{id}")
    follow(page, server, id, events=["other"])
    assert (len(ended(page)["events"]), page.evaluate("heard")) == (1, [])


def test_an_exception_in_a_callback_is_reported_and_costs_no_event(page, server, id):
    want, errors = message(server, "POST", f"/turn/{id}"), []
    page.on("pageerror", errors.append)
    run(page, server, f"follow('/turn/{id}', {{ ...noting, onEvent: () => missing() }})")
    assert (ended(page)["text"], page.evaluate("requests.length")) == (want.text, 1)
    assert [error.message for error in errors] == ["missing is not defined"]


def test_a_connection_that_goes_silent_is_noticed_and_resumed(page, server, scratch, id):
    with LossyProxy(server) as proxy:
        proxy.url = f"http://127.0.0.1:{proxy.port}"
        follow_to_mid_answer(page, server, id, through=proxy)
        proxy.is_silent = True
        (scratch / id).touch()
        page.wait_for_function("!turn.connected")
        proxy.is_silent = False
        page.evaluate("turn.reconnect()")  # In case the proxy has swallowed the next request too.
        assert ended(page)["text"] == counted(50)


class TestHeaders:
    def test_a_function_gives_each_request_its_own(self, page, server, scratch, id):
        headers = "async () => ({ Authorization: `Bearer ${requests.length}` })"
        options = f"{{ ...noting, headers: {headers} }}"
        run(page, server, f"start('/turn/{id}?count=50&gate={id}', undefined, {options})")
        page.wait_for_function("turn.text === '0 '")
        page.evaluate("turn.reconnect()")
        (scratch / id).touch()
        assert ended(page)["text"] == counted(50)
        sent = [each[1:] for each in records(scratch, "requests") if id in each[0]]
        assert sent == [["POST", "Bearer 0"], ["GET", "Bearer 1"]]

    def test_they_follow_no_redirect(self, page, server, scratch, id):
        follow(page, server, f"../elsewhere/{id}", headers={"X-Key": "secret"})
        assert ended(page)["error"]["type"] == "redirected"
        assert [path for path, *_ in records(scratch, "requests") if id in path] == [
            f"/elsewhere/{id}"
        ]

    def test_they_do_not_go_to_another_origin_that_a_reply_names(self, page, server, id):
        message(server, "POST", f"/turn/{id}")
        run(page, server, f"start('/elsewhere/{id}', {{}}, {{ ...noting, headers: {{ A: 'b' }} }})")
        ended(page)
        assert page.evaluate("requests.every(({ url }) => url.origin === location.origin)")

    def test_another_origin_can_be_resumed_with_no_preflight(self, page, server, scratch, id):
        request(server, "POST", f"/turn/{id}?count=50&gate={id}").close()
        run(page, server, f"follow('http://localhost:{server.port}/turn/{id}', noting)")
        page.wait_for_function("turn.text === '0 '")
        page.evaluate("turn.reconnect()")
        (scratch / id).touch()
        assert ended(page)["text"] == counted(50)


class TestStarting:
    def start(self, page, server, id, query="count=3"):
        run(page, server, f"start('/turn/{id}?{query}', {{ text: 'Hi' }}, noting)")

    def starts(self, scratch, id):
        return sum(stream == id for stream, _ in records(scratch, "started"))

    @pytest.mark.parametrize("query", ["count=3", "count=3&reply=202"])
    def test_a_post_is_followed_whether_or_not_it_streams(self, page, server, scratch, id, query):
        self.start(page, server, id, query)
        assert (ended(page)["text"], page.evaluate("turn.started")) == (counted(3), True)
        assert self.starts(scratch, id) == 1

    def test_a_refusal_has_its_cause(self, page, server, scratch, id):
        request(server, "POST", f"/turn/{id}?count=50&gate={id}").close()
        self.start(page, server, id)
        turn = ended(page)
        (scratch / id).touch()
        assert (turn["status"], turn["error"]["type"]) == ("not_started", "turn_in_progress")
        assert page.evaluate("turn.started") is False

    @pytest.mark.parametrize("has_arrived", [True, False])
    @pytest.mark.parametrize("loss", ["broken", 504])
    def test_a_post_with_no_reply_is_looked_for_and_never_repeated(
        self, page, server, scratch, id, has_arrived, loss
    ):
        def lose(route):
            if route.request.method == "GET":
                return route.continue_()
            if has_arrived:
                route.fetch()
            return route.abort() if loss == "broken" else route.fulfill(status=loss)

        # An earlier turn, which must not be taken for the new one.
        message(server, "POST", f"/turn/{id}?count=1&delay=0.5")
        page.route("**/turn/*", lose)
        self.start(page, server, id)
        turn = ended(page)
        want = ("completed", counted(3)) if has_arrived else ("not_started", "")
        assert (turn["status"], turn["text"]) == want
        assert page.evaluate("turn.started") is has_arrived
        assert self.starts(scratch, id) == 1 + has_arrived
