"""Check each model in a folder with its right gradient, with that gradient scaled, and with it negated.

The right gradient is ours, on onnxruntime. The exit status is 1 if it is accused, if a wrong one passes, or
if a check crashes or hangs.

Usage: python scripts/check_models.py FOLDER [--jobs N] [--timeout SECONDS] [--seed N]
"""

import argparse
import multiprocessing
import signal
import warnings
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradcheck import CutGradientWarning, InputError, gradcheck
from gradcheck.backends import RuntimeValue, open_backend
from gradcheck.check.containers import leaves

# The least faults that a pass promises to rule out: see docs/verdicts.md.
FAULT, FAULT_IN_16_BITS = 0.01, 0.25
GRADIENTS = ("right", "scaled", "flipped")
# Beside the verdicts: `refused` is an InputError, `zero` a gradient that no factor makes wrong, and `broken`
# any other exception, a crash or a hang.
STATUSES = ("pass", "fail", "error", "inconclusive", "unsupported", "refused", "zero", "broken")


class Outcome(NamedTuple):
    gradient: str
    status: str
    message: str = ""

    @property
    def expected(self) -> bool:
        return self.status in (("pass",) if self.gradient == "right" else ("fail", "zero"))

    @property
    def false(self) -> bool:
        """Whether this is a false claim, and not just the lack of one."""
        return self.status in (
            ("fail", "error", "broken") if self.gradient == "right" else ("pass", "broken")
        )


class Spoilt:
    """A backend that gives our gradients on onnxruntime, scaled or flipped."""

    def __init__(self, how: str) -> None:
        self.how, self.engine = how, open_backend("onnxruntime", "lowered")
        self.all_zero: bool | None = None
        """Of the first gradients that were asked for, which are those of the whole model."""

    def vjp(self, model: Any, inputs: Any, cotangents: Any, wrt: Any) -> tuple[Any, Any]:
        outputs, gradients = self.engine.vjp(model, inputs, cotangents, wrt)
        if self.all_zero is None:
            self.all_zero = not any(g.any() for g in leaves(gradients).values())
        narrow = any(g.dtype.itemsize == 2 for g in leaves(gradients).values()) or any(
            g.dtype.itemsize == 2 for g in leaves(cotangents).values()
        )
        factor = -1 if self.how == "flipped" else 1 + (FAULT_IN_16_BITS if narrow else FAULT)
        return outputs, {name: _times(g, factor) for name, g in gradients.items()}


def _times(value: RuntimeValue, factor: float) -> RuntimeValue:
    if isinstance(value, list):
        return [_times(item, factor) for item in value]
    return np.asarray(value * factor, value.dtype)


def check(path: Path, gradient: str, seed: int) -> Outcome:
    backend = "onnxruntime" if gradient == "right" else Spoilt(gradient)
    try:
        result = gradcheck(path, backend=backend, seed=seed, raise_exception=False)
    except InputError as error:
        return Outcome(gradient, "refused", str(error))
    except Exception as error:
        return Outcome(gradient, "broken", f"{type(error).__name__}: {error}")
    if isinstance(backend, Spoilt) and backend.all_zero:
        return Outcome(gradient, "zero")
    return Outcome(gradient, result.status, result.message)


def _work(path: Path, seed: int, timeout: int, sender: Connection) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # This ends the process even inside native code.
    warnings.simplefilter("ignore", CutGradientWarning)  # The verdict's message has it.
    refused = None
    for gradient in GRADIENTS:
        signal.alarm(timeout)
        outcome = refused._replace(gradient=gradient) if refused else check(path, gradient, seed)
        refused = outcome if outcome.status == "refused" else None  # No gradient, so no wrong twin.
        sender.send(outcome)


def check_all(paths: list[Path], jobs: int, timeout: int, seed: int) -> Iterator[tuple[Path, list[Outcome]]]:
    """The outcomes of each model, from a process of its own, up to the first that ends the process."""
    context, waiting = multiprocessing.get_context("fork"), paths[::-1]
    running: dict[Any, tuple[Path, Any, list[Outcome]]] = {}
    while waiting or running:
        while waiting and len(running) < jobs:
            path, (receiver, sender) = waiting.pop(), context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(path, seed, timeout, sender), daemon=True)
            process.start()
            sender.close()
            running[receiver] = path, process, []
        for receiver in wait(running):
            path, process, outcomes = running[receiver]
            try:
                outcomes.append(receiver.recv())
            except EOFError:
                del running[receiver]
                process.join()
                if len(outcomes) < len(GRADIENTS):
                    hung = process.exitcode == -signal.SIGALRM
                    why = f"no verdict in {timeout} s" if hung else f"crashed with status {process.exitcode}"
                    outcomes.append(Outcome(GRADIENTS[len(outcomes)], "broken", why))
                yield path, outcomes


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="searched at any depth for .onnx and .onnxtxt files")
    parser.add_argument("--jobs", type=int, default=1, help="models to check at a time")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for one check")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if min(options.jobs, options.timeout) < 1:
        parser.error("--jobs and --timeout must be at least 1")
    paths = sorted(path for path in options.folder.rglob("*") if path.suffix in (".onnx", ".onnxtxt"))
    if not paths:
        parser.error(f"there are no models in {options.folder}")
    import onnxruntime  # noqa: F401 - loaded once, for all the processes

    counts: Counter[tuple[str, str]] = Counter()
    false = 0
    for path, outcomes in check_all(paths, options.jobs, options.timeout, options.seed):
        counts.update((outcome.gradient, outcome.status) for outcome in outcomes)
        false += sum(outcome.false for outcome in outcomes)
        for shown in outcomes:
            # A wrong gradient that shares the right one's lack of a verdict is no news.
            if shown.false or not (
                shown.expected or (shown is not outcomes[0] and shown.status == outcomes[0].status)
            ):
                why = shown.message.partition("\n")[0]
                print(
                    f"{path.relative_to(options.folder)}: {shown.gradient}: {shown.status}: {why}", flush=True
                )
    print(f"\n| Gradient | {' | '.join(STATUSES)} |\n|---|{'--:|' * len(STATUSES)}")
    for gradient in GRADIENTS:
        print(f"| {gradient} | {' | '.join(str(counts[gradient, status]) for status in STATUSES)} |")
    print(f"\nmodels: {len(paths)}; false alarms, misses and broken checks: {false}")
    return int(false > 0)


if __name__ == "__main__":
    raise SystemExit(main())
