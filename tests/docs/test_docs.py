"""The manual runs, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from dataclasses import fields

import pytest

import essessey_sync
from essessey_sync.hub.settings import Settings
from tests.support.corpus import ROOT
from tests.support.servers import gunicorn, nats_server
from tests.support.site import APPS, app_env

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
LINK = re.compile(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)")
WITH_EXAMPLES = [name for name, path in PAGES.items() if "```python" in path.read_text()]


@pytest.fixture(scope="module")
def urls(redis, tmp_path_factory):
    env = app_env(tmp_path_factory.mktemp("docs"))
    with nats_server() as nats, gunicorn(APPS["flask"], env=env) as site:
        yield {"URL": f"{site.url}/turn/docs", "NATS_URL": nats.url, "REDIS_URL": redis.url}


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run(page, urls, tmp_path):
    env = os.environ | {"PYTHONPATH": str(ROOT), "URLS": json.dumps(urls)}
    command = [sys.executable, "-m", "tests.docs.run_page", PAGES[page]]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in LINK.findall(PAGES[page].read_text()):
        path = PAGES[page].parent / (target or page)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_every_public_name_and_setting_is_in_the_manual():
    manual = "".join(path.read_text() for path in PAGES.values())
    names = [*essessey_sync.__all__, *(field.name for field in fields(Settings))]
    assert [name for name in names if not re.search(rf"`{name}\b", manual)] == []
