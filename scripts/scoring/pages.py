"""docs/scoreboard.md and docs/faults.md."""

import platform
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from gradcheck.report.text import printable
from gradcheck.suite.causes.symptoms import headline, signature
from gradcheck.suite.causes.titles import shortened
from scoring.columns import HEADINGS, OUTCOMES, TIMEOUT, Score, outcome_of
from scoring.faults import Fault

NOTICE = "<!-- Written by scripts/scoreboard.py. -->"
MARKS = {"wrong-gradient": "✗", "wrong-output": "≠", "crash": "!"}
SECTIONS = {"wrong-gradient": "Wrong gradients", "wrong-output": "Wrong outputs", "crash": "Crashes"}
MOST_REFUSALS = 3
"""Messages for each backend. Its JSON report has all of them."""

SCOREBOARD = """\
# Scoreboard

The bundled cases on each backend. [Faults](faults.md) has what has been shown of the wrong answers and
crashes.

![Verdicts by backend](scoreboard.svg)

{tables}

The cases seek out corners, so these counts are not the chance that a given model trains correctly. A case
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
- Native mode leaves out the gradients that ONNX does not define. Its second-order cases have the engine
  differentiate gradcheck's gradient graph, so they can fail for an operator in that graph.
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

FAULTS = """\
# Faults found in backends

A fault is a wrong gradient, a wrong output or a crash on the [scoreboard](scoreboard.md). Each entry was
measured, and none is a diagnosis of the engine's code.

1. A backend's failures are [grouped by what they need](causes.md), and one of each group is reduced. An entry
   claims that case alone. *Goes away without* is what the reduction could not remove; meeting the fault may
   take more of the case than that. The group's other cases are only counted, against all of their operators'
   cases that the engine runs.
2. The expected values are the oracle's, and the error is more than a loss of precision. An engine that
   we did not write, onnxruntime or onnx.reference and never the accused, gets the reduced case right. For a
   gradient, it runs gradcheck's gradient graph.
3. A script that needs no gradcheck has been run, and got the wrong value or died of a signal. It calls the
   engine through a copy of our adapter. The entry's command writes that script, from a clone with the
   variables of [Backends](backends.md#another-interpreter).

A group that misses a step is [not shown](#not-shown), and is no accusation. An exception is no fault: the
case [does not run](#does-not-run). A gradient below is that of the outputs times a random cotangent.

{summary}

{sections}

## Does not run

The engine's own words, for its {most} most frequent kinds of refusal or exception. Where an adapter finds
that the engine cannot be given a case, the words are the adapter's.

{refusals}

## Not shown

{doubts}
"""


def scoreboard(scores: Sequence[Score]) -> str:
    tables, matrices = [], []
    for mode, heading in HEADINGS.items():
        group = [score for score in scores if score.column.mode == mode]
        head = ["Backend", "Version", "Cases", *map(str.capitalize, OUTCOMES.values())]
        tables.append(f"## {heading} (`{mode}`)\n\n{_table(head, map(_summary, group))}")
        matrices.append(f"### {heading}\n\n{_matrix(group)}")
    limits = defaultdict(list)
    for column in (score.column for score in scores if score.column.max_opset):
        limits[column.max_opset].append(column.backend)
    text = SCOREBOARD.format(
        tables="\n\n".join(tables),
        matrices="\n\n".join(matrices),
        timeout=TIMEOUT,
        excluded=_names(score.column.backend for score in scores if score.column.exclude),
        limits="; ".join(f"{opset} for {_names(names)}" for opset, names in limits.items()),
        machine=f"{platform.system()}, {platform.machine()}",
    )
    return f"{NOTICE}\n{text}"


def faults(scores: Sequence[Score]) -> str:
    shown = [
        {kind: [it for it in s.faults if it.kind == kind and not it.doubt] for kind in SECTIONS}
        for s in scores
    ]
    counts = (
        [_engine(score), *map(len, found.values()), sum(bool(it.doubt) for it in score.faults)]
        for score, found in zip(scores, shown, strict=True)
    )
    sections = []
    for kind, heading in SECTIONS.items():
        sections.append(f"## {heading}")
        for score, found in zip(scores, shown, strict=True):
            rows = [_fault(score, fault) for fault in sorted(found[kind], key=lambda it: -len(it.ids))]
            head = ["Operator", "Goes away without", "Cases", "Reduced case", "What happens", "Reproducer"]
            sections += [f"### {_engine(score)}: {heading.lower()}", _table(head, rows)] if rows else []
    doubts = (
        [_engine(s), _code(it.example), len(it.ids), it.doubt] for s in scores for it in s.faults if it.doubt
    )
    refusals = (row for score in scores for row in _refusals(score))
    text = FAULTS.format(
        summary=_table(["Backend", *SECTIONS.values(), "Groups not shown"], counts),
        sections="\n\n".join(sections),
        most=MOST_REFUSALS,
        refusals=_table(["Backend", "Cases", "For example", "Its words"], refusals),
        doubts=_table(["Backend", "Example", "Cases", "Why"], doubts),
    )
    return f"{NOTICE}\n{text}"


def _fault(score: Score, fault: Fault) -> list[object]:
    command = f"gradcheck reduce {shlex.quote(fault.example)} {score.column.flags}"
    case = "<br>".join(map(_code, filter(str.strip, fault.case.splitlines())))
    needs = re.sub(r"[|*<\[]", r"\\\g<0>", "; ".join(fault.needs))
    operators = {it.op for it in score.run.records if it.id in fault.ids}
    tried = sum(it.op in operators and outcome_of(it) != "does-not-run" for it in score.run.records)
    share = f"{len(fault.ids)} of {tried}"
    return [" + ".join(fault.operators), needs, share, case, _code(fault.finding), _code(command)]


def _refusals(score: Score) -> Iterable[list[object]]:
    kinds = defaultdict(list)
    for record in score.run.records:
        if outcome_of(record) == "does-not-run":
            kinds[signature(headline(record.result))].append(record)
    for first, *others in sorted(kinds.values(), key=len, reverse=True)[:MOST_REFUSALS]:
        words = re.sub(r"(?<![\w.])/(?:[\w.+-]+/)+", "", headline(first.result))  # Folders are the machine's.
        yield [_engine(score), 1 + len(others), _code(first.id), _code(shortened(words))]


def _code(text: str) -> str:
    """Any text as a span of code in a table's cell."""
    return "`" + " ".join(printable(text).split()).replace("`", "'").replace("|", r"\|") + "`"


def _engine(score: Score) -> str:
    return f"{score.column.label} {score.run.backend.version}"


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
    return _table(
        ["Operator", *map(_title, scores)], ([op, *(cell(it[op]) for it in columns)] for op in operators)
    )


def _title(score: Score) -> str:
    return score.column.backend + r"\*" * bool(score.column.most)


def _names(names: Iterable[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
