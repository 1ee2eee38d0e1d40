import pytest

from essessey_sync import InMemorySink, ProtocolError, Publisher, reassemble


@pytest.fixture
def sink():
    return InMemorySink()


@pytest.fixture
def pub(sink):
    return Publisher(sink)


@pytest.fixture
def finished(pub, sink):
    def finished():
        pub.finish()
        message = reassemble(sink.events)
        assert message == pub.snapshot()
        assert message.skipped == 0
        return message

    return finished


def answer(pub, text, ending="end_turn", call=None):
    pub.begin_round()
    pub.text(text)
    if call:
        pub.tool_call(call, "refund", {"for": text})
    pub.usage(output_tokens=5)
    pub.end_round(ending)


def test_a_retry_replaces_the_failed_round_and_keeps_its_usage(pub, finished):
    answer(pub, "The dose is 5", "error")
    answer(pub, "The dose is 50 mg.")
    message = finished()
    assert message.blocks == [{"type": "text", "text": "The dose is 50 mg."}]
    assert (message.status, message.usage.output_tokens) == ("completed", 10)
    assert message.round_starts == message.unfinished_blocks == message.events == []


def test_the_producers_own_text_retracts_nothing(pub, finished):
    answer(pub, "The dose is 5", "error")
    pub.text(" (cut off)")
    assert finished().text == "The dose is 5 (cut off)"


def test_the_producers_own_text_is_not_retracted(pub, finished):
    pub.text("Looking. ")
    answer(pub, "Wrong.", "error")
    pub.text("Again. ")
    answer(pub, "Right.")
    assert finished().text == "Looking. Again. Right."


def test_a_retracted_calls_id_can_be_used_again(pub, finished):
    answer(pub, "a", "error", call="c1")
    answer(pub, "b", "tool_use", call="c1")
    message = finished()
    assert message.tool_calls == message.runnable_tool_calls
    assert [call.input for call in message.tool_calls] == [{"for": "b"}]


@pytest.mark.parametrize("ending", [None, "end_turn", "tool_use", "max_tokens", "error"])
def test_retract_round_takes_the_newest_round_however_it_stands(pub, finished, ending):
    answer(pub, "One. ", "tool_use", call="c1")
    pub.tool_result("c1", "done")
    pub.text("Two. ")
    call = pub.open_tool_call("c2", "refund")
    if ending:
        pub.end_round(ending)
    pub.retract_round()
    pub.retract_round()
    with pytest.raises(ProtocolError, match="closed"):
        call.write("{}")
    with pytest.raises(ProtocolError, match="no tool call"):
        pub.tool_result("c2", "done")
    pub.text("Three.")
    message = finished()
    assert (message.text, message.stop_reason) == ("One. Three.", "end_turn")
    assert [len(round) for round in message.rounds] == [3, 1]


def test_a_round_whose_tool_has_run_is_never_retracted(pub, finished):
    answer(pub, "Refunding.", "tool_use", call="c1")
    pub.tool_result("c1", "done")
    pub.retract_round()
    assert [block["type"] for block in finished().blocks] == ["text", "tool_use", "tool_result"]


def test_a_failure_with_no_block_spares_the_round_before(pub):
    answer(pub, "One.", "tool_use", call="c1")
    answer(pub, "", "error")
    pub.retract_round()
    message = pub.snapshot()
    assert (message.text, len(message.runnable_tool_calls)) == ("One.", 1)


def test_a_failed_round_that_nothing_replaces_still_fails_the_turn(pub, finished):
    answer(pub, "The dose is 5", "error")
    pub.retract_round()
    message = finished()
    assert (message.status, message.error.type, message.blocks) == ("failed", "upstream_error", [])
