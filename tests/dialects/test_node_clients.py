"""The real `ai` and `@anthropic-ai/sdk` packages, against real gunicorn."""

import json
import secrets
from contextlib import ExitStack
from functools import cache

import pytest

from tests.dialects.node import Chat, NodeError, driver, joined
from tests.support.agent import text_of_rounds
from tests.support.corpus import expected, provider_cases
from tests.support.servers import OUR_WORKER, gunicorn
from tests.support.site import app_env, request, stats
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow

VERSIONS = "ai6", "ai7"
FINISH_REASONS = {"tool_use": "tool-calls", "max_tokens": "length", "refusal": "content-filter"}


@pytest.fixture(scope="module")
def node():
    with driver() as call:
        yield call


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("dialects")


@pytest.fixture(scope="module")
def serve(scratch):
    with ExitStack() as servers:

        @cache
        def serve(framework, worker):
            app = f"tests.dialects.apps:{framework}_app()"
            env = app_env(scratch, store=f"sqlite:///{scratch}/turns.db")
            return servers.enter_context(gunicorn(app, worker=worker, env=env))

        yield serve


class Conversation:
    def __init__(self, node, server, version):
        self.id = secrets.token_hex(8)
        self.server = server
        self._node, self._version = node, version

    def history(self):
        path, headers = f"/api/chat/{self.id}", {"Accept-Encoding": "identity"}
        with request(self.server, "GET", path, headers=headers) as response:
            return json.load(response)

    def tab(self, messages=(), route="chat", **options):
        api = f"{self.server.url}/api/{route}"
        return Chat(
            self._node, version=self._version, api=api, id=self.id, messages=messages, **options
        )

    def in_mid_answer(self):
        tab = self.tab()
        tab.do("send", text="gated")
        wait_until(lambda: tab.texts() == ["gated", "one "])
        return tab

    def cancel(self):
        with request(self.server, "DELETE", f"/api/chat/{self.id}/stream") as response:
            assert response.status == 204


@pytest.fixture(
    params=[
        ("ai6", "flask", OUR_WORKER),
        ("ai7", "flask", "gthread"),
        ("ai7", "django", OUR_WORKER),
    ],
    ids=lambda param: "-".join(param),
)
def chat(request, node, serve):
    version, framework, worker = request.param
    return Conversation(node, serve(framework, worker), version)


def comparable(message):
    """Leave out what the client adds for itself, which differs by version."""

    def part(fields):
        if "rawInput" in fields:
            fields = {"input": fields["rawInput"], **fields}
        return {key: value for key, value in fields.items() if key not in ("id", "rawInput")}

    parts = sorted(map(part, message["parts"]), key=lambda part: part["type"].startswith("data-"))
    return message | {"parts": parts}


def tool_parts(message):
    return [part for part in message["parts"] if part["type"].startswith("tool-")]


def test_a_turn_becomes_one_message_with_every_kind_of_part(chat):
    state = chat.tab().ask("rich")
    assert (state["status"], state["finishReason"]) == ("ready", "stop")
    _, answer = state["messages"]
    weather = {"type": "tool-weather"}
    assert comparable(answer)["parts"] == [
        {"type": "step-start"},
        {"type": "reasoning", "text": "Need the weather.", "state": "done"},
        {"type": "text", "text": "Checking both 🌦\u2028\n", "state": "done"},
        weather
        | {"toolCallId": "a", "input": {"city": "Paris"}}
        | {"state": "output-error", "errorText": "no station"},
        weather
        | {"toolCallId": "b", "input": {"city": "Oslo"}}
        | {"state": "output-available", "output": {"temp_c": 4}},
        {"type": "step-start"},
        {"type": "text", "text": "Oslo has 4 °C.", "state": "done"},
        {"type": "data-status", "data": {"step": "searching"}},
    ]
    assert answer["metadata"]["usage"]["output_tokens"] == 40
    assert chat.history()[1] == comparable(answer)


def test_a_reload_in_mid_answer_shows_the_whole_answer_once(chat, scratch):
    before = chat.in_mid_answer()
    before.do("stop")
    after = chat.tab(before.settled()["messages"][:1])
    after.do("resume")
    wait_until(lambda: after.texts() == ["gated", "one "])
    (scratch / chat.id).touch()
    assert after.settled()["status"] == "ready"
    assert after.texts() == ["gated", "one two"]


def test_a_tab_that_already_has_part_of_the_answer_does_not_show_it_twice(chat, scratch):
    tab = chat.in_mid_answer()
    tab.do("stop")
    tab.settled()
    tab.do("resume")
    wait_until(lambda: tab.do("state")["status"] == "streaming")
    (scratch / chat.id).touch()
    assert len(tool_parts(tab.settled()["messages"][1])) == 1
    assert tab.texts() == ["gated", "one two"]


def test_a_reload_after_the_end_keeps_the_history_and_takes_a_second_message(chat):
    chat.tab().ask("rich")
    tab = chat.tab(chat.history())
    tab.do("resume")
    state = tab.settled()
    assert (state["status"], state["messages"]) == ("ready", chat.history())
    messages = tab.ask("rich")["messages"]
    assert len({message["id"] for message in messages}) == 4
    assert [comparable(message) for message in messages] == chat.history()


def test_a_stop_ends_the_turn_in_every_tab_and_a_second_message_works(chat):
    tab = chat.in_mid_answer()
    other = chat.tab()
    other.do("resume")
    wait_until(lambda: other.texts() == ["one "])
    tab.do("stop")
    chat.cancel()
    state = other.settled()
    assert (state["status"], state["messages"][0]["metadata"]["status"]) == ("ready", "cancelled")
    assert comparable(state["messages"][0]) == chat.history()[1]
    assert tab.ask("rich")["status"] == "ready"
    assert tab.texts()[:3] == ["gated", "one ", "rich"] and len(tab.texts()) == 4


def test_a_second_message_replaces_a_turn_whose_stop_has_not_arrived(chat):
    tab = chat.in_mid_answer()
    tab.do("stop")
    assert tab.ask("rich")["status"] == "ready"
    statuses = [answer["metadata"]["status"] for answer in chat.history()[1::2]]
    assert statuses == ["cancelled", "completed"]


def test_a_failed_turn_is_an_error_that_keeps_its_text_and_offers_no_call(chat):
    state = chat.tab().ask("failing")
    assert (state["status"], state["error"], state["toolCalls"]) == ("error", "Out of credit.", [])
    answer = state["messages"][1]
    assert (joined(answer, "text"), answer["metadata"]["status"]) == ("Half", "failed")
    assert comparable(answer) == chat.history()[1]


def test_overlapping_rounds_stray_results_and_refused_keys_do_not_break_the_client(chat):
    state = chat.tab().ask("awkward")
    assert state["status"] == "ready", state["error"]
    answer = state["messages"][1]
    assert joined(answer, "text") == "Before, after."
    (call,) = tool_parts(answer)
    assert (call["input"], call["output"]) == ({"url": "u"}, '{"__proto__":{"x":1}}')
    assert answer["parts"][-1]["data"] == '{"constructor":{"prototype":1}}'


def unretracted(message):
    """The parts that the manual's filter leaves, without the steps.

    Calls come last, by id: within one step, a call takes the place of a retracted one with its id.
    """
    marks = message["metadata"].get("retracted", {})
    parts = [part for at, part in enumerate(message["parts"]) if not marks.get(str(at))]
    parts = [part for part in comparable({"parts": parts})["parts"] if part["type"] != "step-start"]
    return sorted(parts, key=lambda part: part.get("toolCallId", ""))


@pytest.mark.parametrize("version", VERSIONS)
def test_retracted_parts_are_marked_and_left_neither_streaming_nor_waiting(node, serve, version):
    chat = Conversation(node, serve("flask", OUR_WORKER), version)
    answer = chat.tab().ask("retried")["messages"][1]
    marked = [answer["parts"][int(at)] for at in answer["metadata"]["retracted"]]
    assert [part["state"] for part in marked] == ["done", "output-error", "output-error"]
    assert marked[0]["text"] == "The dose is 5"
    assert unretracted(answer) == unretracted(chat.history()[1])
    chat.tab([answer])  # The package's validator takes it.


def test_the_dialect_for_version_7_removes_retracted_parts(node, serve):
    chat = Conversation(node, serve("flask", OUR_WORKER), "ai7")
    answer = chat.tab(route="chat-7").ask("retried")["messages"][1]
    assert (joined(answer, "text"), len(tool_parts(answer))) == ("The dose is 50 mg.", 1)
    assert "retracted" not in answer["metadata"]
    assert unretracted(answer) == unretracted(chat.history()[1])


@pytest.mark.parametrize(
    ("version", "route"), [("ai6", "chat"), ("ai7", "chat"), ("ai7", "chat-7")]
)
def test_any_mix_of_retractions_and_keyed_events_shows_the_saved_parts(node, serve, version, route):
    for seed in range(60):
        chat = Conversation(node, serve("flask", OUR_WORKER), version)
        state = chat.tab(route=route).ask(str(seed))
        assert state["status"] == "ready", (seed, state["error"])
        assert unretracted(state["messages"][1]) == unretracted(chat.history()[1]), seed


@pytest.fixture(params=VERSIONS)
def manual(request, node, serve):
    return Conversation(node, serve("manual", OUR_WORKER), request.param)


def completed(tab):
    """Return the answer, once the page's own follow-up has brought the end of it."""

    def is_over():
        state = tab.do("state")
        assert state["status"] != "error", state["error"]
        return state["status"] == "ready" and state["finishReason"] == "stop"

    wait_until(is_over)
    _, answer = tab.do("state")["messages"]
    assert joined(answer, "text") == text_of_rounds(2)
    return answer


def states(message):
    return [part["state"] for part in tool_parts(message)]


@pytest.mark.parametrize("reloads", [False, True])
def test_an_approval_goes_on_in_the_same_message_also_after_a_reload(manual, reloads):
    tab = manual.tab(automatic=True)
    _, paused = tab.ask("refund")["messages"]
    assert states(paused) == ["output-available", "approval-requested"]
    assert comparable(paused) == manual.history()[1]
    if reloads:
        tab = manual.tab(manual.history(), automatic=True)
    tab.do("approve", id=tool_parts(paused)[1]["approval"]["id"], approved=True)
    answer = completed(tab)
    (_, saved) = manual.history()
    assert answer["id"] == saved["id"] == paused["id"]
    assert [part["type"] for part in answer["parts"]] == [part["type"] for part in saved["parts"]]
    assert tool_parts(answer)[1]["output"] == {"done": "refund0"}


def test_a_denial_is_shown_live_to_a_second_tab_and_in_the_history(manual, scratch):
    tab = manual.tab(automatic=True)
    tab.ask("refund slowly")
    tab.do("approve", id="refund0", approved=False, reason="Too much.")
    wait_until(lambda: "output-denied" in states(tab.do("state")["messages"][1]))
    second = manual.tab(manual.history())
    second.do("resume")
    wait_until(lambda: "output-denied" in states(second.do("state")["messages"][1]))
    (scratch / manual.id).touch()
    answers = [completed(tab), completed(second), manual.history()[1]]
    assert [states(each) for each in answers] == [["output-available", "output-denied"]] * 3
    assert tool_parts(answers[0])[1]["approval"]["reason"] == "Too much."
    manual.tab(manual.history())  # The package's validator takes it.


@pytest.mark.parametrize(
    "given", [{"output": {"title": "Home"}}, {"state": "output-error", "errorText": "No page."}]
)
def test_the_pages_tool_answers_and_a_replay_does_not_run_it_again(manual, scratch, given):
    tab = manual.tab(automatic=True)
    assert tab.ask("look slowly")["toolCalls"] == ["look0"]
    tab.do("output", tool="look", toolCallId="look0", **given)
    wait_until(lambda: tab.do("state")["messages"][1]["metadata"]["status"] == "streaming")
    second = manual.tab(manual.history())
    second.do("resume")
    wait_until(lambda: second.do("state")["status"] == "streaming")
    (scratch / manual.id).touch()
    for answer in completed(tab), completed(second), manual.history()[1]:
        (call,) = tool_parts(answer)
        assert given.items() <= call.items() and not call.get("providerExecuted")
    assert (tab.do("state")["toolCalls"], second.do("state")["toolCalls"]) == (["look0"], [])


def test_the_history_follows_a_regeneration_and_an_edit(manual):
    def saved_and_shown():
        saved, shown = manual.history(), tab.settled()["messages"]
        assert [message["id"] for message in saved] == [message["id"] for message in shown]
        return [joined(message, "text") for message in saved]

    tab = manual.tab()
    first, _ = tab.ask("one")["messages"]
    *_, old = tab.ask("two")["messages"]
    tab.do("regenerate")
    assert tab.settled()["messages"][-1]["id"] != old["id"]
    assert saved_and_shown() == ["one", "ONE", "two", "TWO"]
    tab.do("send", text="three", messageId=first["id"])
    tab.settled()
    assert saved_and_shown() == ["three", "THREE"]


def test_a_page_sees_no_failure_when_the_producers_server_is_killed(node, serve, tmp_path):
    env = app_env(tmp_path, store=f"sqlite:///{tmp_path}/turns.db", lease=3)
    app = "tests.dialects.apps:recovering_app()"
    with (
        gunicorn(app, worker=OUR_WORKER, env=env) as dying,
        gunicorn(app, worker=OUR_WORKER, env=env) as living,
    ):
        stats(living)
        chat = Conversation(node, dying, "ai7")
        asking = chat.tab()
        asking.do("send", text="go")
        wait_until(lambda: "r1w2" in asking.texts()[-1])
        api = f"{living.url}/api/chat"
        tabs = [Chat(node, version=each, api=api, id=chat.id, messages=[]) for each in VERSIONS]
        for tab in tabs:
            tab.do("resume")
            wait_until(lambda tab=tab: "r1w2" in "".join(tab.texts()))
        wait_until(lambda: stats(living)["taken_over"] == 2)
        dying.stop()
        for tab in tabs:
            state = tab.settled()
            (answer,) = state["messages"]
            assert (state["status"], answer["metadata"]["status"]) == ("ready", "completed")
            assert joined({"parts": unretracted(answer)}, "text") == text_of_rounds(2)


def test_the_anthropic_sdk_reads_past_a_retraction(node, serve):
    message = node("anthropic", baseURL=serve("flask", OUR_WORKER).url, text="retried")
    *_, text, call = message["content"]
    assert (text["text"], call["input"]) == ("The dose is 50 mg.", {"mg": 50})
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("tool_use", 12)


@pytest.mark.parametrize("framework", ["flask", "django"])
def test_our_worker_takes_the_stream_off_its_request_thread(node, serve, framework):
    chat = Conversation(node, serve(framework, OUR_WORKER), "ai7")
    chat.in_mid_answer()
    wait_until(lambda: stats(chat.server)["taken_over"] == 1)
    chat.cancel()


@pytest.mark.parametrize("case", provider_cases())
def test_use_chat_reads_every_recording_and_history_matches_it(node, serve, case):
    want = expected(case)
    for version in VERSIONS:
        chat = Conversation(node, serve("flask", OUR_WORKER), version)
        state = chat.tab().ask(str(case))
        answer = state["messages"][1]
        assert state["status"] == ("error" if want["error"] else "ready"), state.get("error")
        assert (joined(answer, "text"), joined(answer, "reasoning")) == (
            want["text"],
            want["thinking"],
        )
        calls = [part for part in tool_parts(answer) if not part.get("providerExecuted")]
        assert [
            (call["type"], call["input"] if call["state"] == "input-available" else None)
            for call in calls
        ] == [(f"tool-{call['name']}", call["input"]) for call in want["tool_calls"]]
        if not want["error"] and want["stop_reason"] != "pause_turn":
            assert state["finishReason"] == FINISH_REASONS.get(want["stop_reason"], "stop")
        assert comparable(answer) == chat.history()[1]
        if answer["parts"]:  # The package's validator may refuse a message with none.
            chat.tab(chat.history())


@pytest.mark.parametrize("worker", ["gthread", OUR_WORKER])
def test_the_anthropic_sdk_rebuilds_a_turn_from_our_own_wire(node, serve, worker):
    message = node("anthropic", baseURL=serve("flask", worker).url, text="rich")
    thinking, text, paris, oslo, *_, last = message["content"]
    assert (thinking["thinking"], last["text"]) == ("Need the weather.", "Oslo has 4 °C.")
    assert text["text"] == "Checking both 🌦\u2028\n"
    assert (paris["input"], oslo["input"]) == ({"city": "Paris"}, {"city": "Oslo"})
    assert (message["stop_reason"], message["usage"]["output_tokens"]) == ("end_turn", 40)


@pytest.mark.parametrize("case", provider_cases())
def test_the_anthropic_sdk_reads_every_recording_from_our_own_wire(node, serve, case):
    want, url = expected(case), serve("flask", OUR_WORKER).url
    if want["error"]:
        with pytest.raises(NodeError, match="failed or was cut off"):
            node("anthropic", baseURL=url, text=str(case))
        return
    message = node("anthropic", baseURL=url, text=str(case))

    def of(kind):
        return [block for block in message["content"] if block["type"] == kind]

    assert "".join(block["text"] for block in of("text")) == want["text"]
    assert "".join(block["thinking"] for block in of("thinking")) == want["thinking"]
    assert [block["input"] for block in of("tool_use")] == [c["input"] for c in want["tool_calls"]]
    assert message["stop_reason"] == (want["stop_reason"] or "end_turn")
