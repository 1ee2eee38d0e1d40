"""The hub in a Django project."""

from typing import Any, Unpack

from essessey_sync.core.extras import needs_extra
from essessey_sync.core.process import PerProcess
from essessey_sync.django.host import DjangoHost
from essessey_sync.django.middleware import HubMiddleware
from essessey_sync.errors import ConfigurationError
from essessey_sync.hub import startup
from essessey_sync.hub.hub import Hub, Store, lazy_runtime
from essessey_sync.hub.runtime import Runtime
from essessey_sync.hub.settings import CALLBACKS, Options, Settings

with needs_extra("django"):
    from django.conf import settings
    from django.core.signals import setting_changed
    from django.utils.module_loading import import_string


class DjangoHub(Hub):
    """A hub that looks after database connections and waits for the view's commit.

    `settings.ESSESSEY` is read at first use. It wins over the keywords here, so that a test or a
    deployment can override the code. `HubMiddleware` must be in `MIDDLEWARE`.
    """

    def __init__(self, store: Store = "memory://", **options: Unpack[Options]) -> None:
        self._defaults: dict[str, Any] = {"store": store, **options}
        self._configured = PerProcess(self._configure)
        setting_changed.connect(self._reconfigure)
        startup.on_worker_start(self.wake)

    def runtime(self) -> Runtime:
        return self._configured.get()

    def _configure(self) -> Runtime:
        middleware = (import_string(path) for path in settings.MIDDLEWARE or ())
        if not any(isinstance(m, type) and issubclass(m, HubMiddleware) for m in middleware):
            raise ConfigurationError(
                'Add "essessey_sync.django.HubMiddleware" to MIDDLEWARE. It turns hub errors '
                "into HTTP answers, and keeps a reconnect from running the model again."
            )
        given = {name.lower(): value for name, value in getattr(settings, "ESSESSEY", {}).items()}
        options = self._defaults | given
        for name in CALLBACKS:
            if isinstance(options.get(name), str):
                options[name] = import_string(options[name])
        store = options.pop("store")
        return lazy_runtime(store, Settings.from_options(options), DjangoHost()).get()

    def _reconfigure(self, setting: str, **_: object) -> None:
        """Follow `override_settings`."""
        if setting == "ESSESSEY":
            if self._configured.peek() is not None:
                self.close(0)
            self._configured = PerProcess(self._configure)
