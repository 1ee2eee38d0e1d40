"""Our costs beside our peers', measured in one run. docs/benchmarks.md has the method."""
