"""`manage.py essessey` and `flask essessey`: list, stop and erase an owner's turns."""

import argparse
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from essessey_sync.cli.terminal import harmless
from essessey_sync.errors import ConfigurationError
from essessey_sync.hub.hub import Hub
from essessey_sync.hub.names import ANYONE, Owner
from essessey_sync.hub.turn import Turn

HELP = "List, stop or erase an owner's turns."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", choices=["list", "stop", "erase"])
    whose = parser.add_mutually_exclusive_group(required=True)
    whose.add_argument("--owner", help="the owner, as the application gives it to the hub")
    whose.add_argument("--anyone", action="store_true", help="the public streams")
    parser.add_argument("--stream", help="only this stream")
    parser.add_argument("--live", action="store_true", help="list only turns that have not ended")
    parser.add_argument("--yes", action="store_true", help="confirm an erase")
    parser.add_argument("--hub", metavar="MODULE.NAME", help="which hub, if there are several")


def run(hubs: Collection[Hub], options: Mapping[str, Any], say: Callable[[str], object]) -> None:
    """`hubs` are the application's. Raises an `EssesseyError` that is fit to show."""
    action, stream = options["action"], options["stream"]
    owner: Owner = ANYONE if options["anyone"] else options["owner"]
    if action == "erase" and options["live"]:
        raise ConfigurationError("erase takes ended turns too, so it does not go with --live.")
    if action == "erase" and not options["yes"]:
        raise ConfigurationError("An erase cannot be undone. Add --yes to go ahead.")
    hub = _without_callbacks(_choose(hubs, options["hub"]))
    try:
        if action == "erase":
            say(f"Turns erased: {hub.erase(owner=owner, stream_id=stream)}")
            return
        turns = hub.turns(owner=owner, live=options["live"] or action == "stop")
        turns = [turn for turn in turns if stream in (None, turn.stream_id)]
        if action == "stop":
            for turn in turns:
                turn.cancel()
        for line in _table(turns):
            say(line)
    finally:
        hub.close(0)


def _choose(hubs: Collection[Hub], path: str | None) -> Hub:
    if path is None:
        if len(hubs) != 1:
            raise ConfigurationError(f"Found {len(hubs)} hubs. Name one with --hub MODULE.NAME.")
        return next(iter(hubs))
    try:
        hub = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(f"--hub cannot be imported: {error}") from None
    if not isinstance(hub, Hub):
        raise ConfigurationError(f"--hub names a {type(hub).__name__}, and not a hub.")
    return hub


def _without_callbacks(hub: Hub) -> Hub:
    """This process is about to exit, so it must not take up a recovery or an `on_end`."""
    store, settings = hub.runtime().store, hub.runtime().settings
    if not store.shared:
        raise ConfigurationError("The store is memory://, so only the server can see its turns.")
    return Hub(store, ttl=settings.ttl, lease=settings.lease)


def _table(turns: list[Turn]) -> Iterator[str]:
    yield f"{'STARTED (UTC)':19}  {'STATUS':9}  PART  {'TURN':22}  STREAM"
    for turn in turns:
        stream = harmless(turn.stream_id).replace("\n", "\\n").encode(errors="backslashreplace")
        yield (
            f"{turn.started_at:%Y-%m-%d %H:%M:%S}  {turn.status:9}  {turn.part:4}  {turn.id}  "
            f"{stream.decode()}"
        )
