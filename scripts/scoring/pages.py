"""docs/scoreboard.md and docs/faults.md."""

import platform
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import onnx

from gradcheck.suite import Record
from scoring.columns import HEADINGS, TIMEOUT, Fault, Score, failed
from scoring.cross_check import AGREEMENT, CONFIRMED, NO_WITNESS, NOT_REPEATED, OURS_ONLY

NOTICE = "<!-- Written by scripts/scoreboard.py. -->"
STATUSES = ("pass", "fail", "error", "unsupported", "inconclusive")
MARKS = {"": "", "source": " (S)", "direct": " (D)"}

SCOREBOARD = """\
# Scoreboard

The bundled cases on each backend. [faults.md](faults.md) gives the cause of each failure.

![Verdicts by backend](scoreboard.svg)

{tables}

The cases seek out corners, so these counts are not the chance that a given model trains correctly.
`fail` is a wrong answer, forward or backward. `error` is an exception or a crash on a valid model.
`unsupported` means that the engine [lacks something](backends.md#what-the-adapters-do).
`inconclusive` means that an answer differs where the judge cannot tell, as behind a Dropout whose mask is
hidden. An operator counts as passing if some of its cases pass and none is a `fail` or an `error`.

## Method

- Every backend gets `gradcheck run --quick --timeout {timeout}`: each case once, with static shapes,
  in float32 unless it is about another type, at seed 0. A full run adds float64, symbolic shapes, weights as
  initializers and frozen inputs, and finds more.
- {sampled}{excluded}
- Some engines read a model of any opset without a word, so their cases stop at a limit of our choosing:
  {limits}.
- Native mode leaves out the gradients that ONNX does not define. Its second-order cases have the engine
  differentiate gradcheck's gradient graph, so they can fail for an operator in that graph.
- All run on the CPU ({machine}) at the engine's default settings, but for those in
  [backends.md](backends.md#what-the-adapters-do).

```sh
python scripts/scoreboard.py                             # what build/scoreboard lacks, then these pages
python scripts/scoreboard.py tvm:native --redo 'Conv/*'  # some ids again, merged into the report
```

The reports are ordinary JSON reports, which `gradcheck report` reads. The script lists any failure that
`scripts/scoring/faults.toml` does not explain, and then exits with 1.

## By operator

Cases passed, of those run. ✗ marks a `fail`, ! an `error` and no `fail`, and – that all are unsupported.
Lower-case names are families of graphs with several operators.

{matrices}
"""

FAULTS = """\
# Faults found in backends

Every `fail` and `error` on the [scoreboard](scoreboard.md), grouped by cause. Run the commands from a clone,
with the variables of [backends.md](backends.md#another-interpreter).

## How they were confirmed

The scoreboard's script cross-checks each failure. A witness, onnxruntime or onnx.reference but never the
accused, must pass the same case. The engine is then called again in a plain process, without gradcheck's
worker or judge, and must raise, crash, or differ from the witness by more than {agreement} units in the last
place. That call still goes through the adapter. In native mode the witness runs gradcheck's gradient graph.

{outcomes}

The descriptions are a model's reading of the failures' messages and graphs. Most rest on that and the
cross-check alone: the failure was repeated, but its cause is inferred.

- (S): the cause was also read in the engine's source.
- (D): the fault was also reproduced, for the first operator named, through the engine's own API with no
  adapter.
- The lines for onnxruntime and onnx.reference are their [known defects](testing-a-backend.md), less those
  that only a full run shows.

{sections}
"""

OUTCOMES = {
    CONFIRMED: "Confirmed",
    OURS_ONLY: "Repeated, but no outside witness runs the case correctly: only `precise` does (marked ?)",
    NOT_REPEATED: "Not repeated in the plain process (marked ?)",
    NO_WITNESS: "Not cross-checked (marked ?)",
}


def scoreboard(scores: Sequence[Score]) -> str:
    tables, matrices = [], []
    for mode, heading in HEADINGS.items():
        group = [score for score in scores if score.column.mode == mode]
        head = ["Backend", "Version", "Cases", *STATUSES, "Operators passing", "failing"]
        tables.append(f"## {heading} (`{mode}`)\n\n{_table(head, map(_summary, group))}")
        matrices.append(f"### {heading}\n\n{_matrix(group)}")
    sampled = [score.column for score in scores if score.column.most]
    limits = defaultdict(list)
    for column in (score.column for score in scores if score.column.max_opset):
        limits[column.max_opset].append(column.backend)
    text = SCOREBOARD.format(
        tables="\n\n".join(tables),
        matrices="\n\n".join(matrices),
        timeout=TIMEOUT,
        excluded="".join(
            f"\n  {c.backend} ({c.mode}) likewise omits {_names(f'`{it}`' for it in c.exclude)}."
            for c in (score.column for score in scores)
            if c.exclude
        ),
        sampled=f"In lowered mode, {_names(c.backend for c in sampled)} get only the first "
        f"{max(c.most or 0 for c in sampled)} cases of each operator (marked *), being slow to compile."
        if sampled
        else "Each backend gets every case.",
        limits="; ".join(f"{opset} for {_names(names)}" for opset, names in limits.items()),
        machine=f"{platform.system()}, {platform.machine()}",
    )
    return f"{NOTICE}\n{text}"


def faults(scores: Sequence[Score]) -> str:
    outcomes = Counter(s.checks.get(r.id, NO_WITNESS) for s in scores for r in filter(failed, s.run.records))
    rows = [(words, f"{outcomes[outcome]:,}") for outcome, words in OUTCOMES.items() if outcomes[outcome]]
    backends = defaultdict(list)
    for score in scores:
        backends[score.column.backend].append(score)
    text = FAULTS.format(
        agreement=AGREEMENT,
        outcomes=_table(["Cross-check", "Failures"], rows),
        sections="\n\n".join(map(_section, backends.values())),
    )
    return f"{NOTICE}\n{text}"


def _section(scores: Sequence[Score]) -> str:
    """One backend's faults. A line has no mark of doubt if its command shows a confirmed failure."""
    found: dict[Fault | None, list[tuple[Score, Record]]] = defaultdict(list)
    for score in scores:
        for fault, records in score.faults.items():
            found[fault] += [(score, record) for record in records]
    rows = []
    for fault, failures in found.items():
        score, record = min(failures, key=lambda pair: _rank(fault, *pair))
        what = fault.what + MARKS[fault.also] if fault else "Not yet examined"
        doubt = "" if score.checks.get(record.id) == CONFIRMED else " ?"
        rows.append((what.replace("|", r"\|") + doubt, len(failures), f"`{score.column.rerun(record.id)}`"))
    backend = scores[0].run.backend
    body = _table(["Fault", "Cases", "Rerun one"], rows) if rows else "None."
    return f"## {backend.name} {backend.version}\n\n{body}"


def _rank(fault: Fault | None, score: Score, record: Record) -> tuple[bool, int]:
    """The best example is confirmed, and is named early among the fault's cases."""
    named = [Fault("", (pattern,)).explains(record) for pattern in (*(fault.cases if fault else ()), "*")]
    return score.checks.get(record.id) != CONFIRMED, named.index(True)


def _by_operator(score: Score) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for record in score.run.records:
        counts[record.op][record.result.status] += 1
    return counts


def _summary(score: Score) -> list[object]:
    operators = [counts for op, counts in _by_operator(score).items() if onnx.defs.has(op)]
    failing = sum(bool(counts["fail"] or counts["error"]) for counts in operators)
    passing = sum(bool(counts["pass"] and not (counts["fail"] or counts["error"])) for counts in operators)
    numbers = [len(score.run.records), *(score.counts[status] for status in STATUSES), passing, failing]
    return [_title(score), score.run.backend.version, *(f"{number:,}" for number in numbers)]


def _matrix(scores: Sequence[Score]) -> str:
    def cell(counts: Counter[str] | None) -> str:
        if not counts or counts["unsupported"] == counts.total():
            return "–" if counts else ""
        return f"{counts['pass']}/{counts.total()}" + (
            " ✗" if counts["fail"] else " !" * bool(counts["error"])
        )

    columns = [_by_operator(score) for score in scores]
    operators = sorted({op for column in columns for op in column}, key=str.casefold)
    rows = ([op, *(cell(column.get(op)) for column in columns)] for op in operators)
    return _table(["Operator", *map(_title, scores)], rows)


def _title(score: Score) -> str:
    return score.column.backend + r"\*" * bool(score.column.most)


def _names(names: Iterable[str]) -> str:
    *others, last = dict.fromkeys(names)
    return f"{', '.join(others)} and {last}" if others else last


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, *rows)]
    return "\n".join([lines[0], "|---" * len(head) + "|", *lines[1:]])
