"""The demo in Chromium, served as `make demo` serves it."""

import json

import pytest
from playwright.sync_api import expect

from tests.examples.model_host import model_host
from tests.providers.hosts import DONE, call, chunk, message, sse, text_block
from tests.support.corpus import ROOT
from tests.support.servers import OUR_WORKER, gunicorn, nginx

pytestmark = pytest.mark.slow

FINISH = sse(chunk("stop"), DONE)
FIRST, SECOND, THIRD = "One,  naïve 🙂\n", "two\n\ndata: ", "three."
WATCH_SOURCES = """
    window.sources = [];
    window.EventSource = class extends EventSource {
        constructor(...args) { super(...args); sources.push(this); }
    };
"""


def demo(data, **env):
    # Whatever keys the developer has set, a test must never reach a real model.
    no_model = dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"], "")
    env = no_model | {"DEMO_DATA": str(data), "DEMO_PACE": "0", "no_proxy": "127.0.0.1"} | env
    folder = ROOT / "examples" / "flask_app"
    return gunicorn("app:app", worker=OUR_WORKER, workers=2, env=env, cwd=folder)


@pytest.fixture(scope="module")
def host():
    with model_host() as host:
        yield host


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def server(host, data):
    env = {"OPENAI_BASE_URL": f"{host.url}/v1", "OPENAI_API_KEY": "key", "OPENAI_MODEL": "local"}
    with demo(data, **env) as server:
        yield server


@pytest.fixture
def page(page):
    page.context.add_init_script(WATCH_SOURCES)
    return page


def say(text):
    return sse(chunk(content=text))


def ask(page, question):
    page.get_by_label("Your question").fill(question)
    page.get_by_role("button", name="Send").click()


def shows(page, *texts):
    """Wait for exactly these text blocks. Playwright's own matchers would fold white space."""
    page.wait_for_function(
        """(want) => JSON.stringify(want) === JSON.stringify(
            [...document.querySelectorAll(".text")].map((block) => block.textContent))""",
        arg=texts,
    )


def ends(page, status):
    expect(page.locator("article").last).to_have_attribute("data-status", status)
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    # A closed EventSource never reconnects.
    assert page.evaluate("sources.every((source) => source.readyState === source.CLOSED)")


def to_mid_answer(page, server, host):
    page.goto(server.url)
    ask(page, "Count.")
    model = host.next_call()
    model.send(say(FIRST))
    shows(page, FIRST)
    return model


def test_the_drop_button_and_a_reload_in_mid_answer_give_the_exact_text(page, server, host):
    model = to_mid_answer(page, server, host)
    page.get_by_role("button", name="Drop connection").click()
    model.send(say(SECOND))
    page.wait_for_function("sources.length === 2")
    shows(page, FIRST + SECOND)
    page.reload()
    shows(page, FIRST + SECOND)
    model.end(say(THIRD) + FINISH)
    ends(page, "completed")
    shows(page, FIRST + SECOND + THIRD)
    assert page.evaluate("sources.length") == 1
    page.reload()
    shows(page, FIRST + SECOND + THIRD)
    assert page.evaluate("sources.length") == 0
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
        assert stranger.request.get(f"{page.url}/turn").status == 404
        assert stranger.request.delete(f"{page.url}/turn").status == 404
    model.end(FINISH)
    ends(page, "completed")


def test_a_refused_question_is_not_saved(page, server, host):
    model = to_mid_answer(page, server, host)
    url = f"{page.url}/turn"
    assert page.request.post(url, data={"question": "Too soon."}).status == 409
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
    expect(page.locator(".card .state")).to_have_text(["done", "failed"])
    expect(page.locator(".text").last).to_contain_text("In Paris it is 14 °C and windy.")
    expect(page.locator(".thinking p")).to_be_hidden()
    page.locator("summary").click()
    expect(page.locator(".thinking p")).to_be_visible()
    fits = "(node) => node.scrollWidth <= node.clientWidth"
    assert all(page.locator(selector).evaluate(fits) for selector in ("html", "main"))
