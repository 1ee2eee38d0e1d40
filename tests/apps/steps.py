"""A fake model that a test leads step by step."""

import os
import time

from essessey_sync import TurnCancelled
from tests.apps import scripts

STEP = 40


def stepwise(steps, delay=0.0):
    """Step n waits for the file `<stream id>.<n>`, unless there is a `delay` between numbers."""

    def produce(pub):
        scripts.record("started", pub.stream_id, os.getpid())
        try:
            for step in range(steps):
                while (
                    step and not delay and not scripts.scratch(f"{pub.stream_id}.{step}").exists()
                ):
                    pub.raise_if_cancelled()
                    time.sleep(0.02)
                for number in range(step * STEP, (step + 1) * STEP):
                    pub.text(f"{number} ")
                    time.sleep(delay)
        except TurnCancelled:
            scripts.record("stopped", pub.stream_id)
            raise

    return produce
