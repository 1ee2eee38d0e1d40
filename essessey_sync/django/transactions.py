"""Learning how the current transaction ends, which Django's `on_commit` tells only in part."""

import weakref
from collections.abc import Callable
from typing import Any

from django.db import connections


def after_commit(committed: Callable[[], None], rolled_back: Callable[[], None]) -> bool:
    """Call `committed` once all open transactions have, or else `rolled_back`. False if none is."""
    waiting = {db for db in connections.all(initialized_only=True) if db.in_atomic_block}
    for db in list(waiting):

        def on_commit(db: Any = db) -> None:
            if db in waiting:
                waiting.remove(db)
                if not waiting:
                    committed()

        def on_dropped(db: Any = db) -> None:
            if db in waiting:
                waiting.clear()
                rolled_back()

        db.on_commit(on_commit)
        _guard_hooks(db).add(on_commit)
        # Django has no rollback hook. It just lets go of the callback.
        weakref.finalize(on_commit, on_dropped).atexit = False
    return bool(waiting)


class _Guard:
    """Stands in for a hook. If that raises, Django drops the later ones, so this calls ours."""

    def __init__(self, hook: Callable[[], object], ours: weakref.WeakSet[Any]) -> None:
        self._hook = hook
        self.ours = ours

    def __call__(self) -> None:
        try:
            self._hook()
        except BaseException:
            for hook in list(self.ours):
                self.ours.discard(hook)
                _Guard(hook, self.ours)()
            raise


def _guard_hooks(db: Any) -> weakref.WeakSet[Any]:
    """Guard the hooks that the transaction has so far. Returns the set that holds ours."""
    hooks, unguarded = db.run_on_commit, []
    ours: weakref.WeakSet[Any] = weakref.WeakSet()
    for position in reversed(range(len(hooks))):
        _, hook, is_robust = hooks[position]
        if isinstance(hook, _Guard):
            ours = hook.ours
            break
        if not is_robust:
            unguarded.append(position)
    for position in unguarded:
        savepoints, hook, _ = hooks[position]
        hooks[position] = savepoints, _Guard(hook, ours), False
    return ours
