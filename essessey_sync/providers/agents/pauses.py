"""Pausing for a framework that runs the tools itself, and handing it the answers."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from essessey_sync.core.jsontext import decode
from essessey_sync.message.parsed import CallState, ContentBlock, ParsedStream
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.round_writer import GIVEN_ID, PROVIDER, RoundWriter
from essessey_sync.providers.translator import argument_text

_ALREADY_RAN = "The call was approved and has already been made. Its result: "


class Answers(NamedTuple):
    """By the framework's ids of the calls. `denied` has the text to tell the model."""

    approved: list[str]
    denied: dict[str, str]
    results: dict[str, Any]


def take_answers(pub: Publisher) -> Answers:
    """Return what `turn.proceed` was given, and record that the approved calls now start.

    After a recovery, an approved call that may have started is among the denied ones.
    """
    message = pub.snapshot()
    if ready := [id for id, state in message.call_states.items() if state == "ready"]:
        start_calls(pub, ready)
    given_ids = {id: given_id for given_id, id in renamed_calls(message).items()}
    outcomes = results_by_call(message)
    answers = Answers([], {}, {})
    for id, kind in (pub.carried.answered if pub.carried else {}).items():
        given_id, outcome = given_ids.get(id, id), outcomes.get(id)
        if outcome is None:
            if pub.call_state(id) == "running":  # Otherwise it has paused once more.
                answers.approved.append(given_id)
        elif kind == "approval":
            answers.denied[given_id] = why_not_again(outcome)
        else:
            content = outcome["content"]
            answers.results[given_id] = decode(content.encode()) if kind == "json" else content
    return answers


def start_calls(pub: Publisher, ids: list[str]) -> None:
    """Return once no other process would start these calls. It waits for the store."""
    guard = pub.tool_guard
    with guard.round() as may_start:
        if not may_start:  # The process is stopping, and the one that takes over will run them.
            pub.mark_calls(dict.fromkeys(ids, "ready"))
            guard.hand_over()
        pub.mark_calls(dict.fromkeys(ids, "running"))
        guard.store_calls()
        with guard.tool():  # It raises if the turn is no longer this process's.
            pass


def pause(pub: Publisher, waiting: Mapping[str, CallState], busy: Collection[str] = ()) -> None:
    """Leave calls pending, and others open for the resumed run unless their tools are `busy`."""
    with pub.lock:
        unanswered = (c.id for c in pub.snapshot().tool_calls if not pub.has_tool_result(c.id))
        held: dict[str, CallState] = {
            id: "ready"
            for id in unanswered
            if id not in busy and pub.call_state(id) in (None, "running")
        }
        pub.mark_calls({**held, **waiting})


def publish_call(writer: RoundWriter, given_id: str, name: str, arguments: object) -> str:
    """Publish a whole call that no model was heard to make, and return its id in the turn."""
    call = writer.call(given_id)
    call.write(argument_text(arguments))
    call.announce(name)
    call.close()
    return call.id


def renamed_calls(message: ParsedStream) -> dict[str, str]:
    """A model may repeat an id, and a message may not. Map each such id to its newest call's."""
    return {
        block[PROVIDER][GIVEN_ID]: block["id"]
        for block in message.blocks
        if block["type"] == "tool_use" and GIVEN_ID in block.get(PROVIDER, ())
    }


def results_by_call(message: ParsedStream) -> dict[str, ContentBlock]:
    return {b["tool_use_id"]: b for b in message.blocks if b["type"] == "tool_result"}


def why_not_again(result: ContentBlock) -> str:
    """Return what the model is told of a call that the message already has this result for."""
    return ("" if result.get("is_error") else _ALREADY_RAN) + str(result["content"])
