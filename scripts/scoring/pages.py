"""docs/scoreboard.md."""

import platform
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from scoring.columns import HEADINGS, OUTCOMES, TIMEOUT, Score, outcome_of

NOTICE = "<!-- Written by scripts/scoreboard.py. -->"
MARKS = {"wrong-gradient": "✗", "wrong-output": "≠", "crash": "!"}

SCOREBOARD = """\
# Scoreboard

The bundled cases on each backend. [Faults](faults.md) has what has been shown of the wrong answers and
crashes.

![Verdicts by backend](scoreboard.svg)

{tables}

The cases seek out corners, so these counts are not the chance that a given model trains correctly. They
include the differences that [Faults](faults.md) sets apart as conventions. A case
*does not run* if the engine [says that it lacks something](backends.md#what-the-adapters-do) or raises any
other exception. In lowered mode the gradient formulas are gradcheck's, so a wrong gradient there is a wrong
output of some node of the gradient graph. *Inconclusive* means that an answer differs where the judge cannot
tell, as behind a Dropout whose mask is hidden, or where the standard has two readings.

## Method

- Every backend gets `gradcheck run --quick --timeout {timeout}`: each case once, with static shapes, in
  float32 unless it is about another type, at seed 0. A full run adds float64, symbolic shapes, stored
  weights, frozen inputs and large sizes. It finds more, and converters that need stored weights run more.
- The backends marked * get only the first case of each operator, being slow to compile. For the same reason,
  {excluded} leave out some or all of the training cases.
- Some engines read a model of any opset without a word, so their cases stop at a limit of our choosing:
  {limits}.
- The gradients that ONNX does not define are left out. At second order, an engine that reads ONNX
  differentiates gradcheck's gradient graph, so it can fail for an operator in that graph.
- All run on the CPU ({machine}) at the engine's default settings, but for those in
  [Backends](backends.md#what-the-adapters-do).

```sh
python scripts/scoreboard.py                    # what build/scoreboard lacks, then these pages
python scripts/scoreboard.py tvm:native --redo  # one backend again
```

The reports are ordinary JSON reports, which `gradcheck report` reads.

## By operator

Cases passed, of those tried. ✗ marks a wrong gradient, ≠ a wrong output, ! a crash, and – that none runs.
Lower-case names without a dot are families of graphs with several operators.

{matrices}
"""


def scoreboard(scores: Sequence[Score]) -> str:
    tables, matrices = [], []
    for mode, heading in HEADINGS.items():
        group = [score for score in scores if score.column.mode == mode]
        head = ["Backend", "Version", "Cases", *map(str.capitalize, OUTCOMES.values())]
        tables.append(f"## {heading} (`{mode}`)\n\n{table(head, map(_summary, group))}")
        matrices.append(f"### {heading}\n\n{_matrix(group)}")
    limits = defaultdict(list)
    for column in (score.column for score in scores if score.column.max_opset):
        limits[column.max_opset].append(column.backend)
    text = SCOREBOARD.format(
        tables="\n\n".join(tables),
        matrices="\n\n".join(matrices),
        timeout=TIMEOUT,
        excluded=listed(score.column.backend for score in scores if score.column.exclude),
        limits="; ".join(f"{opset} for {listed(names)}" for opset, names in limits.items()),
        machine=f"{platform.system()}, {platform.machine()}",
    )
    return f"{NOTICE}\n{text}"


def _summary(score: Score) -> list[object]:
    numbers = [len(score.run.records), *(score.counts[outcome] for outcome in OUTCOMES)]
    return [_title(score), score.run.backend.version, *(f"{number:,}" for number in numbers)]


def _matrix(scores: Sequence[Score]) -> str:
    def cell(counts: Counter[str]) -> str:
        if counts["does-not-run"] == counts.total():
            return "–" if counts else ""
        marks = "".join(mark for outcome, mark in MARKS.items() if counts[outcome])
        return f"{counts['pass']}/{counts.total()} {marks}".strip()

    columns = [defaultdict(Counter) for _ in scores]
    for score, column in zip(scores, columns, strict=True):
        for record in score.run.records:
            column[record.op][outcome_of(record)] += 1
    operators = sorted({op for column in columns for op in column}, key=str.casefold)
    return table(
        ["Operator", *map(_title, scores)],
        ([op, *(cell(column[op]) for column in columns)] for op in operators),
    )


def _title(score: Score) -> str:
    return score.column.backend + (r"\*" if score.column.most else "")


def listed(names: Iterable[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
