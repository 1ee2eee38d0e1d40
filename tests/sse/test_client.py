import itertools
import random
import socket
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from essessey_sync import Event, EventsLost, Stream, TransportError, reassemble
from essessey_sync.sse import BadResponse, connect, frame, resuming_source
from tests.apps.scripts import counted
from tests.sse.wires import SSE, Hanging, answer, cutting_proxy, scripted, streamed
from tests.support.servers import gunicorn
from tests.support.site import APPS, app_env, records
from tests.support.turns import published, rich_turn
from tests.support.waiting import in_thread

TURN = published(rich_turn)
OTHER_TURN = published(rich_turn)
JSON = "Content-Type: application/json"

pytestmark = pytest.mark.slow


def with_ids(events, id_of):
    return [Event(event.event, event.data, id_of(at)) for at, event in enumerate(events)]


def payloads(events):
    return [event.data for event in events]


@pytest.fixture
def waits(monkeypatch):
    """The waits between tries, which take no real time."""
    waited = []

    class Closed(threading.Event):
        def wait(self, timeout):
            waited.append(timeout)
            return self.is_set()

    monkeypatch.setattr(resuming_source, "threading", SimpleNamespace(Event=Closed))
    monkeypatch.setattr(resuming_source, "time", SimpleNamespace(monotonic=lambda: sum(waited)))
    return waited


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("site")
    with gunicorn(APPS["flask"], threads=16, env=app_env(scratch, heartbeat=0.1)) as server:
        server.scratch = scratch
        yield server


@pytest.mark.parametrize("seed", range(6))
def test_a_real_turn_arrives_exactly_through_a_proxy_that_cuts_at_random_bytes(site, waits, seed):
    rng, path = random.Random(seed), f"/turn/cut-{seed}"

    def next_cut(request):  # A POST that gets no status line is rightly an error.
        return rng.randrange(20 if request.method == "POST" else 0, 1500)

    query = "?count=100&delay=0.002" if seed % 2 else ""
    with cutting_proxy(site.port, next_cut) as proxy:
        events = list(connect(proxy.url + path + query, method="POST", json={}))
    assert events == list(connect(site.url + path))
    assert reassemble(events).text == (counted(100) if query else reassemble(TURN).text)
    assert [request.method for request in proxy.requests[:3]] == ["POST", "GET", "GET"]
    assert [id for id, _ in records(site.scratch, "started")].count(f"cut-{seed}") == 1


def test_a_real_answer_cut_at_every_byte_of_its_head_is_resumed(site, waits):
    whole = list(connect(f"{site.url}/turn/head", method="POST"))
    cuts = iter([*range(330), 10**6])
    with cutting_proxy(site.port, lambda request: next(cuts)) as proxy:
        assert list(connect(f"{proxy.url}/turn/head", give_up_after=10**6)) == whole


def test_a_real_view_resumes_ends_and_refuses_as_the_client_expects(site):
    url = f"{site.url}/turn/real"
    whole = list(connect(url, method="POST"))
    assert list(connect(url, headers={"last-event-id": whole[4].id})) == whole[5:]
    assert list(connect(url, headers={"Last-Event-ID": whole[-1].id})) == []
    with pytest.raises(BadResponse, match="404") as caught:
        connect(f"{site.url}/turn/nobody")
    assert (caught.value.status, caught.value.error_type) == (404, "turn_not_found")


def test_a_reader_keeps_to_its_own_turn_when_the_stream_has_moved_on(site):
    with cutting_proxy(site.port, lambda request: 1500) as proxy:
        first = connect(f"{proxy.url}/turn/moved?count=30", method="POST")
        events = [next(first)]
        own = list(connect(f"{site.url}/turn/moved"))
        list(connect(f"{site.url}/turn/moved?count=1", method="POST"))
        assert [*events, *first] == own


def test_a_post_is_sent_once_and_resumed_with_a_get_on_its_content_location():
    first = streamed(TURN[:5], "Content-Location: resume?a=1")
    with scripted(first + frame(TURN[5])[:-1], streamed(TURN[5:])) as site:
        source = connect(f"{site.url}/x/ask", method="post", json={"q": 1}, headers={"X-Key": "k"})
        assert list(source) == TURN and source.last_event_id == TURN[-1].id
    post, get = site.requests
    assert (post.method, post.body) == ("POST", b'{"q":1}')
    assert post.headers["Content-Type"] == "application/json"
    assert (get.method, get.path, get.body) == ("GET", "/x/resume?a=1", b"")
    assert (get.headers["Last-Event-ID"], get.headers["X-Key"]) == (TURN[4].id, "k")


def test_a_content_location_that_may_be_cut_short_is_not_used():
    head = f"HTTP/1.1 200 OK\r\n{SSE}\r\nContent-Location: /turns/1".encode()  # Of /turns/12.
    with scripted(head, streamed(TURN)) as site:
        assert list(connect(f"{site.url}/ask", method="POST")) == TURN
    assert site.requests[1].path == "/ask"


def test_a_post_with_no_answer_is_an_error_since_a_get_might_find_an_older_turn():
    with scripted(b"", streamed(TURN)) as site, pytest.raises(TransportError, match="not repeated"):
        connect(site.url, method="POST")
    assert len(site.requests) == 1


def test_no_request_goes_to_another_origin():
    with scripted(streamed(TURN)) as other:
        first = streamed(TURN[:3], f"Content-Location: {other.url}/resume")
        with scripted(first, streamed(TURN[3:])) as site:
            assert list(connect(site.url)) == TURN
        with (
            scripted(answer("302 Found", f"Location: {other.url}/login?token=t")) as site,
            pytest.raises(BadResponse, match="/login, which is not followed"),
        ):
            connect(site.url)
    assert other.requests == []


@pytest.mark.parametrize(("method", "status"), [("GET", 301), ("GET", 307), ("POST", 303)])
def test_a_redirect_within_the_origin_is_followed_with_a_get(method, status):
    with scripted(answer(f"{status} Moved", "Location: /new"), streamed(TURN)) as site:
        assert list(connect(site.url, method=method)) == TURN
    assert (site.requests[1].method, site.requests[1].path) == ("GET", "/new")


@pytest.mark.parametrize(
    ("method", "reply", "cause"),
    [
        ("POST", answer("301 Moved", "Location: /slash/"), "301 with a redirect to /slash/"),
        ("POST", answer("307 Moved", "Location: /new"), "307 with a redirect"),
        ("GET", answer("302 Found", "Location: /loop"), "too many redirects"),
        ("GET", answer("200 OK", "Content-Type: text/html", body=b"Log in"), "text/html.*Log in"),
        ("GET", answer("200 OK", JSON, "Content-Length: 0"), "application/json"),
        ("GET", answer("403 Forbidden", body=b"CSRF\n failed"), "403 Forbidden: CSRF failed"),
        (
            "POST",
            answer("503 Busy", JSON, body=b'{"error": {"type": "full", "message": "No room."}}'),
            r"503 Busy: No room. \(full\)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_answer_shows_its_cause_and_not_the_urls_query(method, reply, cause):
    with scripted(reply) as site, pytest.raises(BadResponse, match=cause) as caught:
        connect(f"{site.url}/?key=secret", method=method)
    assert "secret" not in str(caught.value)
    assert [request.method for request in site.requests].count("POST") <= 1


ID_SCHEMES = {
    "ours": lambda at: TURN[at].id,
    "opaque": lambda at: f"é-{at * 7919 % 101}",
    "timestamps": lambda at: f"{1700 + at}.{at * 37 % 100}",
}


@pytest.mark.parametrize("resumed_at", [0, 1, 7, 8])
@pytest.mark.parametrize("scheme", ID_SCHEMES)
def test_events_that_a_server_sends_again_are_not_repeated(waits, scheme, resumed_at):
    events = with_ids(TURN, ID_SCHEMES[scheme])
    with scripted(streamed(events[:8]), streamed(events[resumed_at:])) as site:
        assert list(connect(site.url)) == events
    assert site.requests[1].headers["Last-Event-ID"].encode("latin-1").decode() == events[7].id


@pytest.mark.parametrize(("every", "resumed_at"), [(5, 6), (5, 0), (None, 0)])
def test_events_without_ids_of_their_own_are_neither_repeated_nor_lost(waits, every, resumed_at):
    events = with_ids(TURN, lambda at: str(at) if every and at % every == 0 else None)
    with scripted(streamed(events[:9]), streamed(events[resumed_at:])) as site:
        assert payloads(connect(site.url)) == payloads(TURN)


def test_one_of_our_events_sent_twice_on_one_connection_comes_once():
    with scripted(streamed([*TURN[:5], TURN[4], TURN[3], *TURN[5:]])) as site:
        assert list(connect(site.url)) == TURN


@pytest.mark.parametrize(
    ("first", "second", "raised"),
    [
        (TURN, OTHER_TURN, TransportError),
        (TURN, OTHER_TURN[8:], TransportError),
        (TURN, TURN[9:], EventsLost),
        (with_ids(TURN, str), with_ids(OTHER_TURN, str), TransportError),
        (with_ids(TURN, str), with_ids(OTHER_TURN, hex), TransportError),
        (with_ids(TURN, lambda at: None), with_ids(TURN[9:], lambda at: None), TransportError),
    ],
    ids=["from its start", "midway", "a gap", "the same ids", "other ids", "no ids"],
)
def test_another_turn_or_a_gap_is_an_error_and_none_of_it_is_given(waits, first, second, raised):
    given = []
    with (
        scripted(streamed(first[:8]), streamed(second)) as site,
        pytest.raises(raised, match=r"another turn|Expected event 9"),
    ):
        given.extend(connect(site.url))
    assert given == first[:8]


@pytest.mark.parametrize("id", [None, TURN[0].id[:-1] + "lost"], ids=["no id", "its own"])
@pytest.mark.parametrize("reconnects", [False, True])
def test_an_error_event_ends_the_turn_whatever_its_id(waits, id, reconnects):
    error = [Event("error", b'{"error": {"type": "producer_lost"}}', id)]
    script = [TURN[:5], error] if reconnects else [TURN[:5] + error]
    with scripted(*map(streamed, script)) as site:
        assert reassemble(connect(site.url)).error.type == "producer_lost"
    assert len(site.requests) == len(script)


def test_a_204_ends_the_source(waits):
    with scripted(streamed(TURN[:5]), answer("204 No Content")) as site:
        assert list(connect(site.url)) == TURN[:5]


def test_the_terminal_event_hangs_up_on_a_server_that_lingers():
    with scripted(Hanging(streamed(TURN))) as site:
        source = connect(site.url)
        assert reassemble(source).status == "completed" and site.hung_up.wait(20)


def test_a_silent_connection_is_given_up_and_resumed():
    def reply(request):
        return streamed(TURN) if "Last-Event-ID" in request.headers else Hanging(streamed(TURN[:5]))

    with scripted(reply) as site:
        assert list(connect(site.url, timeout=0.2)) == TURN


def test_connections_that_last_count_as_progress_though_they_bring_only_comments(waits):
    resuming_source.time.monotonic = itertools.count(step=11).__next__
    quiet = [streamed([], before=b": keep-alive\n")] * 20
    with scripted(streamed(TURN[:5]), *quiet, streamed(TURN[5:])) as site:
        assert list(connect(site.url)) == TURN


def test_a_busy_server_is_given_the_time_that_it_asks_for(waits):
    busy, full = streamed([], before=b"retry: 3000\n"), answer("503 Busy", "Retry-After: 7")
    with scripted(streamed(TURN[:5]), busy, full, b"", streamed(TURN[5:])) as site:
        assert list(connect(site.url)) == TURN
    assert waits[0] < 1
    assert all(
        asked <= wait <= asked * 1.25 for asked, wait in zip([3, 7, 3], waits[1:], strict=True)
    )


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (answer("502 Bad Gateway"), "502"),
        (streamed([]), "ended before"),
        (streamed(TURN[:5]), "ended before"),
        (streamed([], before=b"retry: 99999999\n"), "asks for a wait"),
    ],
    ids=["refusing", "empty", "repeating", "asking too much"],
)
def test_with_no_progress_it_backs_off_and_in_the_end_gives_up(waits, reply, cause):
    with (
        scripted(streamed(TURN[:5]), reply) as site,
        pytest.raises(TransportError, match=f"Gave up.*{cause}"),
    ):
        list(connect(site.url))
    assert sum(waits) <= 60.001 and len(site.requests) < 20
    assert waits[:8] == sorted(waits[:8])


def test_progress_starts_the_backoff_and_the_patience_anew(waits):
    with scripted(*(streamed([event]) for event in TURN)) as site:
        assert list(connect(site.url, give_up_after=0.5)) == TURN


def test_a_refusal_on_a_resume_is_not_tried_again(waits):
    with scripted(streamed(TURN[:5]), answer("410 Gone")) as site:
        message = reassemble(connect(site.url))
    assert message.status == "truncated" and "410" in message.error.message
    assert len(site.requests) == 2


@pytest.mark.parametrize(
    "reply",
    [Hanging(streamed(TURN[:1])), streamed(TURN[:1], before=b"retry: 50000\n")],
    ids=["reading", "waiting to retry"],
)
def test_closing_from_another_thread_wakes_the_reader(reply):
    with scripted(reply) as site:
        source = connect(site.url)
        next(source)
        reader = in_thread(list, source)
        with pytest.raises(TimeoutError):
            reader.result(0.05)
        source.close()
        assert reader.result(20) == [] and len(site.requests) == 1


@pytest.mark.parametrize(
    "wrap", [lambda source: source, Stream.from_source], ids=["unread", "Stream"]
)
def test_closing_hangs_up(wrap):
    with scripted(Hanging(streamed(TURN[:1]))) as site:
        with wrap(connect(site.url)) as reader:
            pass
        assert site.hung_up.wait(20), reader


def test_a_server_that_is_not_there_is_an_error_at_once():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(TransportError, match="Cannot connect"):
            connect(f"http://127.0.0.1:{unused.getsockname()[1]}/")


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("/turn", {}, "http://"),
        ("http://user:password@127.0.0.1/", {}, "Authorization"),
        ("http://127.0.0.1/", {"json": {}}, "POST"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused_before_it_is_sent(url, options, cause):
    with pytest.raises(ValueError, match=cause):
        connect(url, **options)


def test_without_urllib3_the_error_names_the_extra():
    script = (
        "import sys; sys.modules['urllib3'] = None; from essessey_sync import sse; sse.connect('')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "essessey-sync[client]" in result.stderr
