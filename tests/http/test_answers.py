"""Every row of the HTTP table, in both frameworks, under real gunicorn."""

import json
import uuid

import pytest

from essessey_sync import reassemble
from tests.support.servers import OUR_WORKER, gunicorn
from tests.support.site import (
    APPS,
    app_env,
    message,
    read_until_text,
    records,
    request,
    stats,
    stream,
)
from tests.support.turns import published, rich_turn
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

EVENT_SOURCE = {"Accept": "text/event-stream"}
every_setup = pytest.mark.parametrize("app", APPS.values(), ids=APPS)


@pytest.fixture(
    scope="module",
    params=[(name, worker) for name in APPS for worker in ("gthread", OUR_WORKER)],
    ids="-".join,
)
def site(request, tmp_path_factory):
    name, worker = request.param
    scratch = tmp_path_factory.mktemp("site")
    with gunicorn(APPS[name], worker=worker, env=app_env(scratch, heartbeat=0.1)) as server:
        server.scratch = scratch
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def id():
    return uuid.uuid4().hex


def runs(site, id):
    return [stream_id for stream_id, _ in records(site.scratch, "started")].count(id)


def cause(response):
    return response.status, json.load(response)["error"]["type"]


def test_a_turn_cut_after_every_event_resumes_to_the_same_message(site, id):
    events = list(stream(site, "POST", f"/turn/{id}"))
    assert reassemble(events).blocks == reassemble(published(rich_turn)).blocks
    for cut, event in enumerate(events[:-1], 1):
        assert list(stream(site, "GET", f"/turn/{id}", after=event.id)) == events[cut:]
    assert request(site, "GET", f"/turn/{id}", after=events[-1].id).status == 204


def test_a_disconnect_is_not_a_cancel(site, id):
    with stream(site, "POST", f"/turn/{id}?gate={id}") as source:
        head = read_until_text(source)
    wait_until(lambda: stats(site)["readers"] == 0)
    rest = stream(site, "GET", f"/turn/{id}", after=head[-1].id)
    (site.scratch / id).touch()
    assert reassemble([*head, *rest]).text == "0 1 "


def test_the_header_wins_over_the_query_and_a_repeated_post_is_a_reconnect(site, id):
    events = list(stream(site, "POST", f"/turn/{id}"))
    path = f"/turn/{id}?last_event_id={events[1].id}"
    assert list(stream(site, "GET", path)) == events[2:]
    assert list(stream(site, "GET", path, after=events[4].id)) == events[5:]
    assert list(stream(site, "POST", path, after=events[4].id)) == events[5:]
    again = list(stream(site, "POST", f"/turn/{id}", after="an id of nobody's.5"))
    assert len(again) == len(events)
    assert again[0].id != events[0].id


def test_an_event_source_that_repeats_its_starting_get_does_not_run_the_model_again(site, id):
    with stream(site, "GET", f"/ask/{id}?gate={id}") as source:
        head = read_until_text(source)
    rest = stream(site, "GET", f"/ask/{id}", after=head[-1].id)
    (site.scratch / id).touch()
    events = [*head, *rest]
    assert reassemble(events).text == "0 1 "
    for path, after in [(id, events[-1].id), (id, "gone.1"), (f"{id}x", events[0].id)]:
        assert request(site, "GET", f"/ask/{path}", after=after).status == 204
    assert (runs(site, id), runs(site, f"{id}x")) == (1, 0)


def test_the_hubs_errors_are_answers_with_their_cause(site, id):
    assert cause(request(site, "GET", f"/turn/{id}")) == (404, "turn_not_found")
    with stream(site, "POST", f"/turn/{id}?gate={id}") as source:
        head = read_until_text(source)
        assert cause(request(site, "POST", f"/turn/{id}")) == (409, "turn_in_progress")
        assert cause(request(site, "GET", f"/turn/{id}", after="x.1")) == (410, "cannot_resume")
        assert request(site, "DELETE", f"/turn/{id}").status == 204
        assert reassemble([*head, *source]).status == "cancelled"


def test_head_starts_no_turn_and_runs_no_body(site, id):
    response = request(site, "HEAD", f"/ask/{id}")
    assert (response.status, response.headers.get_content_type()) == (200, "text/event-stream")
    assert request(site, "HEAD", f"/turn/{id}").status == 404
    stream(site, "POST", f"/turn/{id}?gate={id}").close()
    assert request(site, "HEAD", f"/turn/{id}").status == 200
    wait_until(lambda: stats(site)["readers"] == 0)
    request(site, "DELETE", f"/turn/{id}")


def test_a_quiet_turn_gets_comment_lines_with_no_blank_line(site, id):
    with request(site, "POST", f"/turn/{id}?gate={id}") as response:
        while b"text_delta" not in response.readline():
            pass
        lines = [response.readline() for _ in range(4)]
    assert lines == [b"\n", *[b": keep-alive\n"] * 3]
    request(site, "DELETE", f"/turn/{id}")


@every_setup
def test_limits_give_503_but_never_stop_an_event_source(app, tmp_path):
    with gunicorn(app, env=app_env(tmp_path, max_turns=2, max_readers=1)) as site:
        starters = [stream(site, "POST", f"/turn/{id}?gate=g") for id in "ab"]
        for method, path in [("POST", "/turn/c"), ("GET", "/ask/c")]:
            refused = request(site, method, path, headers=EVENT_SOURCE)
            assert refused.headers["Retry-After"]
            assert cause(refused) == (503, "too_many_turns")
        assert cause(request(site, "GET", "/turn/a")) == (503, "too_many_readers")
        told_to_wait = stream(site, "GET", "/turn/a", headers=EVENT_SOURCE)
        assert (list(told_to_wait), told_to_wait.retry >= 2) == ([], True)
        (tmp_path / "g").touch()
        assert [reassemble(starter).text for starter in starters] == ["0 1 "] * 2


@every_setup
def test_a_store_that_is_down_is_503_at_a_start_and_a_retry_on_a_resume(app, tmp_path):
    (tmp_path / "turns.db").mkdir()
    with gunicorn(app, env=app_env(tmp_path, store=f"sqlite:///{tmp_path}/turns.db")) as site:
        for method, path in [("POST", "/turn/a"), ("GET", "/ask/a")]:
            refused = request(site, method, path, headers=EVENT_SOURCE)
            assert refused.status == 503
            assert str(tmp_path).encode() not in refused.read()
        for path in ("/turn/a", "/ask/a"):
            told_to_wait = stream(site, "GET", path, after=f"{'x' * 22}.1", headers=EVENT_SOURCE)
            assert (list(told_to_wait), told_to_wait.retry >= 2) == ([], True)


@every_setup
def test_memory_with_several_workers_is_a_configuration_error(app, tmp_path):
    with gunicorn(app, workers=2, env=app_env(tmp_path)) as site:
        assert request(site, "POST", "/turn/a").status == 500
        assert "ConfigurationError: This server runs several worker processes" in site.log


def test_the_sync_worker_is_warned_of_once(tmp_path):
    with gunicorn(APPS["flask"], worker="sync", threads=1, env=app_env(tmp_path)) as site:
        assert [message(site, "POST", "/turn/a").status for _ in range(2)] == ["completed"] * 2
        assert site.log.count(OUR_WORKER) == 1
