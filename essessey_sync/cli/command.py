"""Arguments in, and an exit status out."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from essessey_sync.cli.saved import saved_events
from essessey_sync.cli.terminal import Terminal, harmless
from essessey_sync.core.event import Event
from essessey_sync.errors import EssesseyError
from essessey_sync.message.accumulator import Accumulator
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.message.reassemble import source_error
from essessey_sync.sse import connect

COMPLETED, NOT_COMPLETED, UNREADABLE, INTERRUPTED = 0, 1, 2, 130


def run(argv: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    is_url = options.source.lower().startswith(("http://", "https://"))
    if not is_url and (options.header or options.post is not None):
        parser.error("--header and --post need a URL that starts with http:// or https://")
    # The last line says what went wrong, so the library's log would only repeat it.
    logging.getLogger("essessey_sync").addHandler(logging.NullHandler())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with ExitStack() as cleanup:
            events = _open(options, is_url, cleanup)
            message = _follow(events, None if options.json else Terminal(sys.stdout))
        if options.json:  # As ASCII, which escapes every control character.
            print(json.dumps(message.to_dict(), indent=2), flush=True)
    except BrokenPipeError:  # As under `| head`. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return NOT_COMPLETED
    except KeyboardInterrupt:
        return INTERRUPTED
    except (EssesseyError, OSError, ValueError, ImportError) as error:
        _say(f"essessey: {error}")
        return UNREADABLE
    if not options.json or message.status != "completed" or message.skipped:
        _say(_summary(message))
    return COMPLETED if message.status == "completed" else NOT_COMPLETED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="essessey")
    tail = parser.add_subparsers(required=True, dest="command").add_parser(
        "tail",
        help="show a turn live",
        description="Show a turn live, from a view's URL or from a saved stream or provider body.",
        epilog="Exits with 0 if the turn completed, 1 if it did not, and 2 if there was none.",
    )
    tail.add_argument("source", metavar="URL|FILE|-")
    tail.add_argument("--json", action="store_true", help="print only the finished message")
    tail.add_argument("--post", metavar="JSON", type=_json, help="start the turn with this body")
    tail.add_argument(
        "-H", "--header", metavar="'NAME: VALUE'", type=_header, action="append", default=[]
    )
    return parser


def _json(text: str) -> Any:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not JSON: {error}") from None
    if value is None:
        raise argparse.ArgumentTypeError("null is no body. Use '{}'.")
    return value


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (name.strip() and colon):
        raise argparse.ArgumentTypeError("expected 'Name: value'")
    return name.strip(), value.strip()


def _open(options: argparse.Namespace, is_url: bool, cleanup: ExitStack) -> Iterable[Event]:
    if is_url:
        method, headers = "GET" if options.post is None else "POST", dict(options.header)
        return cleanup.enter_context(
            connect(options.source, method=method, json=options.post, headers=headers)
        )
    # Unbuffered, so that a read gives what has come, and holds no lock that an exit waits for.
    path = sys.stdin.fileno() if options.source == "-" else options.source
    return saved_events(cleanup.enter_context(open(path, "rb", buffering=0)))


def _follow(events: Iterable[Event], terminal: Terminal | None) -> ParsedStream:
    turn = Accumulator()
    try:
        for event in events:
            for change in turn.feed(event):
                if terminal:
                    terminal.show(change)
            if turn.ended:
                break
    except EssesseyError as failure:
        turn.truncate(source_error(failure))
    finally:
        if terminal:
            terminal.end_line()
    turn.truncate()
    return turn.snapshot()


def _summary(message: ParsedStream) -> str:
    notes = []
    if message.error:
        notes.append(f"{message.error.type}: {message.error.message}")
    elif message.status == "truncated":
        notes.append("the stream does not hold the whole turn")
    elif message.stop_reason not in (None, "cancelled"):
        notes.append(str(message.stop_reason))
    if usage := message.usage:
        cached = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
        notes.append(f"{usage.input_tokens + cached} tokens in, {usage.output_tokens} out")
    if message.skipped:
        notes.append(f"malformed events skipped: {message.skipped}")
    return f"[{message.status}] {'; '.join(notes)}".rstrip()


def _say(line: str) -> None:
    print(harmless(line), file=sys.stderr)
