"""The judge on work that we did not write: PyTorch's OpInfo database, and JAX's own functions.

Usage: python scripts/framework_benchmark.py torch|jax [--samples N] [--slice N] [--only NAME ...] [--seed N]

Each function is checked in float64 and float32 with its right gradient, with that gradient times 1.01, and
with its largest element 1 % off, after the framework's own checker. OpInfo needs the package expecttest.
"""

import argparse
import gc
import random
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from importlib import import_module

from frameworks import DTYPES, TWINS, Sample

from gradcheck import gradcheck
from gradcheck.check.functions.drop_in import is_deferring
from gradcheck.stand_in import replacing

STATUSES = ("pass", "fail", "inconclusive", "other")
# Seconds.
SLOW, LONG = 5, 1


def timed(check: Callable[[], str]) -> tuple[str, float]:
    started = time.process_time()
    try:
        outcome = check()
    except Exception as error:
        outcome = f"raised {type(error).__name__}: {error}"
    return outcome, time.process_time() - started


def with_gradcheck(seed: int, sample: Sample, fn: Callable[..., object]) -> str:
    return str(gradcheck(fn, sample.args, seed=seed, raise_exception=False))


def with_drop_in(sample: Sample, fn: Callable[..., object]) -> str:
    """The very call that the peer gets. Outside this, the replaced checkers pass each call on to theirs."""
    token = is_deferring.set(False)
    try:
        return sample.peer(fn)
    finally:
        is_deferring.reset(token)


def run(
    samples: Iterable[Sample], known: dict[str, str], check: Callable[..., str], peer: bool, twins: bool
) -> int:
    """Print each verdict that is not as it should be, and the table. Returns the number of bad ones."""
    counts, seconds, slowest, bad, names = defaultdict(Counter), defaultdict(Counter), (0.0, ""), 0, set()
    worst = (0.0, "none")
    for sample in samples:
        names.add(sample.name)
        for twin in TWINS if sample.has_gradient and twins else TWINS[:1]:
            fn, row = sample.twin(twin), (sample.dtype, twin)
            theirs, taken = timed(partial(sample.peer, fn)) if peer else ("", 0.0)
            ours, spent = timed(partial(check, sample, fn))
            status = next((status for status in STATUSES if ours.startswith(status)), "other")
            counts[row].update({status: 1, "peer": theirs == "pass"})
            seconds[row].update(ours=spent, peer=taken)
            slowest = max(slowest, (spent, f"{sample}, {twin}"))
            if theirs == "pass" and twin == "right":
                seconds[sample.dtype].update(ours=spent, peer=taken)
                worst = max(worst, (spent / taken, str(sample))) if spent > LONG else worst
            listed = (
                twin == "right"
                and status == "fail"
                and known.get(sample.name, known.get(f"{sample.name} {sample.dtype}"))
            )
            is_wrong = status == ("fail" if twin == "right" else "pass") and not listed
            # A drop-in may leave a call to its peer.
            is_bad = status == "other" or (is_wrong and not (check is with_drop_in and theirs == status))
            bad += is_bad
            if spent > SLOW:
                print(f"slow: {sample}, {twin}: {spent:.1f} s", flush=True)
            if is_bad or status != ("pass" if twin == "right" else "fail"):
                note = listed or " / ".join(ours.splitlines()[:3])[:300]
                print(f"{'BAD ' if is_bad else ''}{sample}, {twin}: {note}", flush=True)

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
            sum(found[status] for status in STATUSES),
            *(found[status] for status in (*STATUSES, "peer")),
            f"{ratio:.2f}",
        ]
        print("| " + " | ".join(map(str, cells)) + " |")
    if peer:
        ratios = (f"{seconds[dtype]['ours'] / seconds[dtype]['peer']:.2f} in {dtype}" for dtype in DTYPES)
        print(f"\nright gradients that the peer passes, time over its time: {', '.join(ratios)}")
        print(f"the worst of those that take over {LONG} s: {worst[0]:.0f}, {worst[1]}")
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
    parser.add_argument("--no-twins", action="store_true", help="check only the right gradients")
    parser.add_argument("--drop-in", action="store_true", help="in place of gradcheck()")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    source = import_module(f"frameworks.{options.framework}_samples")
    import_module(f"gradcheck.{options.framework}")
    gc.freeze()  # Or some check would pay for a collection of all that the framework has loaded.
    names = options.only or source.names()
    if options.slice:
        names = sorted(random.Random(options.seed).sample(names, options.slice))
    samples = (sample for name in names for sample in source.samples(name, options.samples, options.seed))
    with replacing(lambda outcome, why: None) if options.drop_in else nullcontext():
        is_deferring.set(options.drop_in)
        check = with_drop_in if options.drop_in else partial(with_gradcheck, options.seed)
        known = source.FAULTS | source.CONVENTIONS
        return int(run(samples, known, check, not options.no_peer, not options.no_twins) > 0)


if __name__ == "__main__":
    raise SystemExit(main())
