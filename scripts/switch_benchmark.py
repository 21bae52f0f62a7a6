"""Another project's tests with the framework's checker and with our drop-in, side by side in one run.

Usage, in that project's folder: python PATH/scripts/switch_benchmark.py [--calls N] [PYTEST ARGUMENTS...]

Each call goes first to the framework's checker, whose outcome the test sees, and then to the drop-in. So the
drop-in finds the framework's caches warm. The exit status is 1 if a call that passed before no longer does.
"""

import argparse
import random
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

from gradcheck import stand_in
from gradcheck.check.functions import drop_in

# Seconds. The ratio of a shorter call says little.
LONG = 1


@dataclass(frozen=True)
class Run:
    seconds: float
    answer: Any = None
    error: Exception | None = None

    @property
    def passes(self) -> bool:
        return self.error is None and self.answer is not False


@dataclass(frozen=True)
class Pair:
    test: str
    theirs: Run
    ours: Run
    outcome: str
    why: str

    @property
    def ratio(self) -> float:
        return self.ours.seconds / self.theirs.seconds


def timed(check: Callable[[], Any]) -> Run:
    started = time.process_time()
    try:
        answer = check()
    except Exception as error:
        return Run(time.process_time() - started, error=error)
    return Run(time.process_time() - started, answer)


class Pairing:
    def __init__(self, most_calls: int | None) -> None:
        self.pairs: list[Pair] = []
        self._most_calls, self._test, self._calls = most_calls, "", 0

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._test, self._calls = item.nodeid, 0
        random.seed(0), np.random.seed(0)
        if torch := sys.modules.get("torch"):
            torch.manual_seed(0)

    def paired(self, settle: Callable[[drop_in.DropInCall], Any]) -> Callable[[drop_in.DropInCall], Any]:
        def both(call: drop_in.DropInCall) -> Any:
            if drop_in.is_deferring.get():
                return call.peer()
            self._calls += 1
            if self._most_calls and self._calls > self._most_calls:
                return call.passed
            theirs, heard = timed(call.ask_peer), []
            stand_in.listeners.append(lambda *told: heard.append(told))
            ours = timed(lambda: settle(call))
            stand_in.listeners.pop()
            self.pairs.append(Pair(self._test, theirs, ours, *(heard[0] if heard else ("raised", ""))))
            if theirs.error:
                raise theirs.error
            return theirs.answer

        return both


def report(pairs: list[Pair]) -> int:
    broken_before = {pair.test for pair in pairs if not pair.theirs.passes}
    pairs = [pair for pair in pairs if pair.test not in broken_before]
    if not pairs:
        raise SystemExit("No test passes with the framework's checker.")
    lost = [pair for pair in pairs if not pair.ours.passes]
    for pair in lost:
        print(f"\n{pair.test}: {pair.outcome}: {pair.why or repr(pair.ours.error)}")
    tests, outcomes = {pair.test for pair in pairs}, Counter(pair.outcome for pair in pairs)
    before, after = (sum(getattr(pair, side).seconds for pair in pairs) for side in ("theirs", "ours"))
    print(f"\n{len(tests)} tests pass before, and {len(tests - {pair.test for pair in lost})} after")
    print(
        f"{len(pairs)} calls: {', '.join(f'{count} {outcome}' for outcome, count in outcomes.most_common())}"
    )
    median = statistics.median(pair.ratio for pair in pairs)
    print(f"CPU: {after:.1f} s for {before:.1f} s, {after / before:.2f} times; median {median:.1f}")
    long = [pair for pair in pairs if pair.ours.seconds > LONG]
    for pair in sorted(long, key=lambda pair: -pair.ratio)[:3]:
        print(f"over {LONG} s: {pair.ratio:.1f} times, {pair.ours.seconds:.1f} s, {pair.test}")
    return len(lost)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--calls", type=int, help="compare only so many calls of each test")
    options, for_pytest = parser.parse_known_args()
    pairing = Pairing(options.calls)
    drop_in.DropInCall.settle = pairing.paired(drop_in.DropInCall.settle)
    sys.path.insert(0, ".")
    pytest.main(["--gradcheck-replace", *for_pytest], [pairing])
    return int(report(pairing.pairs) > 0)


if __name__ == "__main__":
    raise SystemExit(main())
