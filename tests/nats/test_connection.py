import gc
import signal
import ssl
import subprocess
import sys
import threading

import psutil
import pytest

from essessey_sync import ConfigurationError, Event, EventTooLarge, TransportError, reassemble
from essessey_sync.nats import NatsSink, NatsSource, connect
from tests.support.servers import free_port, nats_server, program
from tests.support.waiting import in_thread, wait_until

pytestmark = pytest.mark.slow


def payloads(source, count):
    return [source.get(20).data for _ in range(count)]


def run_python(script, url):
    prelude = (
        "import os, sys\n"
        "from essessey_sync import Publisher, reassemble\n"
        "from essessey_sync.nats import NatsSink, NatsSource, connect\n"
        "conn = connect(sys.argv[1], timeout=20)\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", prelude + script, url], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_thread_lives_from_the_first_use_to_the_close(server):
    before = set(threading.enumerate())
    conn = connect(server.url, timeout=20)
    assert set(threading.enumerate()) <= before
    conn.flush()
    [thread] = set(threading.enumerate()) - before
    conn.close()
    conn.close()
    assert not thread.is_alive()
    with pytest.raises(TransportError, match="closed"):
        conn.publish("a", b"")


def test_a_dropped_connection_delivers_and_ends_its_thread(server, conn):
    with NatsSource(conn, "dropped") as source:
        before = set(threading.enumerate())
        connect(server.url, timeout=20).publish("dropped.n", b"1")
        gc.collect()
        assert payloads(source, 1) == [b"1"]
        wait_until(lambda: set(threading.enumerate()) <= before)


def test_many_threads_publish_in_order_through_a_small_buffer_and_close_loses_nothing(server, conn):
    def publish(thread):
        for n in range(1000):
            sender.publish(f"many.{thread}", b"%d" % n)

    with NatsSource(conn, "many") as source:
        with connect(server.url, timeout=20, max_pending_bytes=20_000) as sender:
            for publishing in [in_thread(publish, thread) for thread in "abcd"]:
                publishing.result(60)
        events = [source.get(20) for _ in range(4000)]
    for thread in "abcd":
        assert [event.json() for event in events if event.event == thread] == list(range(1000))


def test_the_size_limit_counts_headers_exactly_and_leaves_the_connection_usable(conn):
    headers = {"Key": "é"}
    room = 2**20 - len("NATS/1.0\r\nKey: é\r\n\r\n".encode())
    with NatsSource(conn, "size") as source:
        with pytest.raises(EventTooLarge, match="max_payload of 1048576"):
            conn.publish("size.n", b"x" * (room + 1), headers)
        conn.publish("size.n", b"x" * room, headers)
        assert len(source.get(20).data) == room


@pytest.mark.parametrize("subject", ["a.*", "a b", "", "x" * 5000], ids=lambda text: text[:5])
def test_a_subject_that_would_break_the_connection_is_refused(conn, subject):
    with pytest.raises(ConfigurationError):
        conn.publish(subject, b"")


def test_a_bad_header_is_reported_by_the_next_flush_and_costs_no_other_message(conn):
    with NatsSource(conn, "header") as source:
        conn.publish("header.n", b"1", {"not a key": "x"})
        conn.publish("header.n", b"2")
        with pytest.raises(TransportError, match="refused"):
            conn.flush()
        assert payloads(source, 1) == [b"2"]


def test_a_server_that_is_down_at_first_is_an_error_until_it_is_up(own_server):
    own_server.stop()
    with connect(own_server.url, timeout=20, reconnect_time_wait=0.05) as conn:
        with pytest.raises(TransportError, match="Could not connect"):
            conn.publish("a", b"")
        own_server.start()
        wait_until(lambda: conn.connected)
        conn.flush()


def test_one_live_server_in_a_list_is_enough(server, own_server):
    own_server.stop()
    with connect(f"{own_server.url}, {server.url}", timeout=20, dont_randomize=True) as conn:
        conn.flush()
        assert conn.connected


def test_what_waits_for_an_absent_server_is_bounded_and_is_sent_on_its_return(own_server):
    options = {"timeout": 20, "max_pending_bytes": 100_000, "reconnect_time_wait": 0.05}
    with connect(own_server.url, **options) as conn:
        source, sink = NatsSource(conn, "p"), NatsSink(conn, "p")
        own_server.stop()
        wait_until(lambda: not conn.connected)
        taken = []
        with pytest.raises(TransportError, match="max_pending_bytes"):
            for n in range(101):
                sink.emit(Event("n", b"%1000d" % n))
                taken.append(b"%1000d" % n)
        own_server.start()
        conn.flush()
        assert len(taken) > 50
        assert payloads(source, len(taken)) == taken


def test_a_frozen_server_fails_a_flush_and_a_close_instead_of_hanging_them(own_server):
    conn = connect(own_server.url, timeout=20)
    conn.flush()
    own_server.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(own_server.process.pid).status() == psutil.STATUS_STOPPED)
    conn.publish("a", b"1")
    with pytest.raises(TransportError, match="did not answer"):
        conn.flush(0.05)
    with pytest.raises(TransportError, match="1 messages"):
        conn.close(0.05)


def test_when_nats_py_gives_up_readers_fail_and_the_next_use_connects_anew(own_server):
    with connect(own_server.url, timeout=20, allow_reconnect=False) as conn:
        source = NatsSource(conn, "p")
        own_server.stop()
        with pytest.raises(TransportError, match="closed"):
            source.get(20)
        own_server.start()
        conn.flush()
        assert conn.connected


def test_a_process_that_exits_without_a_close_delivers_what_it_published(server, conn):
    with NatsSource(conn, "exit") as source:
        run_python("for n in range(5000): conn.publish('exit.n', b'%d' % n)", server.url)
        assert payloads(source, 5000)[-1] == b"4999"


def test_a_finished_turn_is_delivered_even_if_no_exit_hook_runs(server, conn):
    script = "with Publisher(NatsSink(conn, 'task')) as pub: pub.text('Hi')\nos._exit(0)"
    with NatsSource(conn, "task", idle_timeout=60) as source:
        run_python(script, server.url)
        assert reassemble(source).status == "completed"


def test_a_forked_child_gets_its_own_connection_and_leaves_the_parents_alone(server):
    script = """
import warnings; warnings.filterwarnings("ignore", "This process")
source, sink = NatsSource(conn, "fork", many_turns=True), NatsSink(conn, "fork")
if os.fork() == 0:
    with Publisher(sink) as pub: pub.text("child")
    source.close()
    conn.close()
    sys.exit()
os.wait()
print(reassemble(source).text)
with Publisher(sink) as pub: pub.text("parent")
print(reassemble(source).text)
"""
    assert run_python(script, server.url) == "child\nparent\n"


def test_credentials_and_permissions_give_errors_that_name_the_cause(tmp_path, caplog):
    config = tmp_path / "nats.conf"
    config.write_text(
        "authorization { users = [{user: ada, password: s3cret,"
        ' permissions: {publish: "ok.>", subscribe: "ok.>"}}] }'
    )
    with nats_server("-c", config) as server:
        with connect(server.url.replace("//", "//ada:wr0ng@"), timeout=20) as conn:

            def cause():
                with pytest.raises(TransportError) as caught:
                    conn.flush()
                return str(caught.value)

            # On any one try, the server's reset may overtake its words.
            wait_until(lambda: "Authorization Violation" in cause())
            assert "wr0ng" not in cause() + caplog.text

        with connect(server.url, timeout=20, user="ada", password="s3cret") as conn:
            with pytest.raises(TransportError, match="violation for subscription"):
                NatsSource(conn, "Secret")
            conn.publish("secret.n", b"1")
            with pytest.raises(TransportError, match="violation for publish"):
                conn.flush()
            source = NatsSource(conn, "ok")
            conn.publish("ok.n", b"2")
            assert payloads(source, 1) == [b"2"]


def test_tls_options_are_passed_on_and_an_unknown_certificate_is_refused(tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=test"
    names = "-addext", "subjectAltName=IP:127.0.0.1"
    command = [program("openssl"), *request.split(), *names, "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    with nats_server("--tls", "--tlscert", cert, "--tlskey", key) as server:
        with connect(server.url, timeout=20, tls=ssl.create_default_context(cafile=cert)) as conn:
            source = NatsSource(conn, "p")
            conn.publish("p.n", b"1")
            assert payloads(source, 1) == [b"1"]
        with (
            connect(server.url, timeout=20) as conn,
            pytest.raises(TransportError, match="CERTIFICATE_VERIFY_FAILED"),
        ):
            conn.flush()


@pytest.mark.parametrize(
    ("url", "options", "cause"),
    [
        ("redis://127.0.0.1", {}, "URL"),
        ("", {}, "URL"),
        (None, {}, "URL"),
        ("127.0.0.1", {"pasword": "x"}, "pasword"),
        ("127.0.0.1", {"error_cb": print}, "error_cb"),
        ("127.0.0.1", {"timeout": 0}, "timeout"),
    ],
)
def test_a_wrong_setting_is_refused_at_once(url, options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        connect(url, **options)


def test_a_subscription_over_the_servers_limit_fails_alone(tmp_path):
    config = tmp_path / "nats.conf"
    config.write_text("max_subscriptions: 2")
    with nats_server("-c", config) as server, connect(server.url, timeout=20) as conn:
        first, second = NatsSource(conn, "a"), NatsSource(conn, "b")
        with pytest.raises(TransportError, match="maximum subscriptions"):
            NatsSource(conn, "c")
        second.close()
        third = NatsSource(conn, "c")
        conn.publish("a.n", b"1")
        conn.publish("c.n", b"3")
        assert payloads(first, 1) + payloads(third, 1) == [b"1", b"3"]


def test_it_works_over_websocket_and_names_the_extra_for_that(tmp_path, monkeypatch):
    config, url = tmp_path / "nats.conf", f"127.0.0.1:{free_port()}"
    config.write_text(f'websocket {{ listen: "{url}", no_tls: true }}')
    with nats_server("-c", config), connect(f"ws://{url}", timeout=20) as conn:
        source = NatsSource(conn, "a")
        conn.publish("a.n", b"1")
        assert payloads(source, 1) == [b"1"]
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ImportError, match=r"essessey-sync\[nats-ws\]"):
        connect(f"ws://{url}")
