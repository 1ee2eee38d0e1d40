"""Which calls are refused, which wait for the client, and which run."""

import inspect
import logging
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from typing import Any

from essessey_sync.errors import ConfigurationError
from essessey_sync.message.parsed import CallState, ToolCall

logger = logging.getLogger(__name__)

Tool = Callable[..., object]
NeedsApproval = Collection[str] | Callable[[ToolCall], object]

BAD_ARGUMENTS = "The tool was not run: its arguments are not valid."
_UNKNOWN_TOOL = "There is no such tool."


class CallPolicy:
    def __init__(
        self, tools: Mapping[str, Tool], needs_approval: NeedsApproval, on_client: Collection[str]
    ) -> None:
        self._tools = tools
        self._on_client = _names(on_client)
        if callable(needs_approval):
            self._needs_approval = needs_approval
            return
        names = _names(needs_approval)
        if unknown := sorted(
            names - tools.keys() - self._on_client
        ):  # The real one would just run.
            raise ConfigurationError(f"needs_approval names {unknown[0]!r}, which is not a tool.")
        self._needs_approval = lambda call: call.name in names

    def refusal(self, call: ToolCall) -> str | None:
        """Return what the model is told of a call that cannot run, approved or not."""
        if call.name in self._on_client:
            return None
        if call.name not in self._tools:
            logger.warning("The model called a tool that was not given.")
            return _UNKNOWN_TOOL
        if not _accepts(self._tools[call.name], call.input):
            logger.warning("The model's arguments do not fit the tool %r.", call.name)
            return BAD_ARGUMENTS
        return None

    def next_state(self, call: ToolCall, *, is_approved: bool) -> CallState:
        if not is_approved and self._needs_approval(deepcopy(call)):
            return "approval"
        return "result" if call.name in self._on_client else "running"


def _names(names: Collection[str]) -> set[str]:
    return {names} if isinstance(names, str) else set(names)


def _accepts(tool: Tool, arguments: dict[str, Any]) -> bool:
    try:
        # A decorator may supply some of the wrapped function's arguments itself.
        inspect.signature(tool, follow_wrapped=False).bind(**arguments)
    except TypeError:
        return False
    except ValueError:  # Some built-ins have no signature.
        pass
    return True
