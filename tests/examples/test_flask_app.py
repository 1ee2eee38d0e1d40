"""The demo in Chromium, served as `make demo` serves it."""

import json
import runpy
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from essessey_sync import ErrorInfo, reassemble
from tests.examples.flask_demo import (
    FINISH,
    FIRST,
    FOLDER,
    ask,
    demo,
    ends,
    on_host,
    say,
    shows,
    to_mid_answer,
)
from tests.examples.model_host import model_host
from tests.providers.hosts import DONE, call, chunk, message, sse, text_block
from tests.support.servers import nginx
from tests.support.turns import published
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

SECOND, THIRD = "two\n\ndata: ", "three."


@pytest.fixture(scope="module")
def host():
    with model_host() as host:
        yield host


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def server(host, data):
    with demo(data, **on_host(host)) as server:
        yield server


def test_the_drop_button_and_a_reload_in_mid_answer_give_the_exact_text(page, server, host):
    model = to_mid_answer(page, server, host)
    with page.expect_request("**/watch"):
        page.get_by_role("button", name="Drop connection").click()
        model.send(say(SECOND))
    shows(page, FIRST + SECOND)
    page.reload()
    shows(page, FIRST + SECOND)
    model.end(say(THIRD) + FINISH)
    ends(page, "completed")
    shows(page, FIRST + SECOND + THIRD)
    page.reload()
    shows(page, FIRST + SECOND + THIRD)
    assert host.unseen.empty()


def test_a_connection_that_really_breaks_resumes_to_the_exact_text(page, server, host):
    with nginx(server) as proxy:
        model = to_mid_answer(page, proxy, host)
        proxy.stop()
        expect(page.get_by_role("status")).to_have_text("Reconnecting…")
        model.end(say(SECOND) + FINISH)
        proxy.start()
        ends(page, "completed")
    shows(page, FIRST + SECOND)


def test_a_second_tab_picks_the_answer_up_stops_it_and_sees_the_next_one(page, server, host):
    to_mid_answer(page, server, host)
    second = page.context.new_page()
    second.goto(server.url)
    shows(second, FIRST)
    second.get_by_role("button", name="Stop").click()
    for tab in page, second:
        ends(tab, "cancelled")
        expect(tab.locator(".note")).to_have_text("Stopped.")
    ask(page, "Go on.")
    model = host.next_call()
    model.end(say(THIRD) + FINISH)
    shows(second, FIRST, THIRD)
    assert [each["content"] for each in model.body["messages"][1:]] == ["Count.", FIRST, "Go on."]


def test_another_server_on_the_same_data_knows_the_visitor_and_stops_the_turn(
    page, server, host, data
):
    to_mid_answer(page, server, host)
    with demo(data) as other:
        page.goto(other.url)
        shows(page, FIRST)
        page.get_by_role("button", name="Stop").click()
        ends(page, "cancelled")


def test_another_visitor_can_neither_see_nor_stop_the_chat(page, browser, server, host):
    model = to_mid_answer(page, server, host)
    with browser.new_context() as stranger:
        assert stranger.request.get(f"{page.url}/history").json() == []
        assert stranger.request.patch(f"{page.url}/turn", data={}).status == 404
        assert stranger.request.delete(f"{page.url}/turn").status == 404
    model.end(FINISH)
    ends(page, "completed")


def test_a_refused_question_is_not_saved(page, server, host):
    model = to_mid_answer(page, server, host)
    url = f"{page.url}/turn"
    assert page.request.post(url, data={"question": "Too soon.", "message_id": "m"}).status == 409
    assert page.request.post(url, form={"question": "From another site."}).status == 415
    for bad in {"question": " "}, {"question": 1}, {"question": "x" * 8001}, ["question"]:
        assert page.request.post(url, data=bad).json()["error"]["type"] == "bad_question"
    assert len(page.request.get(f"{page.url}/history").json()) == 1
    model.end(FINISH)


def test_a_model_that_is_cut_off_shows_as_a_failure_with_its_text_kept(page, server, host):
    to_mid_answer(page, server, host).end()
    for _ in "live", "saved":
        ends(page, "failed")
        shows(page, FIRST)
        expect(page.locator(".note")).to_contain_text("cut off")
        page.reload()


def test_markup_from_the_model_or_the_user_stays_text(page, server, host):
    markup = "<img src=x><i>x</i>"
    page.goto(server.url)
    ask(page, markup)
    tool = call(json.dumps({markup: markup}), markup, index=0, id="a")
    host.next_call().end(sse(chunk(reasoning_content=markup), tool, chunk("tool_calls"), DONE))
    host.next_call().end(say(markup) + FINISH)
    for _ in "live", "saved":
        ends(page, "completed")
        for selector in ".question", ".thinking p", ".card b", ".card .input", ".text":
            expect(page.locator(selector)).to_contain_text(markup)
        assert page.locator("img, i").count() == 0
        page.reload()


def test_an_openai_host_is_sent_its_key_its_tools_and_their_results(page, server, host):
    page.goto(server.url)
    expect(page.locator("#model")).to_have_text("local")
    ask(page, "Tokyo?")
    first = host.next_call()
    first.end(sse(call('{"city": "Tokyo"}', "weather", index=0, id="a"), chunk("tool_calls"), DONE))
    second = host.next_call()
    second.end(say("Cloudy.") + FINISH)
    ends(page, "completed")
    assert (first.path, first.headers["Authorization"]) == ("/v1/chat/completions", "Bearer key")
    assert (first.body["model"], first.body["tools"][0]["function"]["name"]) == ("local", "weather")
    result = second.body["messages"][-1]
    assert (result["tool_call_id"], json.loads(result["content"])["sky"]) == ("a", "cloudy")


def test_anthropic_is_sent_signed_thinking_tool_results_and_the_history(page, host, tmp_path):
    thinking = [
        {"type": "thinking", "thinking": "", "signature": ""},
        {"type": "thinking_delta", "thinking": "Look it up."},
        {"type": "signature_delta", "signature": "signed"},
    ]
    tool = [
        {"type": "tool_use", "id": "a", "name": "weather", "input": {}},
        {"type": "input_json_delta", "partial_json": '{"city": "Tokyo"}'},
    ]
    with demo(tmp_path, ANTHROPIC_API_KEY="key", ANTHROPIC_BASE_URL=host.url) as server:
        page.goto(server.url)
        ask(page, "Tokyo?")
        host.next_call().end(sse(*message(thinking, tool, stop="tool_use")))
        host.next_call().end(sse(*message(text_block("Cloudy."))))
        ends(page, "completed")
        ask(page, "Thanks.")
        last = host.next_call()
        last.end(sse(*message(text_block("Welcome."))))
        shows(page, "Cloudy.", "Welcome.")
    assert last.path == "/v1/messages"
    assert {"key", "Bearer key"} & set(last.headers.values())  # SDK versions differ.
    _, asked, answered, reply, thanks = last.body["messages"]
    assert asked["content"][0]["signature"] == "signed"
    assert answered["content"][0]["tool_use_id"] == "a"
    assert (reply["content"][0]["text"], thanks["content"]) == ("Cloudy.", "Thanks.")


def test_with_no_key_a_script_answers_with_thinking_and_tools_and_says_so(page, tmp_path):
    page.set_viewport_size({"width": 320, "height": 600})
    with demo(tmp_path) as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("Scripted model")
        page.get_by_role("button", name="Atlantis").click()
        ends(page, "completed")
        expect(page.locator(".text").last).to_contain_text("In Paris it is 14 °C and windy.")
        ask(page, f"An umbrella for Tokyo, from https://example.org/{'long' * 40}")
        page.get_by_role("button", name="Approve").click()
        expect(page.locator(".text").last).to_contain_text("on its way to Tokyo")
    expect(page.locator(".card .state")).to_have_text(["done", "failed", "done", "done"])
    expect(page.locator(".thinking p").first).to_be_hidden()
    page.locator("summary").first.click()
    expect(page.locator(".thinking p").first).to_be_visible()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport(ratio=1)
    fits = "(node) => node.scrollWidth <= node.clientWidth"
    assert all(page.locator(selector).evaluate(fits) for selector in ("html", "main"))


def orders(*ids):
    calls = (call('{"city": "Oslo"}', "order_umbrella", index=n, id=id) for n, id in enumerate(ids))
    return say(FIRST) + sse(*calls, chunk("tool_calls"), DONE)


def saved(page):
    return page.request.get(f"{page.url}/history").json()


def test_approvals_outlast_a_reload_and_the_same_message_goes_on(page, server, host):
    page.goto(server.url)
    ask(page, "Order two.")
    host.next_call().end(orders("a", "b"))
    for _ in "live", "saved":
        expect(page.locator(".card .state")).to_have_text(["needs approval"] * 2)
        page.reload()
    page.get_by_role("button", name="Approve").first.dblclick()
    expect(page.locator(".card .state")).to_have_text(["approved", "needs approval"])
    page.get_by_role("button", name="Deny").click()
    model = host.next_call()
    model.end(say(THIRD) + FINISH)
    for _ in "live", "saved":
        shows(page, FIRST, THIRD)
        ends(page, "completed")
        expect(page.locator("article .card .state")).to_have_text(["done", "denied"])
        page.reload()
    results = {each.get("tool_call_id"): each["content"] for each in model.body["messages"]}
    assert ("deliver_to" in results["a"], "denied" in results["b"]) == (True, True)
    assert [exchange["part"] for exchange in saved(page)] == [2]


def test_a_stale_tab_cannot_approve_a_later_messages_call_of_the_same_id(page, server, host):
    page.goto(server.url)
    ask(page, "Order one.")
    host.next_call().end(orders("a"))
    expect(page.locator(".card .state")).to_have_text(["needs approval"])
    stale = page.context.new_page()
    stale.route("**/watch", lambda route: route.abort())
    stale.goto(page.url)
    expect(stale.locator(".card .state")).to_have_text(["needs approval"])
    ask(page, "No, another.")
    host.next_call().end(orders("a"))
    expect(page.locator(".card .state")).to_have_text(["not approved", "needs approval"])
    stale.get_by_role("button", name="Approve").click()
    expect(stale.get_by_role("alert")).to_contain_text("moved on")
    expect(stale.locator(".card .state")).to_have_text(["not approved", "needs approval"])
    assert host.unseen.empty()


NOTE_FAILURES = """
    window.failures = [];
    new MutationObserver(() => {
        const shown = document.querySelectorAll(":is(.note, #problem):not(:empty)");
        failures.push(...[...shown].map((each) => each.textContent));
    }).observe(document.body, { subtree: true, childList: true, characterData: true });
"""


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def test_an_answer_outlives_its_worker_and_an_old_snapshot_cannot_spoil_it(page, host, tmp_path):
    turns, snapshot = tmp_path / "turns.db", tmp_path / "snapshot.db"
    with demo(tmp_path, **on_host(host), FLASK_ESSESSEY_LEASE="4") as server:
        page.goto(server.url)
        page.evaluate(NOTE_FAILURES)
        ask(page, "Tokyo?")
        weather = call('{"city": "Tokyo"}', "weather", index=0, id="a")
        host.next_call().end(say(FIRST) + sse(weather, chunk("tool_calls"), DONE))
        host.next_call().send(say("This round is lost"))
        shows(page, FIRST, "This round is lost")
        for worker in server.workers:
            worker.kill()
        recovered = host.next_call()
        recovered.send(say(SECOND))
        shows(page, FIRST, SECOND)
        copy_database(turns, snapshot)
        recovered.end(say(THIRD) + FINISH)
        ends(page, "completed")
        shows(page, FIRST, SECOND + THIRD)
        assert page.evaluate("failures") == []
        expect(page.locator(".card .state")).to_have_text(["done"])

        before = saved(page)
        server.stop()
        copy_database(snapshot, turns)
        server.start()
        # The hub takes the turn for lost again, and the part that recovers it is refused.
        wait_until(lambda: "is recovered as" in server.log.rpartition("Starting gunicorn")[2])
        assert page.request.delete(f"{page.url}/turn").ok  # It returns once that part is saved.
        assert saved(page) == before
        assert page.evaluate("failures") == []
        page.reload()
        shows(page, FIRST, SECOND + THIRD)
        ends(page, "completed")
    assert host.unseen.empty()


def test_a_database_from_before_parts_opens_and_a_repeat_spoils_no_answer(tmp_path):
    def answer(text, part, recovering=False):
        error = ErrorInfo("producer_lost", "", recovering=True) if recovering else None
        message = replace(reassemble(published(lambda pub: pub.text(text))), error=error)
        return SimpleNamespace(**ids, part=part, snapshot=lambda: message)

    def texts():
        return [each["answer"]["blocks"][0]["text"] for each in history.exchanges("u", "c")]

    ids = {"owner": "u", "stream_id": "c", "message_id": "old"}
    with closing(sqlite3.connect(tmp_path / "chats.db")) as db, db:
        db.execute(
            "CREATE TABLE exchanges (position INTEGER PRIMARY KEY,"
            " message_id TEXT UNIQUE, user TEXT, chat TEXT, question TEXT, answer TEXT)"
        )
        old = json.dumps(answer("Old.", 1).snapshot().to_dict())
        db.execute("INSERT INTO exchanges VALUES (1, 'old', 'u', 'c', '\"Hi\"', ?)", [old])
    history = runpy.run_path(FOLDER / "history.py")["History"](tmp_path / "chats.db")
    history.save_answer(answer("Half", 2))
    ids["message_id"] = "new"
    history.save_question(answer("", 1), "Hi")
    for text, part in ("Second", 2), ("First", 1), ("Second again", 2):
        history.save_answer(answer(text, part, recovering=True))
    assert texts() == ["Old.", "Second"]
    for text, part in ("Whole.", 3), ("Half", 4):
        history.save_answer(answer(text, part))
    assert texts() == ["Old.", "Whole."]


class TestThePage:
    def test_double_clicks_neither_stop_the_answer_nor_send_the_draft(self, page, server, host):
        page.goto(server.url)
        box = page.get_by_label("Your question")
        box.fill("Count.")
        page.get_by_role("button", name="Send").dblclick(delay=100)
        host.next_call().send(say(FIRST))
        shows(page, FIRST)
        expect(box).to_be_focused()
        expect(page.get_by_role("status")).to_have_text("Live")
        box.fill("A draft")
        page.get_by_role("button", name="Stop").dblclick(delay=100)
        ends(page, "cancelled")
        expect(box).to_have_value("A draft")
        assert len(saved(page)) == 1

    def test_right_to_left_questions_and_an_empty_answer_can_be_read(self, page, server, host):
        page.goto(server.url)
        questions = {
            "מה זה Python בכלל?": "rtl",
            "iPhone هل هو جيد؟": "rtl",
            "Is שלום a word?": "ltr",
        }
        for number, (question, direction) in enumerate(questions.items(), 1):
            ask(page, question)
            host.next_call().end(FINISH)
            expect(page.locator(".note")).to_have_text(["The model gave no answer."] * number)
            expect(page.locator(".question").last).to_have_css("direction", direction)

    def test_a_failed_history_is_explained_and_tried_again(self, page, server, host):
        to_mid_answer(page, server, host).end(FINISH)
        error_page = {"status": 502, "content_type": "text/html", "body": "<h1>Bad Gateway</h1>"}
        page.route("**/history", lambda route: route.fulfill(**error_page))
        page.reload()
        expect(page.get_by_role("alert")).to_have_text(
            "The chat could not be loaded. Trying again…"
        )
        page.unroute("**/history")
        shows(page, FIRST)
        expect(page.get_by_role("alert")).to_be_hidden()

    @pytest.mark.parametrize("has_arrived", [True, False])
    def test_a_lost_reply_neither_loses_nor_doubles_the_question(
        self, page, server, host, has_arrived
    ):
        def lose(route):
            for _ in range(2 * has_arrived):  # A browser may itself repeat a POST.
                assert route.fetch().status == 202
            route.abort()

        page.goto(server.url)
        page.route("**/turn", lose, times=1)
        ask(page, "Count.")
        if not has_arrived:
            expect(page.get_by_label("Your question")).to_have_value("Count.")
            expect(page.get_by_role("button", name="Send")).to_be_enabled()
            page.get_by_role("button", name="Send").click()
        expect(page.locator(".question")).to_have_text(["Count."])
        host.next_call().end(say(FIRST) + FINISH)
        ends(page, "completed")
        expect(page.get_by_label("Your question")).to_have_value("")
        expect(page.get_by_role("alert")).to_be_hidden()
        assert (len(saved(page)), host.unseen.empty()) == (1, True)

    def test_typed_text_is_never_lost(self, page, server, host):
        page.goto(server.url)
        box, problem, held = page.get_by_label("Your question"), page.get_by_role("alert"), []
        box.focus()
        page.keyboard.insert_text("x" * 8005)
        box.press("Enter")
        expect(problem).to_have_text("That is too long to send, by 5 characters.")
        expect(box).to_have_value("x" * 8005)

        box.fill("A draft")
        page.get_by_role("button", name="Atlantis").click()
        model = host.next_call()
        expect(page.get_by_role("status")).to_have_text("Live")
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        box.press("Enter")
        expect(problem).to_contain_text("still being written")
        model.end(FINISH)
        expect(problem).to_be_hidden()
        expect(box).to_have_value("A draft")

        page.route("**/turn", lambda route: held.append(route))
        box.press("Enter")
        box.press_sequentially("More")
        wait_until(lambda: page.evaluate("1") and held)
        held[0].continue_()
        host.next_call().end(FINISH)
        expect(box).to_have_value("More")
        expect(page.locator(".question").last).to_have_text("A draft")

    def test_new_chat_after_back_is_a_new_one(self, page, server):
        page.goto(server.url)
        urls = {page.url}
        for _ in range(2):
            with page.expect_navigation():
                page.get_by_role("link", name="New chat").click()
            urls.add(page.url)
            page.go_back()
        assert len(urls) == 3
