"""The judge on work that we did not write: PyTorch's OpInfo database, and JAX's own functions.

Usage: python scripts/framework_benchmark.py torch|jax [--samples N] [--slice N] [--only NAME ...] [--seed N]

Each function is checked in float64 and float32 with its right gradient, with that gradient times 1.01, and
with its largest element 1 % off, beside the framework's own checker. OpInfo needs the package expecttest.
"""

import argparse
import random
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from importlib import import_module

from frameworks import DTYPES, TWINS, Sample

from gradcheck import gradcheck

STATUSES = ("pass", "fail", "inconclusive", "other")
# Seconds.
SLOW = 5


def timed(check: Callable[[], str]) -> tuple[str, float]:
    started = time.perf_counter()
    try:
        outcome = check()
    except Exception as error:
        outcome = f"raised {type(error).__name__}: {error}"
    return outcome, time.perf_counter() - started


def run(samples: Iterable[Sample], faults: dict[str, str], seed: int, peer: bool = True) -> int:
    """Print each verdict that is not as it should be, and the table. Returns the number of bad ones."""
    counts, seconds, slowest, bad, names = defaultdict(Counter), defaultdict(Counter), (0.0, ""), 0, set()
    for sample in samples:
        names.add(sample.name)
        for twin in TWINS if sample.has_gradient else TWINS[:1]:
            fn, row = sample.twin(twin), (sample.dtype, twin)
            ours, spent = timed(lambda: str(gradcheck(fn, sample.args, seed=seed, raise_exception=False)))  # noqa: B023
            status = next((it for it in STATUSES if ours.startswith(it)), "other")
            counts[row][status] += 1
            seconds[row]["ours"] += spent
            slowest = max(slowest, (spent, f"{sample}, {twin}"))
            if peer:
                theirs, taken = timed(lambda: sample.peer(fn))  # noqa: B023
                counts[row]["peer"] += theirs == "pass"
                seconds[row]["peer"] += taken
            listed = (
                twin == "right"
                and status == "fail"
                and faults.get(sample.name, faults.get(f"{sample.name} {sample.dtype}"))
            )
            is_bad = status == "other" or (status == ("fail" if twin == "right" else "pass") and not listed)
            bad += is_bad
            if spent > SLOW:
                print(f"slow: {sample}, {twin}: {spent:.1f} s", flush=True)
            if is_bad or status != ("pass" if twin == "right" else "fail"):
                note = listed or " / ".join(ours.splitlines()[:3])[:300]
                print(f"{'BAD ' * is_bad}{sample}, {twin}: {note}", flush=True)

    print(f"\n{len(names)} functions\n")
    print(
        "| Dtype | Gradient | Checks | "
        + " | ".join(STATUSES)
        + " | The peer passes | Time over the peer's |"
    )
    print("|---|---|" + "--:|" * 7)
    for row in ((dtype, twin) for dtype in DTYPES for twin in TWINS):
        found, ratio = counts[row], seconds[row]["ours"] / (seconds[row]["peer"] or float("nan"))
        cells = [
            *row,
            sum(found[it] for it in STATUSES),
            *(found[it] for it in (*STATUSES, "peer")),
            f"{ratio:.2f}",
        ]
        print("| " + " | ".join(map(str, cells)) + " |")
    print(f"\nslowest check: {slowest[0]:.1f} s, {slowest[1]}\nfalse alarms, misses and exceptions: {bad}")
    return bad


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("framework", choices=["torch", "jax"])
    parser.add_argument("--samples", type=int, default=1, help="for each function")
    parser.add_argument("--slice", type=int, help="only this many functions, chosen by the seed")
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    source = import_module(f"frameworks.{options.framework}_samples")
    names = options.only or source.names()
    if options.slice:
        names = sorted(random.Random(options.seed).sample(names, options.slice))
    samples = (sample for name in names for sample in source.samples(name, options.samples, options.seed))
    return int(run(samples, source.FAULTS, options.seed, not options.no_peer) > 0)


if __name__ == "__main__":
    raise SystemExit(main())
