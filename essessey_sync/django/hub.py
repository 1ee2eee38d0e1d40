"""The hub in a Django project."""

import logging
import weakref
from collections.abc import Mapping
from typing import Any, Unpack

from essessey_sync.core.extras import needs_extra
from essessey_sync.core.process import PerProcess
from essessey_sync.django.host import DjangoHost
from essessey_sync.django.middleware import HubMiddleware, import_views
from essessey_sync.errors import ConfigurationError
from essessey_sync.hub import overriding, startup
from essessey_sync.hub.hub import Hub, Store, lazy_runtime
from essessey_sync.hub.runtime import Runtime
from essessey_sync.hub.settings import CALLBACKS, Callback, HubProducer, PlainOptions, Settings

with needs_extra("django"):
    from django.conf import settings
    from django.core.signals import setting_changed
    from django.utils.module_loading import import_string

    from essessey_sync.django.store import SCHEME, database_changing, store_for

logger = logging.getLogger(__name__)

_hubs: "weakref.WeakSet[DjangoHub]" = weakref.WeakSet()


class DjangoOptions(PlainOptions, total=False):
    """A function may be given by its dotted path."""

    producer: HubProducer | str | None
    on_end: Callback | str | None
    on_lost: Callback | str | None


class DjangoHub(Hub):
    """A hub that looks after database connections and waits for the view's commit.

    The setting that `namespace` names is read at first use. It wins over the keywords here, so that
    a test or a deployment can override the code. `HubMiddleware` must be in `MIDDLEWARE`.
    """

    def __init__(
        self,
        store: Store = "memory://",
        *,
        namespace: str = overriding.NAMESPACE,
        **options: Unpack[DjangoOptions],
    ) -> None:
        self.namespace = namespace
        self._keywords: dict[str, Any] = {"store": store, **options}
        self._configured = PerProcess(self._configure)
        setting_changed.connect(self._follow_override)
        database_changing.connect(self._start_afresh)
        startup.on_worker_start(self.wake)
        _hubs.add(self)

    def runtime(self) -> Runtime:
        return self._configured.get()

    # For the system checks too, so these three open nothing.

    def configured_settings(self) -> Settings:
        options = self._keywords | self._config()
        del options["store"]
        for name in CALLBACKS:
            if isinstance(path := options.get(name), str):
                try:
                    options[name] = import_string(path)
                except ImportError as error:
                    raise ConfigurationError(f"{name} cannot be imported: {error}") from error
        return Settings.from_options(options)

    def configured_store(self) -> Store:
        store: Store = (self._keywords | self._config())["store"]
        return store_for(store) if isinstance(store, str) and store.startswith(SCHEME) else store

    def override_warning(self) -> str | None:
        if sum(hub.namespace == self.namespace for hub in list(_hubs)) < 2:
            return None
        return overriding.override_warning(self.namespace, self._keywords, self._config())

    def _config(self) -> dict[str, Any]:
        config = getattr(settings, self.namespace, {})
        if not isinstance(config, Mapping):
            raise ConfigurationError(f'{self.namespace} is a dict, such as {{"STORE": "..."}}.')
        return {str(name).lower(): value for name, value in config.items()}

    def _configure(self) -> Runtime:
        require_middleware()
        if warning := self.override_warning():
            logger.warning("%s", warning)
        return lazy_runtime(self.configured_store(), self.configured_settings(), DjangoHost()).get()

    def _follow_override(self, setting: str, **_: object) -> None:
        if setting == self.namespace:
            self._start_afresh()

    def _start_afresh(self, **_: object) -> None:
        if self._configured.peek() is not None:
            self.close(0)
        self._configured = PerProcess(self._configure)


def project_hubs() -> list[DjangoHub]:
    import_views()
    return list(_hubs)


def require_middleware() -> None:
    middleware = (import_string(path) for path in settings.MIDDLEWARE or ())
    if not any(isinstance(m, type) and issubclass(m, HubMiddleware) for m in middleware):
        raise ConfigurationError(
            'Add "essessey_sync.django.HubMiddleware" to MIDDLEWARE. It turns hub errors '
            "into HTTP answers, and keeps a reconnect from running the model again."
        )
