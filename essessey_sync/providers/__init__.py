"""A provider's stream in, and the rest of a tool loop. No provider's SDK is imported."""

from essessey_sync.providers.formats import FORMATS, detect_format, to_messages
from essessey_sync.providers.relaying import Round, relay
from essessey_sync.providers.tools import run_tools
from essessey_sync.providers.upstream import NotAStream

__all__ = ["FORMATS", "NotAStream", "Round", "detect_format", "relay", "run_tools", "to_messages"]
