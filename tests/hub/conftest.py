import threading

import pytest


class Stuck:
    """A callback or a sink that does not return until the test is over."""

    def __init__(self):
        self.entered, self.leave, self.calls = threading.Event(), threading.Event(), []

    def __call__(self, *arguments):
        self.calls.append(arguments)
        self.entered.set()
        self.leave.wait(60)


@pytest.fixture
def stuck(make_hub):  # It comes after `make_hub`, so that it lets go before the hubs close.
    stuck = Stuck()
    yield stuck
    stuck.leave.set()
