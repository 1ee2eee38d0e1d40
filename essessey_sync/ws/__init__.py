"""WebSocket: one text frame for each event, `{"id":…,"event":…,"data":{…}}`."""

from essessey_sync.ws.sink import WebSocketSink
from essessey_sync.ws.source import WebSocketSource

__all__ = ["WebSocketSink", "WebSocketSource"]
