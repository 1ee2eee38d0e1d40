"""Proof that what an app returned is our own body, untouched.

Only wrappers that are known to pass every byte through are looked into, and only by their exact
type or code. Anything else may change the bytes, and must not be bypassed.
"""

import inspect
from collections.abc import Collection, Iterable, Iterator, Sized
from functools import partial
from types import GeneratorType, MemberDescriptorType
from typing import Any

from essessey_sync import sse

_HARMLESS = {
    "essessey_sync.django.responses.EventStreamResponse",
    "django_structlog.middlewares.request.sync_streaming_content_wrapper",
    "newrelic.api.wsgi_application._WSGIApplicationIterable",
    "newrelic.api.wsgi_application._WSGIApplicationMiddleware",  # It changes only HTML.
    "opentelemetry.instrumentation.wsgi._end_span_after_iterating",
    "sentry_sdk.integrations.wsgi._ScopedResponse",
    "werkzeug.wrappers.response._iter_encoded",
    "werkzeug.wsgi.ClosingIterator",
}
_DJANGO_TO_BYTES = "HttpResponseBase.make_bytes"


def innermost(result: Any, trusted: Collection[str]) -> Any:
    """Look through harmless and trusted wrappers. Return our body, or else what is in the way."""
    waiting, seen, in_the_way = [result], {id(result)}, []
    while waiting:
        thing = waiting.pop()
        if type(thing) is sse.Body:
            return thing
        if (name := name_of(thing)) in _HARMLESS or name in trusted:
            held = [each for each in map(_past_adapters, _held_by(thing)) if _is_stream(each)]
            waiting += [each for each in held if id(each) not in seen]
            seen.update(map(id, held))
        else:
            in_the_way.append(thing)
    # A wrapper may hold other iterables too, such as Django's request.
    in_the_way.sort(key=lambda thing: not issubclass(type(thing), Iterator))
    return in_the_way[0] if in_the_way else result


def name_of(thing: Any) -> str:
    if type(thing) is GeneratorType and thing.gi_frame is not None:
        return f"{thing.gi_frame.f_globals.get('__name__')}.{thing.gi_code.co_qualname}"
    return f"{type(thing).__module__}.{type(thing).__qualname__}"


def _held_by(wrapper: Any) -> list[Any]:
    """Return a generator's variables, or an object's attributes."""
    if type(wrapper) is GeneratorType:
        is_fresh = inspect.getgeneratorstate(wrapper) == inspect.GEN_CREATED
        return list(inspect.getgeneratorlocals(wrapper).values()) if is_fresh else []
    slots = [
        getattr(wrapper, name, None)
        for kind in type(wrapper).__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if type(member) is MemberDescriptorType
    ]
    return [*getattr(wrapper, "__dict__", {}).values(), *slots]


def _past_adapters(thing: Any) -> Any:
    """Django hands a middleware the body in a `map`, and Werkzeug keeps it in a `partial`."""
    if type(thing) is partial and thing.func is next and thing.args:
        return thing.args[0]
    if type(thing) is map:
        arguments: Any = thing.__reduce__()[1]
        function, source, *_ = arguments
        if getattr(function, "__qualname__", None) == _DJANGO_TO_BYTES:
            return source
    return thing


def _is_stream(thing: Any) -> bool:
    # Not `isinstance`, which would evaluate a lazy proxy such as the request's user.
    return issubclass(type(thing), Iterable) and not issubclass(type(thing), Sized)
