"""NATS: the raw payload on `<prefix>.<event name>`, with the id in a header."""

from essessey_sync.nats.connection import NatsConnection, connect
from essessey_sync.nats.sink import NatsSink
from essessey_sync.nats.source import NatsSource

__all__ = ["NatsConnection", "NatsSink", "NatsSource", "connect"]
