"""The client as an npm package, with its types."""

import json
import shutil
import subprocess

import pytest

from tests.dialects.node import install
from tests.support.corpus import ROOT
from tests.support.servers import program

pytestmark = pytest.mark.slow

PACKAGE = ROOT / "essessey_sync" / "static" / "essessey"
TYPESCRIPT = ROOT / "tests" / "static" / "typescript"


@pytest.mark.parametrize("source", ["folder", "tarball"])
def test_it_installs_and_its_types_are_strict_and_true(tmp_path, source):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    npm = program("npm"), "--offline", "--no-audit", "--no-fund", "--loglevel=error"
    install(TYPESCRIPT)
    (tmp_path / "package.json").write_text('{"type": "module"}')
    shutil.copy(TYPESCRIPT / "usage.ts", tmp_path)
    package = PACKAGE if source == "folder" else tmp_path / run(*npm, "pack", PACKAGE)
    run(*npm, "install", "--install-links", package)
    options = "--strict", "--module", "nodenext", "--target", "es2022"
    run(TYPESCRIPT / "node_modules" / ".bin" / "tsc", *options, "usage.ts")
    members = json.loads(run(program("node"), "usage.js"))
    assert members["real"] == members["declared"]
