"""Other people's recordings, read in place from beside the checkout."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CORPUS = ROOT.parent / "shared" / "corpus"

_ABSENT = [pytest.param(None, marks=pytest.mark.skip(reason=f"no corpus at {CORPUS}"))]


def provider_cases(format="*"):
    """The paths of the recorded bodies, as parameters. A case's folder names its format."""
    paths = sorted(CORPUS.glob(f"providers/{format}/*.sse"))
    return [pytest.param(path, id=path.stem) for path in paths] or _ABSENT


def expected(case):
    return json.loads(case.with_suffix(".expected.json").read_bytes())


def sse_vectors():
    path = CORPUS / "sse-vectors.json"
    if not path.exists():
        return _ABSENT
    return [pytest.param(vector, id=vector["name"]) for vector in json.loads(path.read_bytes())]
