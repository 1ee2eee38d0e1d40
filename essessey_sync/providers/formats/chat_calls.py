"""Which call each of a Chat stream's tool deltas belongs to."""

from essessey_sync.providers.round_writer import Call, RoundWriter
from essessey_sync.providers.translator import argument_text


class CallRouter:
    """A new id starts a new call; otherwise go by index, then by the last call.

    Where ids and indexes are missing or reused, a second name or a second JSON object tells.
    """

    def __init__(self, writer: RoundWriter) -> None:
        self._writer = writer
        self._by_id: dict[object, Call] = {}
        self._by_index: dict[object, Call] = {}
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
            if call.given_id and fragment == call.arguments:
                return  # The host ends by sending all of the arguments again.
            if name or self._named_again is call:
                name, call = name or call.name, None
            elif index not in self._by_index or (id is not None and id not in self._by_id):
                call = None
        if call is None:
            call = self._writer.call(id)
        self._named_again = call if name and call.name and not (fragment or id) else None
        self._by_index[index] = call
        if id is not None:
            self._by_id[id] = call
        if not (fragment == "{}" and call.empty and call.given_id):
            call.write(fragment)  # `{}` is the default, and some hosts send it ahead of the rest.
        if kept:
            call.keep(**kept)
        call.announce(name)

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
        if call and name and call.name:
            another_index = index is not None and at_index is None
            if name != call.name or (another_index and (id is None or call.empty or call.whole)):
                return None
        return call
