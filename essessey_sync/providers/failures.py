"""What goes wrong with an upstream, as errors that never quote the provider's text."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from essessey_sync.errors import (
    PublicError,
    TurnCancelled,
    UnsupportedFormat,
    UpstreamError,
)
from essessey_sync.message.publisher import Publisher

FINISHED_RESPONSE = (
    "relay() got a finished response, not a stream. Ask for one with stream=True, "
    "or with generate_content_stream() for Gemini, or converse_stream() for Bedrock."
)
CUT_SHORT = "The provider's stream was cut off before the answer had finished."
_is_code = re.compile(r"[\w.:-]{1,64}", re.ASCII).fullmatch


class NotAStream(UnsupportedFormat, TypeError):
    """`relay` was given something other than a stream."""

    @classmethod
    def naming(cls, what: str) -> "NotAStream":
        return cls(
            f"relay() cannot read {what}. Pass an SDK's stream, a function that opens one, "
            "an iterable of dicts, or the body's chunks as bytes."
        )


def reported(error: object) -> UpstreamError:
    """Name only the error's codes, since its message may quote the prompt or the answer."""
    fields = error if isinstance(error, dict) else {}
    values = (str(fields.get(key) or "") for key in ("type", "code", "status"))
    codes = ", ".join(dict.fromkeys(filter(_is_code, values))) or "no code"
    message = f"The provider reported an error ({codes}). The whole of it is in `.error`."
    return UpstreamError(message, error=error)


@contextmanager
def blaming_upstream(pub: Publisher) -> Iterator[None]:
    """Turn an exception from opening or reading a stream into an `UpstreamError`."""
    try:
        yield
    except Exception as failure:
        pub.raise_if_cancelled()
        if isinstance(failure, NotAStream | PublicError | TurnCancelled | UpstreamError):
            raise
        if isinstance(failure, RuntimeError) and str(failure) == "no running event loop":
            raise NotAStream(
                "This stream must be opened on an event loop. Give relay() an `async def` "
                "function that returns it."
            ) from failure
        message = f"Reading the provider's stream failed with {type(failure).__name__}."
        raise UpstreamError(message, error=_error_object(failure)) from failure


def _error_object(failure: Exception) -> object:
    response = getattr(failure, "response", None)
    if isinstance(response, dict):  # boto3's
        return response.get("Error")
    error = getattr(failure, "body", None) or getattr(failure, "details", None)
    return error.get("error", error) if isinstance(error, dict) else error
