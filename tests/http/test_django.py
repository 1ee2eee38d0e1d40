"""What is particular to Django, checked by its own test runner in a process of its own."""

import os
import re
import subprocess
import sys

import pytest

from tests.support.corpus import ROOT
from tests.support.site import app_env

pytestmark = pytest.mark.slow


def run(folder, *command, **env):
    env = os.environ | app_env(folder) | env
    command = [sys.executable, "-m", *command]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def run_cases(folder, cases, settings, **env):
    options = "--settings", f"tests.apps.{settings}", "--top-level-directory", "."
    assert "Ran 0 tests" not in run(
        folder, "django", "test", f"tests.http.{cases}", *options, **env
    )


@pytest.mark.parametrize(
    "case", ["InsideTestCase", "Transactions", "Context", "Configuration", "Agents"]
)
def test_djangos_runner_passes(tmp_path, case):
    run_cases(tmp_path, f"django_cases.{case}", "django_settings")


def test_djangos_runner_passes_on_postgres_and_can_drop_its_database(tmp_path, postgres):
    port = str(postgres.port)
    run_cases(tmp_path, "django_postgres_cases", "django_postgres_settings", POSTGRES_PORT=port)


def test_the_manuals_tests_pass_under_pytest_django(tmp_path):
    _, section = (ROOT / "docs" / "testing.md").read_text().split("\n## Django\n")
    tests = tmp_path / "test_manual.py"
    tests.write_text("\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)))
    options = "--ds", "tests.apps.django_settings", "-c", os.devnull, "--rootdir", tmp_path
    assert "2 passed" in run(tmp_path, "pytest", tests, *options, "-p", "no:cacheprovider")
