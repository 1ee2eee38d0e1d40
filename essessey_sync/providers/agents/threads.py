"""The threads on which agent frameworks run sync tools."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from essessey_sync.core import loop
from essessey_sync.message.publisher import Context


def tool_threads(context: Context) -> AbstractContextManager[object]:
    """Have sync tools run in `context`. Enter this in a task of its own, before the agent starts.

    The Agents SDK uses the loop's executor by itself, and pydantic-ai has to be told to.
    """
    loop.job_context.set(context)
    agent: Any = getattr(sys.modules.get("pydantic_ai"), "Agent", None)
    using = getattr(agent, "using_thread_executor", None)
    return using(loop.threads()) if using else nullcontext()
