"""A dialect with no server."""

from essessey_sync.dialects import find_dialect
from essessey_sync.dialects.sources import translated
from essessey_sync.dialects.translation import Form


def translate(events, dialect):
    """Return what a live reader of these events gets. `dialect` is a name or an object."""
    return list(translated(iter(events), Form(find_dialect(dialect))))
