"""Timing and reporting that every suite shares."""

import gc
import random
import time

_PROSE = (
    "the of and to in is that for it as with was on be by at this have from or one had not but "
    'what all were when we there can an your which their said if do will each about "quoted" '
    "streaming answer model token function return naïve café 東京 🙂 line\n"
)
WORDS = _PROSE.split(" ")


def tokens(count, seed=0):
    """Token-sized deltas, a few of them with quotes, line breaks or non-ASCII text."""
    choose = random.Random(seed).choice
    return [" " + choose(WORDS) for _ in range(count)]


def cpu_costs(contenders, units, rounds=7):
    """Return each function's least CPU time, in µs per unit, over interleaved rounds."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(rounds):
        for name, work in contenders.items():
            gc.collect()
            start = time.process_time()
            work()
            best[name] = min(best[name], (time.process_time() - start) / units * 1e6)
    return best


def cpu_seconds(process):
    """Return another process's CPU time, from Linux's clock for it. `/proc` counts in ticks."""
    return time.clock_gettime((~process.pid << 3) | 2)


def percentile(values, percent):
    return sorted(values)[int(len(values) * percent / 100)]


def table(header, rows):
    """Print Markdown."""
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)


def report(work, costs, unit="µs"):
    """Print costs. The first is ours, and each is also shown as a multiple of it."""
    ours = next(iter(costs.values()))
    ratios = {name: f"{cost / ours:.1f}x" if ours else "" for name, cost in costs.items()}
    table([work, unit, "ratio"], [[name, f"{costs[name]:.2f}", ratios[name]] for name in costs])
