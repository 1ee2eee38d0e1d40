"""The Flask extension."""

from essessey_sync.flask.hub import FlaskHub
from essessey_sync.flask.responses import sse_response
from essessey_sync.flask.websocket import websocket_response

__all__ = ["FlaskHub", "sse_response", "websocket_response"]
