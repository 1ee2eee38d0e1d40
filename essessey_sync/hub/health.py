"""When this process last saw the store fail."""

import logging
import math
import time

from essessey_sync.errors import StoreUnavailable

logger = logging.getLogger(__name__)


class Health:
    """Any thread may report. A race only repeats a log line, so there is no lock."""

    def __init__(self, recovery: float) -> None:
        self._recovery = recovery
        self._last_failure = -math.inf

    @property
    def is_steady(self) -> bool:
        """Whether nothing has failed for the whole time of recovery."""
        return time.monotonic() - self._last_failure > self._recovery

    def failed(self, error: Exception) -> None:
        is_news, self._last_failure = self.is_steady, time.monotonic()
        if is_news:
            surprise = None if isinstance(error, StoreUnavailable) else error
            logger.error("The store is failing, and will be retried: %s", error, exc_info=surprise)
