"""Run every `bench_*.py` suite, or those named: `python -m benchmarks codec server`."""

import importlib
import platform
import sys
from pathlib import Path

suites = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*"))
suites.sort(key=lambda suite: suite != "real_job")
if unknown := set(sys.argv[1:]) - set(suites):
    sys.exit(f"No such suite: {', '.join(sorted(unknown))}. Choose from: {', '.join(suites)}.")

print(f"Python {platform.python_version()} on {platform.machine()}")
for suite in sys.argv[1:] or suites:
    print(f"\n## {suite}", flush=True)
    importlib.import_module(f"benchmarks.bench_{suite}").main()
