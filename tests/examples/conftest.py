import pytest
from playwright.sync_api import expect

from tests.support.servers import chromium

expect.set_options(timeout=30_000)


# Not for the session: Playwright's event loop would stay running under other modules' tests.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A new visitor's tab. A script error in any of that visitor's tabs fails the test."""
    errors = []
    with browser.new_context() as context:
        context.on("weberror", lambda failure: errors.append(failure.error))
        yield context.new_page()
    assert not errors
