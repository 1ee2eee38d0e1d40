"""Proof that what an app returned is our own body, untouched.

Only wrappers that are known to pass every byte through are looked into, and only by their exact
type or code. Anything else may change the bytes, and must not be bypassed.
"""

import inspect
from types import GeneratorType
from typing import Any

# By qualified name, the attribute or variable that holds what each one wraps.
_OBSERVERS = {
    "essessey_sync.django.responses.EventStreamResponse": "_iterator",
    "sentry_sdk.integrations.wsgi._ScopedResponse": "_response",
    "opentelemetry.instrumentation.wsgi._end_span_after_iterating": "iterable",
}


def innermost(result: Any) -> Any:
    """Look through the observers, and return the first thing that is not one."""
    while (holder := _OBSERVERS.get(name_of(result))) is not None:
        if type(result) is GeneratorType:
            fresh = inspect.getgeneratorstate(result) == inspect.GEN_CREATED
            inner = inspect.getgeneratorlocals(result).get(holder) if fresh else None
        else:
            inner = getattr(result, holder, None)
        if inner is None:
            break
        result = inner
    return result


def name_of(thing: Any) -> str:
    if type(thing) is GeneratorType and thing.gi_frame is not None:
        return f"{thing.gi_frame.f_globals.get('__name__')}.{thing.gi_code.co_qualname}"
    return f"{type(thing).__module__}.{type(thing).__qualname__}"
