"""What this process has seen of the store's outages."""

import logging
import math
import time

from essessey_sync.errors import StoreUnavailable

logger = logging.getLogger(__name__)


class Health:
    """Any thread may report. Races only shift a time by a moment, so there is no lock."""

    def __init__(self) -> None:
        self._last_failure = -math.inf
        self._failing_since: dict[str, float] = {}  # By activity: reads can work while writes fail.

    def failed(self, activity: str, error: Exception) -> None:
        if not self._failing_since:
            surprise = None if isinstance(error, StoreUnavailable) else error
            logger.error("The store is failing, and will be retried: %s", error, exc_info=surprise)
        self._last_failure = time.monotonic()
        self._failing_since.setdefault(activity, self._last_failure)

    def worked(self, activity: str) -> None:
        if self._failing_since.pop(activity, None) is not None and not self._failing_since:
            logger.warning("The store works again.")

    def failing_for(self, activity: str) -> float:
        now = time.monotonic()
        return now - self._failing_since.get(activity, now)

    def since_last_failure(self) -> float:
        return time.monotonic() - self._last_failure
