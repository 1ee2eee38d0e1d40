"""Serving the demo as `make demo` does, and using its page."""

from playwright.sync_api import expect

from tests.providers.hosts import DONE, chunk, sse
from tests.support.corpus import ROOT
from tests.support.servers import OUR_WORKER, gunicorn

FOLDER = ROOT / "examples" / "flask_app"
FINISH = sse(chunk("stop"), DONE)
FIRST = "One,  naïve 🙂\n"


def demo(data, **env):
    # Whatever keys the developer has set, a test must never reach a real model.
    no_model = dict.fromkeys(["ANTHROPIC_API_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"], "")
    env = no_model | {"DEMO_DATA": str(data), "DEMO_PACE": "0", "no_proxy": "127.0.0.1"} | env
    return gunicorn("app:app", worker=OUR_WORKER, workers=2, env=env, cwd=FOLDER)


def on_host(host):
    return {"OPENAI_BASE_URL": f"{host.url}/v1", "OPENAI_API_KEY": "key", "OPENAI_MODEL": "local"}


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
    expect(page.get_by_role("button", name="Stop")).to_be_hidden()


def to_mid_answer(page, server, host):
    page.goto(server.url)
    ask(page, "Count.")
    model = host.next_call()
    model.send(say(FIRST))
    shows(page, FIRST)
    return model
