"""Running the browser client in a page, and noting what it does."""

import json

from tests.support.servers import OUR_WORKER, gunicorn
from tests.support.site import app_env

_RUN = """async () => {
    const { follow, start, watch } = await import("/essessey/client.js");
    const plainFetch = fetch;
    Object.assign(window, { requests: [], heard: [], changes: [] });
    window.fetch = (url, init) => (requests.push({ url, ...init }), plainFetch(url, init));
    const noting = {
        onEvent: (name, data) => heard.push([name, data]),
        onChange: ({ status, text, error, streamId }) =>
            changes.push({ status, text, error, streamId }),
    };
    window.turn = %s;
}"""


def site(scratch, app="tests.static.app:app", **hub_options):
    env = app_env(scratch, store=f"sqlite:///{scratch}/turns.db", **hub_options)
    return gunicorn(app, worker=OUR_WORKER, env=env)


def run(page, server, expression):
    """Make `expression` the page's `turn`. It may use `noting` as its options."""
    page.goto(f"{server.url}/stats")
    page.evaluate(_RUN % expression)


def follow(page, server, id, **options):
    run(page, server, f"follow('/turn/{id}', {{ ...noting, ...{json.dumps(options)} }})")


def ended(page):
    """Return the turn once it has ended. It must have said so once, and left nothing open."""
    page.wait_for_function("turn.status !== 'streaming'")
    assert page.evaluate("requests.every(({ signal }) => signal.aborted)")
    assert page.evaluate("changes.filter(({ status }) => status !== 'streaming').length") == 1
    return json.loads(page.evaluate("turn.done.then(JSON.stringify)"))
