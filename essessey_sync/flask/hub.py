"""The hub as a Flask extension."""

import logging
import weakref
from typing import Any, Unpack

from essessey_sync.core.extras import needs_extra
from essessey_sync.errors import ConfigurationError
from essessey_sync.flask.host import FlaskHost
from essessey_sync.flask.responses import error_response, make_response
from essessey_sync.hub import overriding, startup
from essessey_sync.hub.hub import Hub, Store, lazy_runtime
from essessey_sync.hub.runtime import Runtime
from essessey_sync.hub.settings import Options, Settings
from essessey_sync.wsgi.answer import (
    ERROR_STATUSES,
    client_answer,
)

with needs_extra("flask"):
    from flask import Flask, current_app, has_app_context

    from essessey_sync.flask.command import command

logger = logging.getLogger(__name__)


class FlaskHub(Hub):
    """A hub whose producers and callbacks each run in a fresh app context.

    Settings come from `ESSESSEY_*` in the app's config, which wins over the keywords here, so that
    a test or a deployment can override the code. The app also gets error handlers for the hub's
    errors, the `flask essessey` command, and the browser client at /essessey/client.js. A second
    hub can read other keys: with `namespace="REPORTS"`, those are `REPORTS_*`.
    """

    def __init__(
        self,
        app: Flask | None = None,
        store: Store = "memory://",
        *,
        namespace: str = overriding.NAMESPACE,
        **options: Unpack[Options],
    ) -> None:
        if app is not None and not isinstance(app, Flask):
            raise TypeError("FlaskHub takes the app first: FlaskHub(app, store=...).")
        if namespace.startswith(f"{overriding.NAMESPACE}_"):
            raise ConfigurationError(f"Other hubs would take {namespace}_* for their own settings.")
        self.namespace = namespace
        self._defaults: dict[str, Any] = {"store": store, **options}
        self._apps: weakref.WeakSet[Flask] = weakref.WeakSet()
        startup.on_worker_start(self.wake)
        if app is not None:
            self.init_app(app)

    def init_app(self, app: Flask) -> None:
        if (name := self.namespace) in app.config:
            raise ConfigurationError(f"In Flask each setting has a key, such as {name}_STORE.")
        config = app.config.get_namespace(f"{name}_")
        options = self._defaults | config
        state = lazy_runtime(options.pop("store"), Settings.from_options(options), FlaskHost(app))
        if "essessey" not in app.extensions:
            for kind in ERROR_STATUSES:
                app.register_error_handler(kind, error_response)
            app.cli.add_command(command)
            app.add_url_rule(
                "/essessey/client.js", "essessey_client", lambda: make_response(client_answer())
            )
        app.extensions.setdefault("essessey", {})[self] = state
        self._apps.add(app)
        sharing = [hub for hub in app.extensions["essessey"] if hub.namespace == name]
        for hub in sharing if len(sharing) > 1 else ():
            if warning := overriding.override_warning(name, hub._defaults, config):
                logger.warning("%s", warning)

    def wake(self) -> None:
        for app in list(self._apps):
            app.extensions["essessey"][self].get().ensure_keeper()

    def runtime(self) -> Runtime:
        apps = [current_app] if has_app_context() else list(self._apps)
        if len(apps) != 1 or self not in apps[0].extensions.get("essessey", ()):
            raise ConfigurationError(
                "This FlaskHub does not know which app it is in. Call hub.init_app(app), and if "
                "it serves several apps, use it inside `with app.app_context():`."
            )
        runtime: Runtime = apps[0].extensions["essessey"][self].get()
        return runtime
