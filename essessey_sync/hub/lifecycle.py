"""The life of a turn in the process that has claimed it. It does no I/O and takes no lock.

With no fault, a turn goes through the states in the order that they are listed. `Run` feeds it
inputs and does the actions. An input that the table does not list for a state changes nothing.

The rules that it keeps:

- The producer starts at most once, and never after a stop.
- The ending is fixed when it goes to the store. Only `on_finish` can still fail the turn before.
- `on_finish` and `on_end` each start at most once, in that order. Both start before readers get
  the terminal event, unless the store has ended the turn itself or the process is exiting.
- `on_end` starts once the store has the ending, so it sees the one that every reader gets. If the
  store is out for too long it starts anyway, so that the answer is saved.
- No state waits for user code without a deadline. At the deadline the turn goes on, on a new
  thread, and the code that was late runs on undisturbed.
- Readers are given an ending exactly once.

Locks are taken in this order, and no user code runs under any of them but the first:

1. `SinkFeed`, which keeps the events in order for the user's sinks.
2. `Run`.
3. The publisher's, or the one under which the `Follower` copies a turn.
4. Those of what is fed from a log: a watch's `Merger`, and then a `View`.
5. `TurnLog`, `ToolGate`, `Runtime`, `Follower` and the services, which take no other under theirs.
"""

from enum import Enum, auto


class State(Enum):
    CLAIMED = auto()  # The producer waits for the view's transaction to commit.
    RUNNING = auto()
    STOPPING = auto()  # The producer is being told to stop. A turn that finishes skips this.
    SAVING = auto()  # `on_finish` runs.
    STORING = auto()  # The ending is on its way to the store.
    REPORTING = auto()  # `on_end` runs.
    RELEASING = auto()  # The store is being told to free the stream and show the ending.
    TELLING = auto()  # The user's sinks get the ending.
    ENDED = auto()


class Input(Enum):
    LAUNCH = auto()
    STOP = auto()
    RETURNED = auto()  # The publisher has closed its blocks, and knows how the turn ends.
    SAVED = auto()
    STORED = auto()
    REPORTED = auto()
    RELEASED = auto()
    TOLD = auto()
    DEADLINE = auto()  # The state has lasted as long as it may.
    OUTAGE = auto()  # The store is out for too long, or lost the turn. It repeats while so.
    REAPED = auto()  # The store has given the turn another ending, or has erased it.
    EXIT = auto()  # The process can wait no longer.


class Action(Enum):
    # These are done at once, under the lock.
    START_PRODUCER = auto()
    NOTE_ENDING = auto()  # The input says how the turn ends.
    NOTE_FAILURE = auto()  # The input has an error that readers get in place of the ending.
    NEW_THREAD = auto()  # The thread that was ending the turn is stuck in user code, or may be.
    WRITE_RELEASE = auto()
    END_READERS = auto()
    # These can block, so the one thread that is ending the turn does them.
    CANCEL_PRODUCER = auto()
    FORCE_CANCEL = auto()  # Without the producer's `on_cancel` callbacks, since one is stuck.
    CALL_ON_FINISH = auto()
    WRITE_ENDING = auto()
    CALL_ON_END = auto()
    TELL_SINKS = auto()


Transition = tuple[State, tuple[Action, ...]]


def _to(state: State, *actions: Action) -> Transition:
    return state, actions


_STOP = _to(State.STOPPING, Action.NOTE_ENDING, Action.CANCEL_PRODUCER)
_SAVE = _to(State.SAVING, Action.NOTE_ENDING, Action.CALL_ON_FINISH)
_REPORT = _to(State.REPORTING, Action.CALL_ON_END)
_TELL = _to(State.TELLING, Action.TELL_SINKS)
_END = _to(State.ENDED, Action.END_READERS)

_UNTIL_STOPPED = {
    Input.STOP: _STOP,
    Input.DEADLINE: _STOP,
    Input.OUTAGE: _STOP,
    Input.RETURNED: _SAVE,
}
_UNTIL_RELEASED = {
    Input.REAPED: _to(State.TELLING, Action.NOTE_FAILURE, Action.NEW_THREAD, Action.TELL_SINKS),
    Input.EXIT: _to(State.ENDED, Action.NOTE_FAILURE, Action.END_READERS),
}

TRANSITIONS: dict[State, dict[Input, Transition]] = {
    State.CLAIMED: {
        Input.LAUNCH: _to(State.RUNNING, Action.START_PRODUCER),
        **_UNTIL_STOPPED,
        **_UNTIL_RELEASED,
    },
    State.RUNNING: {**_UNTIL_STOPPED, **_UNTIL_RELEASED},
    State.STOPPING: {
        Input.RETURNED: _SAVE,
        Input.DEADLINE: _to(State.STOPPING, Action.NEW_THREAD, Action.FORCE_CANCEL),
        **_UNTIL_RELEASED,
    },
    State.SAVING: {
        Input.SAVED: _to(State.STORING, Action.NOTE_ENDING, Action.WRITE_ENDING),
        Input.DEADLINE: _to(State.STORING, Action.NEW_THREAD, Action.WRITE_ENDING),
        **_UNTIL_RELEASED,
    },
    State.STORING: {
        Input.STORED: _REPORT,
        Input.OUTAGE: _REPORT,
        Input.RELEASED: _TELL,  # With no `on_end`, one write both stores and releases.
        **_UNTIL_RELEASED,
    },
    State.REPORTING: {
        Input.REPORTED: _to(State.RELEASING, Action.WRITE_RELEASE),
        Input.DEADLINE: _to(State.RELEASING, Action.NEW_THREAD, Action.WRITE_RELEASE),
        Input.RELEASED: _to(State.TELLING, Action.NEW_THREAD, Action.TELL_SINKS),
        **_UNTIL_RELEASED,
    },
    State.RELEASING: {
        Input.RELEASED: _TELL,
        Input.OUTAGE: _to(State.TELLING, Action.NOTE_FAILURE, Action.TELL_SINKS),
        **_UNTIL_RELEASED,
    },
    State.TELLING: {Input.TOLD: _END, Input.DEADLINE: _END, Input.EXIT: _END},
    State.ENDED: {},
}
