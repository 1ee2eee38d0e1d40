"""The error for an HTTP answer that is not a stream."""

from essessey_sync.errors import TransportError


class BadResponse(TransportError):
    """The server answered with a wrong status or content type.

    `error_type` is the `error.type` of a JSON body, such as `"turn_in_progress"`, and `retry_after`
    the seconds that a `Retry-After` header asked for.
    """

    def __init__(
        self,
        message: str,
        status: int = 0,
        error_type: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.error_type = error_type
        self.retry_after = retry_after
