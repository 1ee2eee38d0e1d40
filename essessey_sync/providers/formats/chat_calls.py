"""Which call each of a Chat stream's tool deltas belongs to."""

from collections import deque

from essessey_sync.providers.round_writer import Call, RoundWriter
from essessey_sync.providers.translator import argument_text


class CallRouter:
    """A new id starts a new call; otherwise go by index, then by the last call.

    Where ids and indexes are missing or reused, a second name or a second JSON object tells.
    A name may come in fragments, so a call is announced when arguments begin, or else at its end.
    """

    def __init__(self, writer: RoundWriter) -> None:
        self._writer = writer
        self._by_id: dict[object, Call] = {}
        self._by_index: dict[object, Call] = {}
        self._unannounced: deque[Call] = deque()
        self._naming: set[Call] = set()  # Those whose names may yet grow.
        self._named_again: Call | None = None  # Its name came again, with no arguments yet.

    def feed(
        self, index: object, id: object, name: str | None, arguments: object, **kept: object
    ) -> None:
        """Publish one delta. `kept` is for `Part.keep`."""
        fragment = argument_text(arguments)
        id = None if id == "" else id
        call = self._continued(index, id, name, fragment)
        if call is None and not (name or fragment or id is not None):
            return
        if call and fragment.lstrip().startswith("{") and call.whole:
            if name or self._named_again is call:
                # Under the same id, it is dropped at its end if it proves to be the same call.
                id, name, call = id or call.given_id or None, name or call.name, None
            elif index not in self._by_index or (id is not None and id not in self._by_id):
                if call.given_id and fragment == call.arguments:
                    return
                call = None
        if call is None:
            call = self._writer.call(id)
            self._unannounced.append(call)
            self._naming.add(call)
        self._named_again = call if name and call.name and not (fragment or id) else None
        self._by_index[index] = call
        if id is not None:
            self._by_id[id] = call
        if not (fragment == "{}" and call.empty and call.given_id):
            call.write(fragment)  # `{}` is the default, and some hosts send it ahead of the rest.
        if kept:
            call.keep(**kept)
        if call in self._naming:
            self._name(call, name or "")
            if call.name and (fragment or not call.empty):
                self._announce_through(call)

    def _name(self, call: Call, piece: str) -> None:
        """Hosts send the next fragment, or the whole name so far."""
        call.start["name"] = piece if piece.startswith(call.name) else call.name + piece

    def _announce_through(self, last: Call) -> None:
        """Announce `last`, after the calls before it, so that they keep their order."""
        while self._unannounced and last in self._naming:
            if (call := self._unannounced.popleft()).name:
                self._naming.discard(call)
                call.announce(call.name)
        self._naming.discard(last)
        last.announce(last.name)

    def _continued(self, index: object, id: object, name: str | None, fragment: str) -> Call | None:
        call = at_index = self._by_index.get(index)
        if id is None:
            call = at_index or next(reversed(self._writer.calls), None)
        elif id not in self._by_id:
            # Some hosts give each fragment a fresh id. It has no name, as a new call would.
            under_way = at_index and (fragment or not (at_index.empty or at_index.whole))
            return at_index if under_way and not name else None
        elif not (at_index and at_index.given_id == str(id)):
            call = self._by_id[id]
        if not (call and name and call.name):
            return call
        if name != call.name:
            same_place = call is at_index and (index is not None or (call.given_id and id is None))
            return call if same_place and call in self._naming else None
        if index is not None and at_index is None:  # The same name at another index.
            return None if id is None or call.whole or (call.empty and not fragment) else call
        return call
