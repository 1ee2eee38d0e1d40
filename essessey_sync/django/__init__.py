"""The Django integration."""

from essessey_sync.django.host import release_connections
from essessey_sync.django.hub import DjangoHub
from essessey_sync.django.middleware import HubMiddleware, add_ninja_handlers
from essessey_sync.django.responses import client_js, sse_response
from essessey_sync.django.websocket import websocket_response

__all__ = [
    "DjangoHub",
    "HubMiddleware",
    "add_ninja_handlers",
    "client_js",
    "release_connections",
    "sse_response",
    "websocket_response",
]
