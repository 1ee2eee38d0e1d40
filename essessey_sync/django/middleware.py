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
    from django.conf import settings
    from django.http import HttpRequest, HttpResponseBase
    from django.urls import get_resolver
    from django.utils.deprecation import MiddlewareMixin


class HubMiddleware(MiddlewareMixin):
    """Shows the hub the request, and answers for the hub's errors. It never touches a body."""

    def __init__(self, get_response: Any) -> None:
        super().__init__(get_response)
        startup.on_worker_start(self._on_worker_start)

    def _on_worker_start(self) -> None:
        import_views()

    def process_request(self, request: HttpRequest) -> None:
        current_request.set(read_request(request.META))

    def process_response(self, request: HttpRequest, response: Any) -> Any:
        current_request.set(None)
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponseBase | None:
        if isinstance(error, EssesseyError) and isinstance(error, tuple(ERROR_STATUSES)):
            return _error_response(request, error)
        return None


def add_ninja_handlers(api: Any) -> None:
    """Have a `NinjaAPI` answer for the hub's errors. Its own catch-all would make each a 500."""
    for kind in ERROR_STATUSES:
        api.add_exception_handler(kind, _error_response)


def import_views() -> object:
    """Django would import them, and with them the hubs, only at the first request."""
    return get_resolver().url_patterns if getattr(settings, "ROOT_URLCONF", None) else None


def _error_response(request: HttpRequest, error: EssesseyError) -> HttpResponseBase:
    return make_response(request, error_answer(request.META, error))
