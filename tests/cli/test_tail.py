import io
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from essessey_sync import InMemorySink, ParsedStream, PublicError, Publisher, reassemble
from essessey_sync.cli.command import run
from essessey_sync.sse import frame
from tests.message.random_turns import retried
from tests.sse.wires import answer, scripted, streamed
from tests.support.corpus import expected, provider_cases
from tests.support.turns import published, rich_turn

TURN = published(rich_turn)
SHOWN = """\
| Need the weather.

Checking both 🌦\u2028

[call] weather {"city": "Oslo"}
[call] weather {"city": "Paris"}
[status] {"step":"searching"}
[result] weather {"temp_c":4}
[error] weather no station

Oslo has 4 °C.
"""
CHAT = b'data: {"choices": [{"index": 0, "delta": {"content": "Half"}}]}\n\n'
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]")


def saved(events):
    return b"".join(map(frame, events))


@pytest.fixture
def tail(tmp_path, capsys):
    """Runs the command on some bytes or a URL, and returns its status, output and errors."""

    def tail(source, *options):
        if isinstance(source, bytes):
            (tmp_path / "turn.sse").write_bytes(source)
            source = tmp_path / "turn.sse"
        return run(["tail", str(source), *options]), *capsys.readouterr()

    return tail


def command(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    line = [sys.executable, "-m", "essessey_sync", "tail", *arguments]
    return subprocess.Popen(line, **pipes, **options)


@pytest.mark.parametrize(
    "resave",
    [
        bytes,
        bytes.rstrip,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: b"HTTP/1.1 200 OK\r\nServer: x\r\n\r\n: keep-alive\n" + data,
    ],
    ids=["as sent", "no last blank line", "CRLF", "BOM", "curl -i"],
)
def test_a_saved_turn_is_shown_with_thinking_and_tools_set_apart(tail, resave):
    summary = "[completed] end_turn; 12 tokens in, 40 out\n"
    assert tail(resave(saved(TURN))) == (0, SHOWN, summary)


def test_a_retraction_names_what_it_takes_back_and_json_leaves_that_out(tail):
    body = saved(published(retried))
    status, shown, _ = tail(body)
    assert status == 0
    assert shown.endswith(
        "[retracted text] The dose is 5\n"
        '[retracted call] order {"mg":5}\n'
        '[retracted call] log {"no\n\n'
        "The dose is 50 mg.\n\n"
        '[call] order {"mg":50}\n'
        '[progress dose] "second try"\n'
    )
    assert ParsedStream.from_dict(json.loads(tail(body, "--json")[1])).text == "The dose is 50 mg."


@pytest.mark.parametrize(
    "body",
    [
        saved(TURN).replace(b"\n\n", b"\n"),
        saved(TURN).replace(b"\n", b" \n"),
        b"\n".join(event.data for event in TURN),
        b"".join(b"data: %b\r\n" % event.data for event in TURN),
    ],
    ids=["no blank lines", "trailing spaces", "JSON lines", "only data lines"],
)
def test_our_stream_is_read_however_it_was_kept(tail, body):
    assert tail(body)[:2] == (0, SHOWN)


def test_a_providers_chunks_are_read_as_json_lines(tail):
    last = b'{"choices": [{"delta": {"content": " done."}, "finish_reason": "stop"}]}'
    assert tail(CHAT.removeprefix(b"data: ")[:-1] + last)[:2] == (0, "Half done.\n")


def test_our_stream_that_begins_with_an_application_event_is_not_taken_for_a_providers(tail):
    status, out, _ = tail(saved(published(retried)[2:]), "--json")
    message = ParsedStream.from_dict(json.loads(out))
    assert (status, message.status, message.text) == (1, "truncated", "The dose is 50 mg.")


def test_json_prints_only_the_message(tail):
    status, out, errors = tail(saved(TURN), "--json")
    assert (status, ParsedStream.from_dict(json.loads(out)), errors) == (0, reassemble(TURN), "")


@pytest.mark.parametrize("case", provider_cases())
def test_a_providers_saved_body_is_read(tail, case):
    status, out, _ = tail(case, "--json")
    message, want = ParsedStream.from_dict(json.loads(out)), expected(case)
    assert status == (1 if want["error"] else 0)
    assert message.text == want["text"]
    assert tail(case)[0] == status


def ended_by(end):
    sink = InMemorySink()
    pub = Publisher(sink)
    pub.text("Half")
    end(pub)
    return saved(sink.events)


@pytest.mark.parametrize(
    ("body", "summary"),
    [
        (ended_by(lambda pub: None), "[truncated]"),
        (ended_by(Publisher.cancel), "[cancelled]"),
        (ended_by(lambda pub: pub.fail(PublicError("No credit."))), "No credit."),
        (CHAT, "cut off"),
        (CHAT + b'data: {"error": {"message": "Quota reached."}}\n\n', "Quota reached."),
    ],
    ids=["cut off", "cancelled", "failed", "a provider's cut off", "a provider's error"],
)
def test_a_turn_that_did_not_complete_shows_what_came_and_why_and_exits_1(tail, body, summary):
    status, out, errors = tail(body)
    assert (status, out) == (1, "Half\n")
    assert summary in errors and errors.count("\n") == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "no Server-Sent Event"),
        (b"<html>Log in</html>", "no Server-Sent Event"),
        (saved(TURN).decode().encode("utf-16"), "UTF-8"),
        (b'data: {"temperature": 4}\n\n', "none of these formats"),
        (b'{"temperature": 4}\n{"temperature": 5}\n', "none of these formats"),
        (b"<style>p { margin: 0 }</style>", "no JSON lines"),
        (b'{"choices": [{"message": {"content": "Hi"}}]}', "not a stream"),
    ],
    ids=[
        "empty",
        "HTML",
        "UTF-16",
        "other events",
        "other JSON lines",
        "CSS",
        "a finished response",
    ],
)
def test_input_that_is_not_a_turn_is_refused_with_the_cause(tail, body, cause):
    status, out, errors = tail(body)
    assert status != 0 and out == "" and cause in errors


def test_a_missing_file_is_named(tail, tmp_path):
    status, _, errors = tail(tmp_path / "absent.sse")
    assert status == 2 and "absent.sse" in errors


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_no_control_character_of_the_stream_reaches_the_terminal(tail, options):
    codes = "\x1b[2J\x1b]0;title\x07\x9b1m\r\x08\x7f\u202e"

    def produce(pub):
        pub.thinking(codes)
        pub.text(codes)
        pub.tool_call(codes, codes, codes)
        pub.tool_result(codes, codes)
        pub.event("status", codes)
        pub.open_block({"type": codes}).close()
        pub.fail(PublicError(codes))

    _, out, errors = tail(saved(published(produce)), *options)
    assert "[2J" in out and "[2J" in errors
    assert not CONTROL.search(out + errors)


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_it_is_turned_off(tail, monkeypatch, no_color):
    class Screen(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setattr(sys, "stdout", screen := Screen())
    tail(saved(TURN))
    assert ("\x1b[" in screen.getvalue()) != bool(no_color)
    assert re.sub(r"\x1b\[\d+m", "", screen.getvalue()) == SHOWN


@pytest.mark.slow
def test_a_url_is_followed_across_a_drop(tail):
    with scripted(streamed(TURN[:9]), streamed(TURN[9:])) as site:
        status, out, _ = tail(site.url, "--post", '{"q": 1}', "-H", "Authorization: Bearer a:b")
    assert (status, out) == (0, SHOWN)
    assert [(r.method, r.body, r.headers["Authorization"]) for r in site.requests] == [
        ("POST", b'{"q":1}', "Bearer a:b"),
        ("GET", b"", "Bearer a:b"),
    ]


@pytest.mark.slow
def test_a_refusal_is_shown_without_its_control_characters(tail):
    with scripted(answer("403 Forbidden", body=b"\x1b[2JNot yours")) as site:
        status, _, errors = tail(site.url)
    assert status == 2 and "403" in errors and "Not yours" in errors and "\x1b" not in errors


@pytest.mark.parametrize("options", [["-H", "no colon"], ["--post", "{"], ["--post", "{}"]])
def test_bad_options_are_usage_errors(tail, options):
    with pytest.raises(SystemExit, match="2"):
        tail(b"", *options)


@pytest.mark.parametrize("start", [ended_by(lambda pub: None), CHAT], ids=["ours", "a provider's"])
def test_standard_input_is_shown_live_and_an_interrupt_exits_quietly(start):
    def interruptible():  # A shell's background job inherits SIGINT as ignored.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with command("-", preexec_fn=interruptible) as process:
        process.stdin.write(start)
        process.stdin.flush()
        assert process.stdout.read(4) == b"Half"
        process.send_signal(signal.SIGINT)
        assert (process.wait(30), process.stderr.read()) == (130, b"")


def test_a_closed_pipe_exits_quietly():
    with command("-") as process:
        process.stdout.close()
        process.stdin.write(saved(TURN))
        process.stdin.close()
        assert (process.wait(30), process.stderr.read()) == (1, b"")


def test_a_terminal_that_lacks_a_character_gets_it_spelled_out():
    with command("-", env=os.environ | {"PYTHONIOENCODING": "ascii"}) as process:
        out, _ = process.communicate(saved(TURN), 30)
    assert process.returncode == 0 and rb"4 \xb0C" in out
