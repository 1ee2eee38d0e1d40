"""Every path through the table keeps the rules at its top."""

from typing import NamedTuple

import pytest

from essessey_sync.hub.lifecycle import TRANSITIONS, Action, Input, State

ONCE = [
    Action.START_PRODUCER,
    Action.CALL_ON_FINISH,
    Action.WRITE_ENDING,
    Action.CALL_ON_END,
    Action.WRITE_RELEASE,
    Action.TELL_SINKS,
    Action.END_READERS,
]
# The states in which the ender is in user code, each with the input that says it has come back.
USER_CODE = {
    State.STOPPING: Input.RETURNED,
    State.SAVING: Input.SAVED,
    State.REPORTING: Input.REPORTED,
    State.TELLING: Input.TOLD,
}


class Path(NamedTuple):
    state: State = State.CLAIMED
    inputs: tuple = ()
    actions: tuple = ()


def walk(path):
    """Yield every path from here to the end. One that stays in a state goes round only once."""
    if path.state is State.ENDED:
        yield path
    for input, (state, actions) in TRANSITIONS[path.state].items():
        if state is not path.state or Action.FORCE_CANCEL not in path.actions:
            yield from walk(Path(state, (*path.inputs, input), path.actions + actions))


PATHS = list(walk(Path()))


def test_a_turn_with_no_fault_goes_through_the_states_in_order():
    inputs = ["LAUNCH", "RETURNED", "SAVED", "STORED", "REPORTED", "RELEASED", "TOLD"]
    [path] = [path for path in PATHS if [input.name for input in path.inputs] == inputs]
    assert [action for action in path.actions if action is not Action.NOTE_ENDING] == ONCE


def test_every_state_input_and_action_is_on_some_path():
    assert TRANSITIONS.keys() == set(State)
    assert {input for path in PATHS for input in path.inputs} == set(Input)
    assert {action for path in PATHS for action in path.actions} == set(Action)


def test_no_input_leads_back_and_none_follows_the_end():
    for state, transitions in TRANSITIONS.items():
        assert all(following.value >= state.value for following, _ in transitions.values())
    assert TRANSITIONS[State.ENDED] == {}


def test_each_step_is_taken_at_most_once_and_in_order_and_readers_get_one_ending():
    for path in PATHS:
        steps = [action for action in path.actions if action in ONCE]
        assert steps == sorted(set(steps), key=ONCE.index), path
        assert path.actions[-1] is Action.END_READERS, path


def test_a_producer_starts_only_if_nothing_came_before_the_launch():
    for path in PATHS:
        assert (Action.START_PRODUCER in path.actions) == (path.inputs[0] is Input.LAUNCH), path


def test_an_ending_is_noted_before_it_is_written_and_never_after():
    for path in PATHS:
        if Action.WRITE_ENDING in path.actions:
            written = path.actions.index(Action.WRITE_ENDING)
            assert Action.NOTE_ENDING in path.actions[:written], path
            assert Action.NOTE_ENDING not in path.actions[written:], path


def test_readers_get_the_turns_own_ending_only_once_the_store_has_released_it():
    for path in PATHS:
        assert (Action.NOTE_FAILURE in path.actions) != (Input.RELEASED in path.inputs), path


def test_the_callbacks_are_skipped_only_for_a_reaped_turn_or_an_exit():
    for path in PATHS:
        if not {Input.REAPED, Input.EXIT} & set(path.inputs):
            assert Action.CALL_ON_FINISH in path.actions, path
            # A release with no report before it is the single write of a hub with no `on_end`.
            assert Action.CALL_ON_END in path.actions or Input.STORED not in path.inputs, path
            assert Action.CALL_ON_END in path.actions or Input.RELEASED in path.inputs, path


@pytest.mark.parametrize("state", USER_CODE)
def test_nothing_waits_for_a_thread_that_may_be_stuck_in_user_code(state):
    assert Input.DEADLINE in TRANSITIONS[state]
    for input, (following, actions) in TRANSITIONS[state].items():
        if input is not USER_CODE[state] and following is not State.ENDED:
            assert Action.NEW_THREAD in actions, input


@pytest.mark.parametrize("state", [state for state in State if state is not State.ENDED])
def test_time_alone_ends_a_turn_whose_store_and_user_code_never_answer(state):
    for _ in State:
        transitions = TRANSITIONS[state]
        # A forced cancel runs no user code, so it does come back.
        inputs = [Input.RETURNED] if state is State.STOPPING else [Input.DEADLINE, Input.OUTAGE]
        state = next((transitions[each][0] for each in inputs if each in transitions), state)
    assert state is State.ENDED
