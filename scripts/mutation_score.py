"""Break the gradient rules in many small ways, and count how many breaks the bundled cases catch.

    python scripts/mutation_score.py [MODULE ...] [--op OP]... [--resume] [--recheck]

docs/mutation.md gives the method and the figures. The limits on time and memory need a POSIX system.
"""

import argparse
import gc
import hashlib
import json
import pkgutil
import resource
import signal
import sys
import time
import tomllib
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx
from mutants import Mutant, Source, applied

import gradcheck.rules
from gradcheck.autodiff import gradient_graph
from gradcheck.backends import open_backend
from gradcheck.catalog import STATIC, Case, bundled_cases, case_id, installed_opset
from gradcheck.check import ModelSubject, examine
from gradcheck.rules import cost
from gradcheck.suite.checks import CaseCheck

EQUIVALENT = Path(__file__).with_name("equivalent_mutants.toml")
JOURNAL = Path(__file__).parents[1] / "build" / "mutants.jsonl"
NOT_RULES = {"context", "cost", "registry"}
TARGET = 0.99

# The slowest bundled case takes a fraction of this, so only a mutant that runs away meets these limits.
CPU_SECONDS, MEMORY_BYTES = 5.0, 4 << 30

CAUGHT = ("wrong value", "wrong shape or type", "exception", "inconclusive")
SURVIVED = ("same values", "same graphs", "not executed")


class Runaway(BaseException):
    """Not an Exception, so that nothing on the way out mistakes it for a verdict."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise Runaway

    previous = signal.signal(signal.SIGPROF, expire)
    signal.setitimer(signal.ITIMER_PROF, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


# Thresholds at which the rules take their formulas for large and for huge tensors on small cases too.
AS_IT_IS, ALL_LARGE = {"LARGE": cost.LARGE}, {"LARGE": 0}
ALL_HUGE = ALL_LARGE | {"WORTH_A_BRANCH": 0, "MANY_ELEMENTS": 0, "LONG_ROW": 1}


class Probe:
    """One case at one dtype and pose, with the lines of the rules that it executes."""

    engine = open_backend("precise")

    def __init__(
        self, check: CaseCheck, dtype: str, pose: str, paths: set[str], sizes: dict[str, int]
    ) -> None:
        self.id, self.sizing = case_id(check.case, dtype, pose), partial(patch.multiple, cost, **sizes)
        self.problem, self.order = check.problem, check.case.order
        self.model, self.wrt = check.model(pose), list(check.case.scored(pose))
        with traced(paths) as self.lines:
            self.original = self.fingerprint()

    def graph(self) -> onnx.ModelProto:
        """The gradient graph that the rules now build, to the case's order."""
        graph = gradient_graph(self.model, self.wrt, self.problem.of)
        if self.order == 1:
            return graph.model
        wrt = [*(x for x in self.wrt if x not in self.problem.computed), *graph.cotangents.values()]
        return gradient_graph(graph.model, wrt, [*self.problem.of, *graph.gradients.values()]).model

    def fingerprint(self) -> bytes:
        with self.sizing():
            return hashlib.sha256(self.graph().SerializeToString()).digest()

    def verdict(self) -> str | None:
        """How the case turns a run red, if it does. An invalid graph raises."""
        with self.sizing():
            result = self._examine()
            if result:  # `precise` runs some graphs that a runtime would refuse to load.
                onnx.checker.check_model(self.graph(), full_check=True)
        if result.status == "fail":
            wrong = result.reason in ("wrong-value", "imprecise", "nan")
            return "wrong value" if wrong else "wrong shape or type"
        return {"error": "exception", "inconclusive": "inconclusive"}.get(result.status)

    @cached_property
    def is_sound(self) -> bool:
        """Whether the case passes with the rules as they are. This also fills the oracle's caches."""
        if outcome := attempt([], self.verdict):
            print(f"left out: {self.id} gives {outcome} without a mutant", file=sys.stderr)
        return not outcome

    def _examine(self) -> Any:
        self.problem._second.clear()  # The rules build the second order's problem.
        return examine(
            ModelSubject(self.problem, self.engine, self.model, self.wrt, locate=False), self.order
        )


@contextmanager
def traced(paths: set[str]) -> Iterator[set[tuple[str, int]]]:
    lines = set()

    def record(frame: Any, *_: object) -> Any:
        lines.add((frame.f_code.co_filename, frame.f_lineno))
        return record

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: record if frame.f_code.co_filename in paths else None)
    try:
        yield lines
    finally:
        sys.settrace(previous)


def probes(cases: Iterable[Case], paths: set[str]) -> Iterator[Probe]:
    """Every pose in float64, where the judge is sharpest, and the static one in float32."""
    for case in cases:
        dtypes = [dtype for dtype in ("float64", "float32") if dtype in case.dtypes] or case.dtypes[:1]
        if case.opset > installed_opset():
            continue
        for dtype in dtypes:
            try:
                check = CaseCheck(case, dtype, 0)
                poses = case.poses() if dtype == dtypes[0] else (STATIC,)
                for sizes in (AS_IT_IS, ALL_HUGE if dtype == dtypes[0] else ALL_LARGE):
                    yield from [Probe(check, dtype, pose, paths, sizes) for pose in poses]
            except ValueError as error:
                print(f"left out: {case_id(case, dtype)}: {error}", file=sys.stderr)


@dataclass(frozen=True)
class Fate:
    outcome: str
    case: str = ""


class Hunt:
    """Runs each mutant against the cases that execute its line, until one catches it."""

    def __init__(self, cases: Iterable[Case], paths: set[str]) -> None:
        self.by_line: dict[tuple[str, int], list[Probe]] = defaultdict(list)
        self.priority: dict[Probe, int] = {}
        self.catches = 0
        alike = Counter[frozenset[tuple[str, int]]]()
        for probe in probes(cases, paths):
            # One case of each path through the rules goes before a second of any.
            self.priority[probe] = alike[path := frozenset(probe.lines)]
            alike[path] += 1
            for line in probe.lines:
                self.by_line[line].append(probe)

    def run(self, mutant: Mutant) -> Fate:
        reached = dict.fromkeys(probe for line in mutant.lines for probe in self.by_line[mutant.path, line])
        swaps, fate = mutant.swaps(), Fate("same graphs" if reached else "not executed")
        for probe in sorted(reached, key=self.priority.__getitem__):
            changed = attempt(swaps, lambda probe=probe: probe.fingerprint() != probe.original)
            if not changed or not probe.is_sound:
                continue
            caught = changed if changed in CAUGHT else attempt(swaps, probe.verdict)
            if caught and caught != "inconclusive":
                self.catches += 1
                self.priority[probe] = -self.catches  # It is likely to catch the next mutant too.
                return Fate(caught, probe.id)
            if fate.outcome != "inconclusive":  # That counts only if no case does better.
                fate = Fate(caught, probe.id) if caught else Fate("same values")
        return fate


def attempt(swaps: Any, action: Any) -> Any:
    try:
        with applied(swaps), time_limit(CPU_SECONDS), warnings.catch_warnings(action="ignore"):
            return action()
    except (Exception, Runaway):
        return "exception"


def explained(table: str) -> set[str]:
    entries = tomllib.loads(EQUIVALENT.read_text(encoding="utf-8")).get(table, [])
    return {name for entry in entries if entry["why"] for name in entry["mutants"]}


def report(mutants: Sequence[Mutant], fates: dict[str, Fate], modules: Sequence[str]) -> bool:
    """Print the survivors and the table. Returns whether the target is met and the list is true."""
    equivalent = explained("equivalent")
    listed = {name for name in equivalent | explained("uncaught") if name.partition(".")[0] in modules}
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    for mutant in mutants:
        outcome = fates[mutant.name].outcome
        if outcome in SURVIVED and mutant.name not in listed:
            print(f"survived ({outcome}, line {mutant.lines.start}) {mutant.name}")
        column = outcome if outcome in CAUGHT else "equivalent" if mutant.name in equivalent else "survived"
        rows[mutant.kind].update(["mutants", column])
    untrue = sorted(name for name in listed if name not in fates or fates[name].outcome in CAUGHT)
    for name in untrue:
        truth = f"caught by {fates[name].case}" if name in fates else "gone"
        print(f"listed as a survivor, but {truth}: {name}")
    total = sum(rows.values(), Counter[str]())
    columns = ("mutants", *CAUGHT, "equivalent", "survived")
    print("\n| Fault |", " | ".join(map(str.capitalize, columns)), "|\n|---|" + "--:|" * len(columns))
    for kind, counts in (*sorted(rows.items()), ("all", total)):
        print(f"| {kind} |", " | ".join(str(counts[column]) for column in columns), "|")
    caught, real = sum(total[column] for column in CAUGHT), total["mutants"] - total["equivalent"]
    print(
        f"\n{caught} of {real} caught ({caught / max(real, 1):.2%}) in {time.process_time():.0f} CPU-seconds."
    )
    return caught >= TARGET * real and not untrue


def main() -> int:
    found = pkgutil.walk_packages(gradcheck.rules.__path__, "gradcheck.rules.")
    full_names = {module.name.rpartition(".")[2]: module.name for module in found if not module.ispkg}
    known = sorted(full_names.keys() - NOT_RULES)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("modules", nargs="*", metavar="MODULE", help="of gradcheck/rules; by default all")
    parser.add_argument("--op", action="append", help="use only this operator's cases")
    parser.add_argument(
        "--resume", action="store_true", help="skip the mutants that the journal has as caught"
    )
    parser.add_argument("--recheck", action="store_true", help="run the mutants listed as equivalent too")
    parser.add_argument("--journal", type=Path, default=JOURNAL, help="where each mutant's fate is written")
    options = parser.parse_args()
    modules = options.modules or known
    if unknown := set(modules) - set(known):
        parser.error(f"there is no module {min(unknown)}; choose from {', '.join(known)}")
    if unknown := set(options.op or ()) - {case.op for case in bundled_cases()}:
        parser.error(f"there are no cases for {min(unknown)}")

    sources = [Source(import_module(full_names[name])) for name in modules]
    mutants = [mutant for source in sources for mutant in source.mutants()]
    fates = {}
    if options.resume and options.journal.exists():
        complete_lines = options.journal.read_text(encoding="utf-8").split("\n")[:-1]
        journal = {name: Fate(*rest) for name, *rest in map(json.loads, complete_lines)}
        fates = {m.name: fate for m in mutants if (fate := journal.get(m.name)) and fate.outcome in CAUGHT}
    if not options.recheck:
        equivalent = explained("equivalent")
        fates = {m.name: Fate("not run") for m in mutants if m.name in equivalent} | fates
    cases = [case for case in bundled_cases() if not options.op or case.op in options.op]
    hunt = Hunt(cases, {source.path for source in sources})
    gc.freeze()
    print(f"{len(mutants)} mutants, {len(hunt.priority)} poses, {time.process_time():.0f} s", file=sys.stderr)
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))
    options.journal.parent.mkdir(parents=True, exist_ok=True)
    with options.journal.open("a" if options.resume else "w", buffering=1, encoding="utf-8") as file:
        for mutant in mutants:
            if mutant.name not in fates:
                fates[mutant.name] = fate = hunt.run(mutant)
                file.write(json.dumps([mutant.name, fate.outcome, fate.case]) + "\n")
    return 0 if report(mutants, fates, modules) else 1


if __name__ == "__main__":
    sys.exit(main())
