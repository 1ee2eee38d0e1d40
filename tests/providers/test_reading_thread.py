"""The thread that reads plain upstreams, and the ordinary way, on real sockets."""

import asyncio
import inspect
import random
import select
import signal
import socket
import ssl
import struct
import threading
import zlib
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from types import SimpleNamespace

import anthropic
import httpx
import httpx2
import openai
import pytest

from essessey_sync import Hub, InMemorySink, Publisher, TurnCancelled, UpstreamError
from essessey_sync.core import loop
from essessey_sync.core.rounds import this_thread
from essessey_sync.providers import reading_thread, relay, response_socket
from essessey_sync.providers.async_upstream import is_async as is_async_upstream
from essessey_sync.providers.plain_body import PlainBody, plain_body
from tests.providers.hosts import DONE, QUESTION, chunk, message, sse, text_block
from tests.providers.loopback import chat_answer
from tests.providers.scripted_host import ScriptedHost, chunked, hang_up, head
from tests.support.certificates import self_signed
from tests.support.waiting import in_thread, wait_until

SHARED = "essessey-upstreams"
END = b"0\r\n\r\n"
LAST = chunked(sse(chunk("stop"), DONE)) + END


class Spy(InMemorySink):
    """Notes which thread published each event."""

    def __init__(self):
        super().__init__()
        self.threads = []

    def emit(self, event):
        self.threads.append(threading.current_thread().name)
        super().emit(event)


def publisher(sink=None, *, shared=True):
    pub = Publisher(sink or InMemorySink(), stream_id="s", message_id="m", epoch="e")
    pub.may_block = not shared
    return pub


def text(words):
    return chunked(sse(chunk(content=words)))


def is_lent(count=1):
    return len(reading_thread.reading_thread()._loans) == count


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls"))


@pytest.fixture(params=["tcp", "tls"])
def host(request, certificate):
    with ScriptedHost(certificate if request.param == "tls" else None) as host:
        yield host
    wait_until(lambda: is_lent(0))


def done(result):
    """Wait for what an async client returns."""
    return loop.submit(result).result(20) if inspect.isawaitable(result) else result


def close(thing):
    is_async = isinstance(thing, httpx.AsyncClient | httpx2.AsyncClient) or is_async_upstream(thing)
    done(thing.aclose() if is_async else thing.close())


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture
def clients(host, is_async):
    kind = "AsyncClient" if is_async else "Client"
    made = {p: getattr(p, kind)(verify=host.verify, trust_env=False) for p in (httpx, httpx2)}
    yield made
    for client in made.values():
        close(client)


@pytest.fixture
def ask(host, clients):
    """Returns a function that sends a request, and returns the response and the host's socket."""

    def ask(package=httpx2, timeout=20, **options):
        client = clients[package]
        request = client.build_request("POST", host.url, json={}, timeout=timeout, **options)
        return done(client.send(request, stream=True)), host.asked()

    return ask


def wire(chance, gzip):
    """Return a chunked body, with whatever a host may do to its framing, or get wrong."""
    body = sse(*chat_answer("Où ça? " * chance.randint(1, 3), "Oslo"))
    body = body[: chance.choice([None, None, chance.randrange(len(body))])]
    cuts = sorted(chance.sample(range(1, len(body) + 9), 6))
    pieces = [body[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    if gzip:
        packer = zlib.compressobj(wbits=31)
        pieces = [packer.compress(piece) + packer.flush(zlib.Z_SYNC_FLUSH) for piece in pieces]
        pieces.append(packer.flush())
    forms = [b"%x\r\n%b\r\n"] * 24 + [b"%X;a=b\r\n%b\r\n", b"0000000%x \r\n%b\r\n"] * 4
    forms += [b"%x\r\n%b!!", b"-%x\r\n%b\r\n"]
    framed = b"".join(chance.choice(forms) % (len(piece), piece) for piece in pieces if piece)
    return framed + chance.choice([END, END, b"0\r\nTrailer: 1\r\n\r\n", b"", b"0\r\n"])


def outcome(pub, sink, response):
    try:
        result = relay(pub, response).stop_reason
    except UpstreamError as failure:
        result = str(failure), type(failure.__cause__)
    return result, sink.events


class Delivery:
    """Has the host send its next piece only when the client has found the socket dry."""

    def __init__(self, monkeypatch):
        self.pieces, self.connection = [], None
        receive = PlainBody._receive

        def receive_or_ask_for_more(body):
            data = receive(body)
            if not data or threading.current_thread().name == SHARED:
                self.send_next()
            return data

        monkeypatch.setattr(PlainBody, "_receive", receive_or_ask_for_more)

    def send_next(self):
        with suppress(OSError):
            if self.pieces:
                self.connection.sendall(self.pieces.pop(0))
            else:
                hang_up(self.connection)


@pytest.mark.parametrize("seed", range(12))
def test_both_ways_give_the_same_events_and_failure_wherever_the_bytes_are_cut(
    host, ask, seed, monkeypatch
):
    chance, delivery = random.Random(seed), Delivery(monkeypatch)
    gzip, package = seed % 3 == 0, (httpx, httpx2)[seed % 2]
    start, body = head("Connection: close", *["Content-Encoding: gzip"] * gzip), wire(chance, gzip)

    def read(first, *rest, shared):
        host.first = start + first
        response, delivery.connection = ask(package)
        delivery.pieces = list(filter(None, rest))
        if not shared:
            hang_up(delivery.connection)
        sink = Spy()
        return outcome(publisher(sink, shared=shared), sink, response), sink.threads

    wanted, _ = read(body, shared=False)
    found, threads = read(b"", *(body[at : at + 1] for at in range(len(body))), shared=True)
    assert found == wanted
    for _ in range(12):
        cuts = sorted(chance.choices(range(len(body) + 1), k=chance.randint(1, 8)))
        pieces = [body[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        found, more = read(*pieces, shared=True)
        assert found == wanted, cuts
        threads += more
    assert SHARED in threads or len(wanted[1]) <= 2


def open_openai(host, http, is_async):
    kind = openai.AsyncOpenAI if is_async else openai.OpenAI
    llm = kind(api_key="k", base_url=host.url, http_client=http)
    frames = [chunk(content="a"), chunk(content="b"), chunk("stop"), DONE]
    return done(llm.chat.completions.create(model="m", messages=QUESTION, stream=True)), frames, 1


def open_anthropic(host, http, is_async):
    kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
    llm = kind(api_key="k", base_url=host.url, http_client=http)
    helper = llm.messages.stream(model="m", messages=QUESTION, max_tokens=9)
    stream = done(helper.__aenter__() if is_async else helper.__enter__())
    return stream, message(text_block("a", "b")), 3


@pytest.mark.parametrize("open_stream", [open_openai, open_anthropic])
def test_an_sdks_stream_is_read_there_and_its_connection_is_used_again(
    host, clients, is_async, open_stream, monkeypatch
):
    monkeypatch.setattr(response_socket, "DRAIN_SECONDS", 20)
    for _ in range(2):
        stream, frames, first = open_stream(host, clients[httpx2], is_async)
        connection, sink = host.asked(), Spy()
        pub = publisher(sink)
        producer = in_thread(relay, pub, stream)
        wait_until(is_lent)
        connection.sendall(chunked(sse(*frames[:first])))
        wait_until(lambda pub=pub: pub.snapshot().text == "a")
        assert sink.threads[-1] == SHARED
        connection.sendall(chunked(sse(*frames[first:])))
        wait_until(lambda: is_lent(0))
        connection.sendall(END)
        assert producer.result(20).text == "ab"
        if hasattr(stream, "get_final_text"):
            assert done(stream.get_final_text()) == "ab"
        host.expect_another_request(connection)
    assert len(host.connections) == 1


@pytest.mark.parametrize("open_stream", [open_openai, open_anthropic])
def test_a_hang_up_is_the_same_error_of_the_sdks_either_way(host, clients, is_async, open_stream):
    failures = []
    for shared in True, False:
        stream, *_ = open_stream(host, clients[httpx2], is_async)
        hang_up(host.asked())
        failures.append(outcome(publisher(shared=shared), Spy(), stream))
    assert failures[0] == failures[1]
    assert "failed with" in failures[0][0][0]


@pytest.mark.parametrize("with_sink", [False, True])
def test_a_hubs_turn_is_read_there_unless_it_has_the_users_sinks(ask, with_sink):
    response, connection = ask()
    sink = Spy()
    with closing(Hub("memory://")) as hub:
        turn = hub.start(lambda pub: relay(pub, response), owner=1, sinks=[sink] * with_sink)
        connection.sendall(text("a"))
        wait_until(lambda: turn.snapshot().text == "a" and is_lent(not with_sink))
        connection.sendall(LAST)
        assert list(turn.events())[-1].event == "message_stop"
    assert SHARED not in sink.threads


def test_a_body_that_anything_else_may_watch_is_left_alone(host, ask, is_async, monkeypatch):
    a = "a" * is_async
    assert plain_body(ask()[0]) is not None
    assert (
        plain_body(ask(extensions={"trace": lambda *_: asyncio.sleep(0) if is_async else None})[0])
        is None
    )

    patched, wrapped, begun = ask()[0], ask()[0], ask()[0]
    setattr(patched, f"{a}iter_raw", getattr(patched, f"{a}iter_raw"))
    kind = type(wrapped.stream)
    wrapped.stream = type(kind.__name__, (kind,), {})(wrapped.stream, 0)
    begun.is_stream_consumed = True
    assert [plain_body(each) for each in (patched, wrapped, begun)] == [None] * 3

    changed = ask()[0]
    with monkeypatch.context() as patch:
        patch.delattr(httpx2.Response, "_get_content_decoder")
        changed.headers["content-encoding"] = "gzip"
        assert plain_body(changed) is None
    assert not changed.is_stream_consumed
    with monkeypatch.context() as patch:
        patch.setattr(httpx2.Response, f"{a}iter_bytes", lambda self: iter(()))
        assert plain_body(ask()[0]) is None
    for host.first in head("Content-Encoding: br"), b"HTTP/1.1 200 OK\r\n\r\n":
        assert plain_body(ask()[0]) is None


def test_a_silent_host_times_out_as_httpx_would_and_the_others_go_on(ask):
    (silent, _), (other, connection) = ask(timeout=0.3), ask()
    failing, going = (in_thread(relay, publisher(), each) for each in (silent, other))
    assert isinstance(failing.exception(20).__cause__, httpx2.ReadTimeout)
    connection.sendall(text("a") + LAST)
    assert going.result(20).text == "a"


def test_a_reset_is_a_read_error(ask):
    response, connection = ask()
    producer = in_thread(relay, publisher(), response)
    wait_until(is_lent)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
    assert isinstance(producer.exception(20).__cause__, httpx2.TransportError)


def test_a_stop_frees_the_producer_and_hangs_up(ask):
    (response, connection), pub = ask(), publisher()
    producer = in_thread(relay, pub, response)
    wait_until(is_lent)
    pub.cancel()
    assert isinstance(producer.exception(20), TurnCancelled)
    with suppress(OSError):
        assert connection.recv(1) == b""


def test_a_signals_exception_takes_the_body_back(ask, is_async):
    def interrupt(*_):
        raise KeyboardInterrupt

    response, _ = ask()
    before, main = signal.signal(signal.SIGUSR1, interrupt), threading.get_ident()
    try:
        in_thread(lambda: (wait_until(is_lent), signal.pthread_kill(main, signal.SIGUSR1)))
        with pytest.raises(KeyboardInterrupt):
            relay(publisher(), response)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert is_lent(0)
    if is_async:  # Its task closes it, on the loop.
        wait_until(lambda: response.is_closed)
    assert response.is_closed


def test_a_response_that_another_thread_closes_frees_its_producer(ask, monkeypatch):
    monkeypatch.setattr(reading_thread, "_CHECK_SECONDS", 0.05)
    response, _ = ask(timeout=None)
    producer = in_thread(relay, publisher(), response)
    wait_until(is_lent)
    close(response)
    assert isinstance(producer.exception(20).__cause__, httpx2.ReadError)


def test_a_socket_that_is_closed_under_it_takes_nothing_from_the_next_with_its_number(ask):
    closed, _ = ask()
    first = in_thread(relay, publisher(), closed)
    wait_until(is_lent)
    close(closed)
    response, connection = ask()
    second = in_thread(relay, publisher(), response)
    assert isinstance(first.exception(20), UpstreamError)
    connection.sendall(text("a") + LAST)
    assert second.result(20).text == "a"


@pytest.mark.parametrize("gzip", [False, True])
def test_a_large_frame_is_left_to_its_producer_who_then_lends_the_body_again(host, ask, gzip):
    packer = zlib.compressobj(wbits=31)

    def send(data):
        data = packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH) if gzip else data
        connection.sendall(chunked(data))

    host.first, sink = head(*["Content-Encoding: gzip"] * gzip), Spy()
    (response, connection), pub = ask(), publisher(sink)
    producer = in_thread(relay, pub, response)
    frame = sse(chunk(content="a" * 100_000))
    for at in range(0, len(frame), 3000):
        wait_until(is_lent, interval=0.001)
        send(frame[at : at + 3000])
    wait_until(lambda: len(pub.snapshot().text) == 100_000 and is_lent())
    assert SHARED not in sink.threads
    send(sse(chunk("stop", content="b"), DONE))
    assert producer.result(20).text.endswith("ab")
    assert SHARED in sink.threads


def test_a_flood_does_not_keep_another_stream_waiting(ask):
    (flood, flooding), (other, connection) = ask(), ask()
    pubs, is_over = [publisher(), publisher()], threading.Event()
    producers = [in_thread(relay, *each) for each in zip(pubs, (flood, other), strict=True)]

    def send_flood():
        while not is_over.is_set():
            flooding.sendall(text("a") * 500)

    wait_until(lambda: is_lent(2))
    sender = in_thread(send_flood)
    try:
        wait_until(lambda: pubs[0].snapshot().text)
        connection.sendall(text("b") + LAST)
        assert producers[1].result(20).text == "b"
    finally:
        is_over.set()
        pubs[0].cancel()
        hang_up(flooding)  # Or it could wait for room that a closed socket never makes.
    sender.exception(20)


def test_a_backlog_of_compressed_bytes_is_read_though_no_more_come(host, ask):
    host.first, words = head("Content-Encoding: gzip"), random.Random(0).randbytes(8000).hex()
    response, connection = ask()
    producer = in_thread(relay, publisher(), response)
    wait_until(is_lent)
    connection.sendall(chunked(zlib.compress(sse(chunk("stop", content=words), DONE), wbits=31)))
    assert producer.result(20).text == words


@pytest.mark.parametrize("is_async", [True])
def test_a_task_that_cancels_itself_gets_its_body_back_before_it_closes_it(ask, is_async):
    response, _ = ask()
    tasks, lent_at_exit = [], []

    @asynccontextmanager
    async def opened():
        tasks.append(asyncio.current_task())
        try:
            yield response
        finally:
            lent_at_exit.append(is_lent())

    producer = in_thread(relay, publisher(), opened())
    wait_until(is_lent)
    tasks[0].get_loop().call_soon_threadsafe(tasks[0].cancel)
    assert isinstance(producer.exception(20), UpstreamError)
    assert lent_at_exit == [False]


@pytest.mark.parametrize("host", ["tls"], indirect=True)
def test_a_host_that_ends_tls_and_keeps_the_socket_open_is_not_waited_for(host, ask):
    (response, connection), pub = ask(timeout=None), publisher()
    producer = in_thread(relay, pub, response)
    wait_until(is_lent)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)  # Both records come together.
    connection.sendall(text("a"))
    connection.setblocking(False)
    with suppress(ssl.SSLWantReadError):
        connection.unwrap()
    assert isinstance(producer.exception(20), UpstreamError)
    assert pub.snapshot().text == "a"


def test_poll_serves_where_there_is_no_epoll(ask, monkeypatch):
    monkeypatch.delattr(select, "epoll")
    thread = reading_thread.ReadingThread()
    monkeypatch.setattr(reading_thread, "_shared", SimpleNamespace(get=lambda: thread))
    (silent, _), (response, connection) = ask(timeout=0.2), ask()
    producer = in_thread(relay, publisher(), response)
    wait_until(is_lent)
    assert isinstance(in_thread(relay, publisher(), silent).exception(20), UpstreamError)
    connection.sendall(text("a") + LAST)
    assert producer.result(20).text == "a"


def test_a_long_round_keeps_its_order_and_writes_before_it_has_read_everything(ask, monkeypatch):
    monkeypatch.setattr(reading_thread, "_MAX_UNWRITTEN_TURNS", 2)
    is_held, may_go_on, steps = threading.Event(), threading.Event(), []

    def emit(descriptor, event):
        if b"hold" in event.data:
            this_thread.after_round[lambda: (is_held.set(), may_go_on.wait(20))] = None
        elif b"word" in event.data:
            steps.append(descriptor)
            this_thread.after_round[lambda: steps.append("write")] = None

    hosts, producers = {}, []
    for _ in range(4):
        response, connection = ask()
        descriptor = response.extensions["network_stream"].get_extra_info("socket").fileno()
        hosts[descriptor] = connection
        sink = SimpleNamespace(emit=partial(emit, descriptor))
        producers.append(in_thread(relay, publisher(sink), response))
    wait_until(lambda: is_lent(4))
    connection.sendall(text("hold"))
    assert is_held.wait(20)
    for descriptor in sorted(hosts, reverse=True):
        hosts[descriptor].sendall(text("word"))
        arrival = select.poll()
        arrival.register(descriptor, select.POLLIN)
        assert arrival.poll(20_000)
    may_go_on.set()
    wait_until(lambda: len(steps) == 8)
    first, second, third, fourth = sorted(hosts)
    assert steps == [first, second, "write", "write", third, fourth, "write", "write"]
    for connection in hosts.values():
        connection.sendall(LAST)
    assert {each.result(20).stop_reason for each in producers} == {"end_turn"}


@pytest.mark.parametrize("is_async", [True])
def test_a_stop_frees_the_producer_though_other_code_blocks_the_loop(ask, is_async):
    (response, _), pub, may_go_on = ask(), publisher(), threading.Event()
    producer = in_thread(relay, pub, response)
    wait_until(is_lent)

    async def block():
        pub.cancel()
        may_go_on.wait(60)

    loop.submit(block())
    try:
        assert isinstance(producer.exception(20), TurnCancelled)
    finally:
        may_go_on.set()
    wait_until(lambda: response.is_closed)


@pytest.mark.parametrize("host", ["tls"], indirect=True)
def test_good_records_are_read_before_a_bad_one_that_came_with_them(host, ask):
    (response, connection), pub = ask(timeout=None), publisher()
    producer = in_thread(relay, pub, response)
    wait_until(is_lent)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
    connection.sendall(text("a"))
    socket.socket.sendall(connection, b"This is no TLS record.")
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)
    assert isinstance(producer.exception(20).__cause__, httpx2.ReadError)
    assert pub.snapshot().text == "a"
