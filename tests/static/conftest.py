import secrets

import pytest

from tests.static.pages import site


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("client")


@pytest.fixture(scope="module")
def server(scratch):
    with site(scratch, max_turn_bytes=10_000, heartbeat=0.5) as server:
        yield server


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


@pytest.fixture
def id():
    return secrets.token_hex(8)
