"""The unit that every sink takes and every source gives."""

from typing import Any

import msgspec


class Event(msgspec.Struct, frozen=True, gc=False, array_like=True):
    """A name, JSON bytes and an optional id.

    An `id` of None is no id; `""` resets an SSE client's resume point.
    """

    event: str
    data: bytes
    id: str | None = None

    def json(self) -> Any:
        """Decode `data`."""
        return msgspec.json.decode(self.data)
