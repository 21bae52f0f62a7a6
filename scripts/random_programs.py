"""The judge's verdicts on random programs, whose true gradients come from mpmath.

Usage: python scripts/random_programs.py [--start N] [--count N] [--jobs N] [--form FORM]... [--only SEED...]

No right gradient may be accused, no wrong twin may pass with its fault counted as judged, and no idle change
may turn a pass into a fail. It prints each verdict that breaks one of these, and then exits with status 1.
A program whose engine is itself far off is set apart, and the judge is not asked about it.
"""

import argparse
import os
import sys
import textwrap
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from programs.drawing import LARGE
from programs.forms import FORMS
from programs.properties import Trial, Verdict, drawn, tried

from gradcheck.backends.loading import switch_off_telemetry


def quietly_tried(trial: Trial) -> Trial:
    with warnings.catch_warnings(action="ignore"):
        return tried(trial)


def all_tried(trials: Iterator[Trial], jobs: int) -> Iterator[Trial]:
    if jobs == 1:
        yield from map(quietly_tried, trials)
    else:
        with ProcessPoolExecutor(jobs) as pool:
            yield from pool.map(quietly_tried, trials, chunksize=25)


def coarsest(trial: Trial) -> str:
    return trial.program.coarsest("x0").name


def heading(trial: Trial) -> str:
    return f"seed {trial.seed}: {trial.kind}, {trial.form}, {coarsest(trial)}"


def described(verdict: Verdict) -> str:
    result = verdict.result
    question = f"{verdict.question} ({verdict.detail})" if verdict.detail else verdict.question
    counts = f"{result.judged} judged, {result.unjudged} unjudged"
    return f"{'WRONG ' if verdict.is_wrong else ''}{question}, {counts}: {result}"


def table(trials: Sequence[Trial]) -> str:
    groups = defaultdict(list)
    for trial in trials:
        size = "large" if trial.program.inputs["x0"].shape == LARGE else "small"
        for group in enumerate([trial.form, trial.kind, coarsest(trial), size, "all"]):
            groups[group].append(trial)
    lines = [
        "| | Programs | Set apart | Right | Inconclusive | Twins | Caught | Changes | Wrong verdicts |",
        "|---|--:|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for (_, label), members in sorted(groups.items()):
        verdicts = [verdict for trial in members for verdict in trial.verdicts]
        asked = Counter(verdict.question for verdict in verdicts)
        statuses = Counter((verdict.question, verdict.result.status) for verdict in verdicts)
        cells = [
            label,
            len(members),
            len(members) - asked["right"],
            asked["right"],
            f"{statuses['right', 'inconclusive'] / max(1, asked['right']):.1%}",
            asked["twin"],
            statuses["twin", "fail"],
            len(verdicts) - asked["right"] - asked["twin"],
            sum(verdict.is_wrong for verdict in verdicts),
        ]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    flaws = Counter(trial.flaw for trial in trials if trial.flaw)
    notes = [f"Set apart, {flaw}: {count}" for flaw, count in flaws.most_common()]
    notes.append(
        f"Solvers that are `imprecise` without an rtol: {sum(trial.needed_rtol for trial in trials)}"
    )
    return "\n".join([*lines, "", *notes])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--form", action="append", choices=FORMS, help="skip the programs of other forms")
    parser.add_argument("--only", type=int, nargs="+", metavar="SEED", help="print these, with every verdict")
    parser.add_argument("--inconclusive", action="store_true", help="print inconclusive right gradients too")
    arguments = parser.parse_args()
    switch_off_telemetry()
    os.environ["JAX_ENABLE_X64"] = "1"
    seeds = arguments.only or range(arguments.start, arguments.start + arguments.count)
    chosen = (trial for trial in map(drawn, seeds) if trial.form in (arguments.form or FORMS))
    trials = []
    for trial in all_tried(chosen, arguments.jobs):
        trials.append(trial)
        if arguments.only:
            lines = [
                trial.program,
                *map(described, trial.verdicts),
                trial.flaw and f"set apart: {trial.flaw}",
            ]
            print(heading(trial), textwrap.indent("\n".join(map(str, filter(None, lines))), "    "), sep="\n")
            continue
        for verdict in trial.verdicts:
            is_open = (verdict.question, verdict.result.status) == ("right", "inconclusive")
            if verdict.is_wrong or (is_open and arguments.inconclusive):
                print(f"{heading(trial)}: {described(verdict).splitlines()[0]}", flush=True)
    if not arguments.only:
        print(f"\n{table(trials)}")
    return int(any(verdict.is_wrong for trial in trials for verdict in trial.verdicts))


if __name__ == "__main__":
    sys.exit(main())
