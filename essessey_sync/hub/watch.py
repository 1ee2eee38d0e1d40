"""The handle that `hub.watch` returns."""

import time

from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.merging import watch_id
from essessey_sync.hub.runtime import Runtime


class Watch:
    """Every live turn of an owner or of one stream, and each new one. It holds nothing open."""

    def __init__(self, runtime: Runtime, owner_key: str, stream_key: str | None) -> None:
        self._get_runtime = runtime.in_this_process
        self._keys = owner_key, stream_key

    def events(self, after: str | None = None) -> Cursor:
        """Return the turns' events, mixed. The part of an id before its dot is the turn's id.

        The source ends after a few minutes. Ask again with the last id, and each turn that you may
        not have had whole comes again from its start.
        """
        return self.open_cursor(after, frozenset())

    def position(self) -> str:
        """Return an event id for this moment, so that a reader who comes later misses nothing."""
        return watch_id(time.time())

    # For the package's HTTP layer. Applications have no need of these two.

    @property
    def runtime(self) -> Runtime:
        return self._get_runtime()

    def open_cursor(self, after: str | None, hidden: frozenset[str]) -> Cursor:
        return self.runtime.open_watch(*self._keys, after, hidden)
