"""Server-Sent Events: the only place that knows about `data:` lines."""

from essessey_sync.sse.bad_response import BadResponse
from essessey_sync.sse.client import connect
from essessey_sync.sse.framing import SSESink, frame, frame_comment, frame_retry
from essessey_sync.sse.parser import SSESource
from essessey_sync.sse.response import HEADERS, Body, body

__all__ = [
    "HEADERS",
    "BadResponse",
    "Body",
    "SSESink",
    "SSESource",
    "body",
    "connect",
    "frame",
    "frame_comment",
    "frame_retry",
]
