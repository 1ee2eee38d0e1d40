"""What is particular to Django, checked by its own test runner in a process of its own."""

import os
import subprocess
import sys

import pytest

from tests.support.corpus import ROOT
from tests.support.site import app_env


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["InsideTestCase", "Transactions", "Context", "Configuration", "Agents"]
)
def test_djangos_runner_passes(tmp_path, case):
    command = [sys.executable, "-m", "django", "test", f"tests.http.django_cases.{case}"]
    command += ["--settings", "tests.apps.django_settings", "--top-level-directory", "."]
    env = os.environ | app_env(tmp_path)
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    assert "Ran 0 tests" not in done.stderr
