"""Which workers serve, and which are to leave. The arbiter is gunicorn's parent process."""

import mmap
from collections.abc import Sequence

_WANTS_RELIEF, _DRAINING = 0, 1


class Shift:
    """What a worker tells the arbiter, through memory that both keep across the fork."""

    def __init__(self) -> None:
        self._flags = mmap.mmap(-1, 2)
        self.is_dismissed = False  # The arbiter's own.

    @property
    def wants_relief(self) -> bool:
        return bool(self._flags[_WANTS_RELIEF])

    @property
    def is_draining(self) -> bool:
        return bool(self._flags[_DRAINING])

    def ask_for_relief(self) -> bool:
        """Returns False if the worker has asked before."""
        is_new = not self.wants_relief
        self._flags[_WANTS_RELIEF] = 1
        return is_new

    def begin_draining(self) -> None:
        self._flags[_DRAINING] = 1


def choose_leavers(oldest_first: Sequence[Shift], wanted: int) -> list[Shift]:
    """Dismiss the workers that should stop serving, and return all that no longer count.

    One that wants relief serves on while `wanted` others are leaving. So `--max-requests` at most
    doubles the processes, however long their turns take.
    """
    serving = [each for each in oldest_first if not (each.is_dismissed or each.is_draining)]
    surplus = max(0, len(serving) - wanted)
    room = max(0, wanted - (len(oldest_first) - len(serving) + surplus))
    tired = [each for each in serving[surplus:] if each.wants_relief]
    for shift in serving[:surplus] + tired[:room]:
        shift.is_dismissed = True
    return [each for each in oldest_first if each.is_dismissed or each.is_draining]
