"""The hub's view of each request."""

from typing import Any

from essessey_sync.core.extras import needs_extra
from essessey_sync.django.host import current_request
from essessey_sync.django.responses import make_response
from essessey_sync.errors import EssesseyError
from essessey_sync.hub import startup
from essessey_sync.wsgi.answer import (
    ERROR_STATUSES,
    error_answer,
)
from essessey_sync.wsgi.request import read_request

with needs_extra("django"):
    from django.http import HttpRequest, HttpResponseBase
    from django.urls import get_resolver
    from django.utils.deprecation import MiddlewareMixin


class HubMiddleware(MiddlewareMixin):
    """Shows the hub the request, and answers for the hub's errors. It never touches a body."""

    def __init__(self, get_response: Any) -> None:
        super().__init__(get_response)
        startup.on_worker_start(self._import_views)

    def _import_views(self) -> object:
        """Django would import them, and with them the hubs, only at the first request."""
        return get_resolver().url_patterns

    def process_request(self, request: HttpRequest) -> None:
        current_request.set(read_request(request.META))

    def process_response(self, request: HttpRequest, response: Any) -> Any:
        current_request.set(None)
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponseBase | None:
        if isinstance(error, EssesseyError) and isinstance(error, tuple(ERROR_STATUSES)):
            return make_response(request, error_answer(request.META, error))
        return None
