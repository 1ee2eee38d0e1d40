"""System checks. None of them connects to a store or starts a hub."""

from collections.abc import Iterator
from contextlib import suppress

from django.core.checks import CheckMessage, Error, Warning

from essessey_sync.django.hub import DjangoHub, project_hubs, require_middleware
from essessey_sync.errors import ConfigurationError
from essessey_sync.hub.hub import open_store

_MISTAKES = ConfigurationError, ImportError  # The second is a store whose extra is missing.


def check_hubs(**_: object) -> list[CheckMessage]:
    by_text: dict[str, CheckMessage] = {}
    for hub in project_hubs():
        for message in _check(hub):
            by_text.setdefault(message.msg, message)
    return list(by_text.values())


def check_hubs_for_deployment(**_: object) -> list[CheckMessage]:
    found = {}
    for hub in project_hubs():
        with suppress(*_MISTAKES):  # `check_hubs` reports them.
            if not open_store(hub.configured_store()).shared:
                found["essessey.W002"] = (
                    "A hub's store is memory://, so other processes cannot see its turns, and a "
                    "restart loses them. Set STORE to django://default or redis://, for example."
                )
            if hub.configured_settings().eager:
                found["essessey.W003"] = "EAGER is for tests. With it, nothing is streamed."
    return [Warning(text, id=id) for id, text in found.items()]


def _check(hub: DjangoHub) -> Iterator[CheckMessage]:
    for id, attempt in (
        ("essessey.E001", require_middleware),
        ("essessey.E002", hub.configured_settings),
        ("essessey.E003", lambda: open_store(hub.configured_store())),
    ):
        try:
            attempt()
        except _MISTAKES as mistake:
            yield Error(str(mistake), id=id)
    with suppress(ConfigurationError):
        if warning := hub.override_warning():
            yield Warning(warning, id="essessey.W001")
