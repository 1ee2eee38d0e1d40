"""The Django example in Chromium, set up and served as its README says."""

import json
import os
import re
import secrets
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.support.corpus import ROOT
from tests.support.servers import OUR_WORKER, gunicorn

pytestmark = pytest.mark.slow

FOLDER = ROOT / "examples" / "django_app"
PASSWORD = secrets.token_hex(8)
ENDLESS = "Talk forever"
PHONE = {"width": 360, "height": 640}
# Each test has a user who is logged in already, because hashing a password takes a second.
SET_UP = """
from django.contrib.auth.models import User
from django.core.management import call_command
from django.test import Client
call_command("migrate", verbosity=0)
call_command("makemigrations", check=True, dry_run=True, verbosity=0)
User.objects.create_user("first", password={!r})
for number in range(30):
    client = Client()
    client.force_login(User.objects.create(username=number))
    print(client.cookies["sessionid"].value)
"""


def manage(env, *arguments):
    command = [sys.executable, "manage.py", *arguments]
    env = os.environ | {"PYTHONPATH": str(ROOT)} | env
    return subprocess.run(command, cwd=FOLDER, env=env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {
        "DEMO_DATA": str(tmp_path_factory.mktemp("django")),
        "DEMO_PACE": "0.002",
        "DJANGO_SECRET_KEY": secrets.token_hex(32),
        "DJANGO_SETTINGS_MODULE": "chat.settings",
    }


@pytest.fixture(scope="module")
def sessions(env):
    done = manage(env, "shell", "-v0", "-c", SET_UP.format(PASSWORD))
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.split()


@pytest.fixture(scope="module")
def server(env, sessions):
    with gunicorn("chat.wsgi", worker=OUR_WORKER, workers=2, env=env, cwd=FOLDER) as server:
        yield server


class Chat:
    def __init__(self, page, url):
        self.page = page
        self.box = page.get_by_label("Your question")
        self.send = page.get_by_role("button", name="Send")
        self.stop = page.get_by_role("button", name="Stop")
        self.problem = page.locator("#problem")
        self.questions = page.locator(".question")
        self.answers = page.locator(".answer")
        page.goto(url)

    def ask(self, question, status="completed"):
        count = self.questions.count()
        self.box.fill(question)
        self.send.click()
        expect(self.box).to_have_value("")
        self.wait_for(status, count)

    def wait_for(self, status, at=0):
        ending = self.page.locator(".essessey-ending").nth(at)
        expect(ending).to_have_attribute("data-status", status)


@pytest.fixture
def visit(server, sessions):
    def visit(page):
        cookie = {"name": "sessionid", "value": sessions.pop(), "url": server.url}
        page.context.add_cookies([cookie])
        return Chat(page, server.url)

    return visit


@pytest.fixture
def chat(page, visit):
    return visit(page)


def test_a_user_logs_in_and_gets_an_answer_that_is_saved_with_no_script_but_htmx(page, server):
    chat = Chat(page, server.url)
    page.get_by_label("Username").fill("first")
    page.get_by_label("Password").fill(PASSWORD)
    with page.expect_navigation():
        page.get_by_role("button", name="Log in").click()
    chat.ask("<i>Hello</i> there")
    expect(chat.box).to_be_focused()
    expect(chat.answers.locator("blockquote")).to_have_text("<i>Hello</i> there")
    shown = page.locator("main").inner_text()
    page.route("**/events?*", lambda route: route.abort())
    page.reload()
    assert page.locator("main").inner_text() == shown
    assert page.locator("main i, script:not([src*=django_htmx])").count() == 0


def test_double_clicks_send_once_and_stop_once_and_a_busy_chat_keeps_the_draft(chat):
    chat.box.fill(ENDLESS)
    chat.send.dblclick(delay=60)
    expect(chat.box).to_have_value("")
    expect(chat.answers).to_contain_text(["and on"])
    chat.box.fill("A draft")
    chat.box.press("Enter")
    expect(chat.problem).to_have_text("Wait for this answer, or stop it.")
    chat.page.reload()
    expect(chat.answers).to_contain_text(["and on"])
    chat.wait_for("streaming")
    chat.box.fill("A draft")
    chat.stop.dblclick(delay=60)
    expect(chat.answers).to_contain_text(["Stopped."])
    expect(chat.box).to_have_value("A draft")
    chat.ask("Next")
    expect(chat.questions).to_have_text([ENDLESS, "Next"])


def test_a_refund_waits_through_a_reload_and_a_second_tab_follows_everything(chat, server):
    other = Chat(chat.page.context.new_page(), server.url)
    chat.ask("A refund, please")
    chat.page.reload()
    expect(chat.page.locator("form pre")).to_contain_text('"amount": 24')
    other.page.get_by_role("button", name="Approve").dblclick()
    expect(chat.answers).to_contain_text(["The money is on its way."])
    other.ask("Another refund")
    chat.page.get_by_label("Reason").fill("No")
    chat.page.get_by_label("Reason").press("Enter")
    expect(other.answers.last).to_contain_text("I have left it.")
    chat.ask("Thanks")
    chat.page.reload()
    for tab in chat, other:
        expect(tab.questions).to_have_text(["A refund, please", "Another refund", "Thanks"])
        expect(tab.answers).to_contain_text(["on its way", "left it", "Thanks"])
        expect(tab.page.locator("summary span")).to_have_text(["done", "done", "done", "denied"])
        expect(tab.problem).to_be_hidden()


def test_a_failed_request_or_a_lost_reply_loses_nothing_and_asks_once(chat):
    def lose_the_reply(route):
        route.fetch()
        route.abort()

    chat.box.fill("Only once")
    faults = [
        lambda route: route.abort(),
        lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>Bad</h1>"),
        lose_the_reply,
    ]
    for fault in faults:
        chat.problem.evaluate("problem => problem.replaceChildren()")
        chat.page.route("**/ask", fault, times=1)
        chat.send.click()
        expect(chat.problem).to_have_text(
            "That may not have gone through. It is safe to try again."
        )
        expect(chat.box).to_have_value("Only once")
    chat.wait_for("completed")
    chat.send.click()
    expect(chat.box).to_have_value("")
    expect(chat.problem).to_be_hidden()
    chat.ask("Only once")
    expect(chat.questions).to_have_count(2)


@pytest.mark.parametrize("slow", ["ask", "clear"])
def test_what_is_typed_during_a_slow_request_stays_in_the_box(chat, slow):
    held = []
    chat.page.route(f"**/{slow}", lambda route: held.append(route), times=1)
    chat.box.fill("First")
    chat.box.press("Enter")
    while not held:
        chat.page.wait_for_timeout(10)
    chat.page.keyboard.type(" and more")
    held[0].continue_()
    expect(chat.box).to_have_value("and more")
    chat.page.keyboard.type("!")
    expect(chat.box).to_have_value("and more!")
    expect(chat.questions).to_have_text(["First"])


def test_problems_are_put_in_words_and_keep_the_text(chat):
    chat.box.fill("x" * 4001)
    chat.send.click()
    expect(chat.problem).to_contain_text("this has 4001")
    expect(chat.box).to_have_value("x" * 4001)
    chat.ask("Say nothing")
    expect(chat.problem).to_be_hidden()
    chat.ask("Fail", "failed")
    expect(chat.answers).to_have_text(["The answer was empty.", re.compile("^[A-Z][a-z ']+\\.$")])
    chat.page.context.clear_cookies(name="sessionid")
    chat.box.fill("Still here")
    chat.send.click()
    expect(chat.problem).to_contain_text("You are logged out.")
    expect(chat.box).to_have_value("Still here")


def test_an_outage_shows_until_it_ends_and_the_page_then_has_what_it_missed(chat):
    chat.page.route("**/events?*", lambda route: route.fulfill(status=502))
    chat.page.reload()
    chat.box.fill("Unseen")
    chat.send.click()
    outage = chat.page.locator("#outage")
    expect(outage).to_have_text("Reconnecting")
    outage.evaluate("outage => outage.getAnimations().forEach(wait => wait.finish())")
    expect(outage).to_be_visible()
    chat.page.unroute("**/events?*")
    expect(chat.answers).to_contain_text(["Unseen"])
    expect(outage).to_be_hidden()


def test_on_a_phone_text_runs_its_own_way_and_the_controls_stay_on_screen(chat):
    def left_of(word):
        return chat.questions.last.evaluate(
            """(question, word) => {
                const range = new Range(), at = question.textContent.indexOf(word)
                range.setStart(question.firstChild, at)
                range.setEnd(question.firstChild, at + 1)
                return range.getBoundingClientRect().left
            }""",
            word,
        )

    chat.page.set_viewport_size(PHONE)
    for question in "מהי Python בעצם", "Python هي لغة":
        chat.ask(question)
        positions = list(map(left_of, question.split()))
        assert positions == sorted(positions, reverse=True)
    chat.ask("https://example.org/" + "a" * 300)
    for element in chat.box, chat.send, chat.stop, chat.answers.last.locator("li").last:
        expect(element).to_be_in_viewport(ratio=0.99)
    for element in chat.page.locator("html, main").all():
        assert element.evaluate("element => element.scrollWidth") <= PHONE["width"]


def test_only_its_owner_with_a_csrf_token_can_touch_a_turn(chat, browser, server, visit):
    chat.ask("A refund")
    form = chat.page.locator(".essessey-approval")
    fields = json.loads(form.get_attribute("hx-vals"))
    fields[form.locator("button").last.get_attribute("name")] = "approve"
    for path in "ask", "approve", "stop":
        assert chat.page.request.post(f"{server.url}/{path}", form=fields).status == 403
    with browser.new_context() as context:
        assert context.request.get(f"{server.url}/events", max_redirects=0).status == 302
        stranger = visit(context.new_page())
        token = stranger.page.locator("[name=csrfmiddlewaretoken]").input_value()
        for path in "approve", "stop":
            headers = {"X-CSRFToken": token}
            assert (
                context.request.post(f"{server.url}/{path}", form=fields, headers=headers).status
                == 404
            )
        expect(stranger.answers).to_have_count(0)
    expect(form).to_be_visible()


def test_a_repeated_or_late_save_spoils_no_answer(env, sessions):
    code = """
from types import SimpleNamespace as Turn
from chat.agent import Exchange, ParsedStream, save
Exchange.objects.create(user_id=1, message_id="repeated", question="")
for part, model in (1, "a"), (2, "b"), (2, "c"), (1, "d"):
    save(Turn(message_id="repeated", part=part, snapshot=lambda: ParsedStream(model=model)))
print(Exchange.objects.filter(message_id="repeated").get().answer.model)
Exchange.objects.filter(message_id="repeated").delete()
"""
    assert manage(env, "shell", "-v0", "-c", code).stdout == "b\n"


def test_a_missing_secret_key_is_named(env):
    assert "DJANGO_SECRET_KEY" in manage(env | {"DJANGO_SECRET_KEY": ""}, "migrate").stderr
