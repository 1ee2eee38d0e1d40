import os

import pytest

from tests.providers.hosts import Sdks
from tests.providers.loopback import LoopbackHost

# Read as the packages are imported. No test may reach beyond loopback.
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


@pytest.fixture(scope="session")
def shared_sdks():
    return Sdks()


@pytest.fixture
def sdks(shared_sdks):
    yield shared_sdks
    shared_sdks.requests.clear()


@pytest.fixture
def host():
    with LoopbackHost() as host:
        yield host
