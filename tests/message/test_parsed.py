import json
from pathlib import Path

import pytest

from essessey_sync import AppEvent, ParsedStream, ToolCall, UnsupportedFormat, Usage, reassemble
from tests.support.turns import published, rich_turn

# Written by the first release. Users have messages like it in their databases: never change it.
VERSION_1 = Path(__file__).with_name("saved_version_1.json").read_bytes()


def test_a_message_saved_in_version_1_still_opens():
    message = ParsedStream.from_dict(json.loads(VERSION_1))
    assert (message.stream_id, message.message_id, message.model) == ("chat", "msg_1", "a-model")
    assert (message.status, message.stop_reason) == ("completed", "tool_use")
    assert message.thinking == "Need the weather."
    assert message.text == "Checking both 🌦\u2028\nOslo has 4 °C."
    assert message.usage == Usage(12, 40, 5, 6)
    assert message.events == [AppEvent("status", {"step": "searching"})]
    assert [(e.call.input, e.result, e.is_error) for e in message.executions] == [
        ({"city": "Paris"}, "no station", True),
        ({"city": "Oslo"}, '{"temp_c":4}', False),
    ]
    assert message.tool_calls[-1] == ToolCall("d", "save", '{"cut', None)
    assert message.runnable_tool_calls == [ToolCall("c", "save", '{"n":1}', {"n": 1})]
    assert [len(blocks) for blocks in message.rounds] == [6, 4]
    assert message.to_dict() == json.loads(VERSION_1)
    assert message.blocks[7] == {"type": "redacted_thinking", "data": "opaque"}


def test_a_turn_cut_anywhere_survives_being_saved_as_json():
    events = published(rich_turn)
    for cut in range(len(events) + 1):
        message = reassemble(events[:cut])
        assert ParsedStream.from_dict(json.loads(json.dumps(message.to_dict()))) == message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "Upgrade"),
        ({"status": "done"}, "status"),
        ({"blocks": [{}]}, "damaged"),
        ({"raw_arguments": []}, "damaged"),
        ({"runnable_blocks": [0]}, "damaged"),
        ({"round_starts": [-1]}, "round_starts"),
        ({"round_starts": [6, 2]}, "round_starts"),
        ({"unfinished_blocks": [99]}, "unfinished_blocks"),
        ({"blocks": [{"type": None}]}, "'type' of block 0"),
        ({"blocks": [{"type": "text", "text": 1}]}, "'text' of block 0"),
        ({"blocks": [{"type": "thinking"}]}, "'thinking' of block 0"),
        ({"blocks": [{"type": "tool_use", "id": [], "name": "f", "input": {}}]}, "'id'"),
        ({"blocks": [{"type": "tool_result", "tool_use_id": "a", "content": {}}]}, "'content'"),
        ({"blocks": [{"type": "server_tool_use", "id": "a", "name": "f"}]}, "no 'input'"),
        ({"events": [{"name": "n", "data": 1, "key": 2}]}, "key"),
    ],
)
def test_a_newer_or_damaged_message_is_refused_when_it_is_opened(change, cause):
    with pytest.raises(UnsupportedFormat, match=cause):
        ParsedStream.from_dict(json.loads(VERSION_1) | change)


@pytest.mark.parametrize("saved", [{}, VERSION_1.decode(), None], ids=type)
def test_anything_else_is_refused_with_advice(saved):
    with pytest.raises(UnsupportedFormat, match="to_dict"):
        ParsedStream.from_dict(saved)
