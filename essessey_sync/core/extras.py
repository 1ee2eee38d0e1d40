"""Optional dependencies."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional dependency, so that a missing one names its extra."""
    try:
        yield
    except ModuleNotFoundError as missing:
        raise ModuleNotFoundError(
            f"This needs {missing.name}, which comes with the '{extra}' extra: "
            f"install essessey-sync[{extra}].",
            name=missing.name,
        ) from missing
