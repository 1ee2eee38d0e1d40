"""What can be set on a hub."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from inspect import iscoroutinefunction, isgeneratorfunction
from typing import TYPE_CHECKING, Any, TypedDict

import msgspec

from essessey_sync.core.jsontext import NOT_JSON
from essessey_sync.errors import ConfigurationError
from essessey_sync.message.hidden import Hide, hidden_words

if TYPE_CHECKING:
    from essessey_sync.hub.turn import Turn
    from essessey_sync.message.publisher import Publisher

Callback = Callable[["Turn"], object]
HubProducer = Callable[["Publisher", "Turn"], object]

CALLBACKS = "producer", "on_end", "on_lost"
_MAY_BE_OFF = ("shutdown_grace", 0), ("max_recoveries", 0), ("max_turns_per_owner", None)


class PlainOptions(TypedDict, total=False):
    """The keywords of a hub's constructor, but for its functions. `Settings` has their defaults."""

    ttl: float
    pause_ttl: float
    lease: float
    claim_timeout: float
    max_duration: float
    outage_limit: float
    shutdown_grace: float
    heartbeat: float
    stall_timeout: float
    max_turns: int
    max_turns_per_owner: int | None
    max_recoveries: int
    max_readers: int
    max_turn_bytes: int
    trusted_wrappers: Collection[str]
    eager: bool
    hide: Hide


class Options(PlainOptions, total=False):
    producer: HubProducer | None
    on_end: Callback | None
    on_lost: Callback | None


@dataclass(frozen=True)
class Settings:
    """Times are in seconds, and counts are per process. docs/api.md explains each."""

    ttl: float = 3600
    pause_ttl: float = 7 * 24 * 3600
    lease: float = 15
    claim_timeout: float = 300
    max_duration: float = 3600
    outage_limit: float = 120
    shutdown_grace: float = 5
    heartbeat: float = 15
    stall_timeout: float = 30
    max_turns: int = 1000
    max_turns_per_owner: int | None = None
    max_recoveries: int = 3
    max_readers: int = 20_000
    max_turn_bytes: int = 64 * 1024 * 1024
    trusted_wrappers: Collection[str] = ()
    eager: bool = False
    hide: frozenset[str] = frozenset()
    producer: HubProducer | None = None
    on_end: Callback | None = None
    on_lost: Callback | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Settings":
        known = [field.name for field in fields(cls)]
        options = {name: _from_text(value) for name, value in options.items()}
        for name, value in options.items():
            if name not in known:
                raise ConfigurationError(
                    f"{name!r} is not a setting of the hub. They are: store, {', '.join(known)}."
                )
            if name in CALLBACKS:
                if value is not None:
                    require_plain(name, value)
            elif name == "hide":
                options[name] = hidden_words(value)
            elif name == "trusted_wrappers":
                options[name] = _dotted_names(name, value)
            elif name == "eager":
                if value not in (True, False):
                    raise ConfigurationError(f"eager must be True or False, not {value!r}.")
            elif (name, value) not in _MAY_BE_OFF:
                require_positive(name, value)
        return cls(**options)

    @property
    def sweep_interval(self) -> float:
        """The time between two sweeps for lapsed leases, and the grace that a sweep gives."""
        return min(1.0, self.lease / 10)

    @property
    def lease_term(self) -> float:
        """How long a renewal lasts. It leaves time for two sweeps and a grace within `lease`."""
        return self.lease - 4 * self.sweep_interval


def _from_text(value: object) -> object:
    """Read a number or a boolean that came from the environment. Leave the rest to be checked."""
    if not isinstance(value, str):
        return value
    try:
        return msgspec.json.decode(value.lower(), type=bool | int | float)
    except NOT_JSON:
        return value


def _dotted_names(name: str, value: object) -> frozenset[str]:
    """From the environment they come as one text, joined by commas."""
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not (isinstance(names, Collection) and all(isinstance(n, str) and "." in n for n in names)):
        raise ConfigurationError(f'{name} must be a list of names such as "app.Timer": {value!r}.')
    return frozenset(names)


def require_plain(name: str, value: object) -> None:
    if not callable(value) or iscoroutinefunction(value) or isgeneratorfunction(value):
        raise ConfigurationError(
            f"{name} must be a plain function, and not an async one or a generator."
        )


def require_positive(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigurationError(f"{name} must be a finite number above zero, not {value!r}.")
