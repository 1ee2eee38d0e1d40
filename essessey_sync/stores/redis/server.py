"""Running the store's scripts, on a server that is first brought to this release's format."""

import hashlib
import time
from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
import redis

from essessey_sync.errors import ConfigurationError, StoreUnavailable
from essessey_sync.stores.base import unsupported_format
from essessey_sync.stores.redis.clients import primary_of, split_prefix
from essessey_sync.stores.redis.connections import Connections, failure
from essessey_sync.stores.turns import TurnRecord

_MIGRATION_SECONDS = 5.0  # How long one call helps with a migration before it gives up.
_FORMAT_ERROR = "ESSESSEY_FORMAT "
_FORMAT_CHECK = f"""
if format and format ~= FORMAT then return redis.error_reply('{_FORMAT_ERROR}' .. format) end
"""
_OLD_FORMATS = "1", "2 (being migrated)"


class Server:
    def __init__(self, client: object, prefix: str | None) -> None:
        if isinstance(client, str):
            client, in_url = split_prefix(client)
            prefix = prefix or in_url
        prefix = prefix or "essessey"
        # Every format has this key under this name. The others have it as their hash tag, which
        # puts them in its slot of a cluster.
        format_key = f"{prefix}:format"
        self.base = f"{prefix}:{{{format_key}}}:"
        # The second never exists. While a slot is being moved, a cluster refuses a script with a
        # missing key before it starts, and not halfway through, at the first key that has gone.
        self._declared = 2, format_key, f"{self.base}absent"
        self._connections = Connections(primary_of(client, format_key))
        self.close = self._connections.close

    def run(
        self, operation: str, *arguments: object, needs_room: bool = False, **options: bool
    ) -> Any:
        """Run an operation such as "store.create", which is `op.create` in store.lua.

        A full server refuses only one that `needs_room`. `options` are `Connections.command`'s.
        """
        script, name = operation.split(".")
        source, digest = _script(script, needs_room)
        words = *self._declared, self.base, name, *arguments
        try:
            try:
                return self._connections.command("EVALSHA", digest, *words, **options)
            except redis.exceptions.NoScriptError:
                return self._connections.command("EVAL", source, *words, **options)
        except redis.ResponseError as error:
            _, is_about_format, found = str(error).partition(_FORMAT_ERROR)
            if not is_about_format:
                raise _explain(error) from error
        if found not in _OLD_FORMATS:
            raise unsupported_format(found)
        self._migrate()
        return self.run(operation, *arguments, needs_room=needs_room, **options)

    def read_streams(self, *words: object, block: float) -> Any:
        """Return the reply to a blocking XREAD as pairs, or None if a key is not a stream."""
        try:
            wait = max(1, round(block * 1000))  # Zero would be for ever.
            reply = self._connections.command("XREAD", "BLOCK", wait, *words, block=block)
        except redis.ResponseError as error:
            if str(error).startswith("WRONGTYPE"):
                return None
            raise _explain(error) from error
        return reply.items() if isinstance(reply, dict) else reply or ()  # RESP 3, or 2.

    def _migrate(self) -> None:
        deadline = time.monotonic() + _MIGRATION_SECONDS
        while page := self.run("migration.scan"):
            *cursors, headers = page
            owners = {turn.id: turn.owner_key for turn in map(TurnRecord.from_header, headers)}
            self.run("migration.move_turns", *cursors, msgspec.json.encode(owners))
            if time.monotonic() > deadline:
                raise StoreUnavailable("The Redis store is still being migrated from format 1.")


@cache
def _script(name: str, needs_room: bool) -> tuple[bytes, str]:
    """Return a script and its hash."""
    folder = files(__package__)
    source = "\n".join(
        [
            "#!lua" if needs_room else "#!lua flags=allow-oom",
            folder.joinpath("layout.lua").read_text(),
            "" if name == "migration" else _FORMAT_CHECK,
            folder.joinpath(f"{name}.lua").read_text(),
            "return op[ARGV[2]](unpack(ARGV, 3))",
        ]
    ).encode()
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()


def _explain(error: redis.ResponseError) -> Exception:
    if "hash to the same slot" in str(error):
        return ConfigurationError(
            "On Redis Cluster, braces in the store's prefix must be a hash tag, as in {shop}."
        )
    return failure(error)
