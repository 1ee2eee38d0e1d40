"""The Django example in Chromium, set up and served as its README says."""

import os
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
ENDLESS = "word " * 1000  # Its echo takes longer than a test may.


def manage(env, *arguments):
    command = [sys.executable, "manage.py", *arguments]
    return subprocess.run(command, cwd=FOLDER, env=os.environ | env, capture_output=True, text=True)


@pytest.fixture(scope="module")
def env(tmp_path_factory):
    return {
        "DEMO_DATA": str(tmp_path_factory.mktemp("django")),
        "DJANGO_SECRET_KEY": secrets.token_hex(32),
        "DJANGO_SETTINGS_MODULE": "chat.settings",
        "DJANGO_SUPERUSER_PASSWORD": PASSWORD,
    }


@pytest.fixture(scope="module")
def server(env):
    manage(env, "migrate").check_returncode()
    with gunicorn("chat.wsgi", worker=OUR_WORKER, workers=2, env=env, cwd=FOLDER) as server:
        yield server


@pytest.fixture
def log_in(server, env):
    """Logs a page in as a new user."""

    def log_in(page):
        name = secrets.token_hex(8)
        details = f"--username={name}", "--email=user@example.org"
        manage(env, "createsuperuser", "--noinput", *details).check_returncode()
        page.goto(server.url)
        page.get_by_label("Username").fill(name)
        page.get_by_label("Password").fill(PASSWORD)
        with page.expect_navigation():
            page.get_by_role("button", name="Log in").click()
        return page

    return log_in


def ask(page, question):
    page.get_by_label("Your question").fill(question)
    with page.expect_navigation():
        page.get_by_role("button", name="Send").click()


def test_a_user_starts_follows_and_stops_turns_and_each_answer_is_saved(page, log_in):
    ask(log_in(page), "<i>Hello</i> there")
    expect(page.locator("small")).to_have_text("completed")
    expect(page.locator("output")).to_have_text("You said: <i>Hello</i> there")
    ask(page, ENDLESS)
    expect(page.locator("#live output")).to_contain_text("You said: word")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#live small")).to_have_text("cancelled")
    shown = page.locator("output").all_text_contents()
    page.reload()
    assert page.locator("#live, i").count() == 0
    assert page.locator("output").all_text_contents() == shown
    assert page.locator("small").all_text_contents() == ["completed", "cancelled"]


def test_only_its_owner_with_a_csrf_token_can_touch_a_turn(page, browser, server, log_in):
    url = f"{server.url}/turn"

    def token(context):
        cookies = {cookie["name"]: cookie["value"] for cookie in context.cookies()}
        return {"X-CSRFToken": cookies["csrftoken"]}

    ask(log_in(page), ENDLESS)
    assert page.request.delete(url).status == 403
    assert page.request.post(url, form={"question": "Hi"}).status == 403
    assert page.request.post(url, form={"question": ""}, headers=token(page.context)).status == 400
    assert page.request.post(url, form={"question": "x"}, headers=token(page.context)).status == 409
    with browser.new_context() as stranger:
        assert stranger.request.get(url, max_redirects=0).status == 302
        assert log_in(stranger.new_page()).locator("output").count() == 0
        assert stranger.request.get(url).status == 404
        assert stranger.request.delete(url, headers=token(stranger)).status == 404
    page.reload()
    expect(page.locator("small")).to_have_text(["streaming"])
    assert page.request.delete(url, headers=token(page.context)).status == 204


def test_the_migration_matches_the_model(env):
    checked = manage(env, "makemigrations", "--check", "--dry-run")
    assert checked.returncode == 0, checked.stdout + checked.stderr


def test_a_missing_secret_key_is_named(env):
    assert "DJANGO_SECRET_KEY" in manage(env | {"DJANGO_SECRET_KEY": ""}, "migrate").stderr
