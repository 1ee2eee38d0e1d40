"""A provider's stream in, and the rest of a tool loop. No provider's SDK is imported."""

from essessey_sync.providers.agents.pauses import take_answers
from essessey_sync.providers.failures import NotAStream
from essessey_sync.providers.formats import FORMATS, detect_format, to_messages
from essessey_sync.providers.looping import tool_loop
from essessey_sync.providers.relaying import relay
from essessey_sync.providers.round_reader import Round
from essessey_sync.providers.tools import current_call, run_tools

__all__ = [
    "FORMATS",
    "NotAStream",
    "Round",
    "current_call",
    "detect_format",
    "relay",
    "run_tools",
    "take_answers",
    "to_messages",
    "tool_loop",
]
