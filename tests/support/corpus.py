"""Other people's recordings, read in place from beside the checkout."""

import json
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CORPUS = ROOT.parent / "shared" / "corpus"

_ABSENT = [pytest.param(None, marks=pytest.mark.skip(reason=f"no corpus at {CORPUS}"))]


def provider_cases(format="*"):
    """The paths of the recorded bodies, as parameters. A case's folder names its format."""
    return _as_parameters(CORPUS.glob(f"providers/{format}/*.sse"))


def bedrock_cases():
    """The paths of the recorded events, which are JSON lines."""
    return _as_parameters(CORPUS.glob("bedrock/*.jsonl"))


def _as_parameters(paths):
    return [pytest.param(path, id=path.stem) for path in sorted(paths)] or _ABSENT


def expected(case):
    return json.loads(case.with_suffix(".expected.json").read_bytes())


def totals(usage):
    """Return a `Usage` as the corpus counts it."""
    if usage is None:
        return None
    cached = usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    return {"input": usage.input_tokens + cached, "output": usage.output_tokens}


def sse_vectors():
    path = CORPUS / "sse-vectors.json"
    if not path.exists():
        return _ABSENT
    return [pytest.param(vector, id=vector["name"]) for vector in json.loads(path.read_bytes())]
