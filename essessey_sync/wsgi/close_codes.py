"""How a WebSocket ends. A page cannot see a refused handshake's status, so these stand for it."""

import logging
from collections.abc import Callable

from essessey_sync.errors import CannotResume, EssesseyError, Unavailable
from essessey_sync.hub.cursor import Cursor
from essessey_sync.hub.turn_log import TurnLog
from essessey_sync.message.joining import is_recovering
from essessey_sync.message.wire import TERMINAL
from essessey_sync.ws.protocol import Close

logger = logging.getLogger(__name__)

FINISHED = Close(1000)
_RECONNECT = Close(1012, "shutdown")
_FAILED, _TRY_LATER, _GONE = 1011, 1013, 4410

Farewell = Callable[[Cursor, TurnLog | None], Close]
"""Takes a cursor that has closed, and the log that it read."""


def after_turn(cursor: Cursor, log: TurnLog | None) -> Close:
    """The client reconnects if the hub let it go, or if another turn will continue the message."""
    if log is None or cursor.position < log.total or not log.total:
        return _RECONNECT
    last = log.events[-1]
    return FINISHED if last.event in TERMINAL and not is_recovering(last) else _RECONNECT


def after_watch(cursor: Cursor, log: TurnLog | None) -> Close:
    return _RECONNECT


def after_error(error: Exception) -> Close:
    if isinstance(error, CannotResume):
        return Close(_GONE, error.code)
    if isinstance(error, Unavailable):
        logger.warning("A WebSocket was turned away: %s", error)
        return Close(_TRY_LATER, error.code)
    logger.error("A WebSocket's source failed.", exc_info=error)
    return Close(_FAILED, error.code if isinstance(error, EssesseyError) else EssesseyError.code)
