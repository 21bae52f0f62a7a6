"""One self-contained page. The results go in as data, and page/page.js draws only what is looked at."""

import base64
import hashlib
import json
import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from html import escape
from importlib.resources import files
from string import Template
from typing import Any

import onnx

from gradcheck import __version__
from gradcheck.report.changes import RunComparison
from gradcheck.report.summary import (
    CATEGORIES,
    HEADINGS,
    absence,
    category,
    causes_summary,
    conclusion,
    heading,
    labels,
    left_out_of_tables,
    not_nested,
    not_running,
    unexpected_causes,
    weights_advice,
)
from gradcheck.report.text import printable, verdict
from gradcheck.result import Mismatch
from gradcheck.suite import Record, Run

MOST_DRAWN = 40
"""Nodes. A larger graph is easier to read as text."""

DIGITS = range(5, 18)
"""Significant digits of a tensor's values: from enough to read, to all that float64 has."""


class _Table:
    """Keeps each distinct text once: backends and poses share most graphs, messages and expected values."""

    def __init__(self) -> None:
        self.places = {"": 0}

    def __call__(self, text: str) -> int:
        return self.places.setdefault(text, len(self.places))


def render(runs: Sequence[Run], comparisons: Sequence[RunComparison] = ()) -> str:
    page, style, *scripts = (
        (files(__package__) / "page" / name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", "figures.js", "page.js")
    )
    script = "\n".join(scripts)
    data = json.dumps(_data(runs, comparisons), separators=(",", ":"), allow_nan=False)
    return Template(page).substitute(
        heading=escape(heading(runs)),
        style=style,
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),  # so that nothing in it can end its element
        version=__version__,
    )


def _data(runs: Sequence[Run], comparisons: Sequence[RunComparison]) -> dict[str, Any]:
    texts, drawing = _Table(), cache(_drawing)
    cases = {record.id: record for run in runs for record in run.records}
    places = {name: place for place, name in enumerate(cases)}
    columns = []
    for run, label in zip(runs, labels(runs), strict=True):
        marks, details = ["-"] * len(cases), {}
        for record in run.records:
            word = category(record)
            marks[places[record.id]] = str(CATEGORIES.index(word))
            if word != "pass" or record.result.message:
                details[places[record.id]] = _details(record, drawing(record.graph), texts)
        skipped = Counter(item.why for item in run.skipped)
        name, causes = printable(run.backend.name), unexpected_causes(run)
        columns.append(
            {
                "name": name,
                "variant": label.removeprefix(name).strip(),
                "whose": printable(run.backend.whose_gradients),
                "conclusion": printable(conclusion(run)),
                "ok": run.ok,
                "skipped": [printable(f"{count:,} skipped: {why}") for why, count in skipped.items()],
                "advice": printable(
                    " ".join(filter(None, (not_running(run), not_nested(run), weights_advice(run))))
                ),
                "causesSummary": causes_summary(run, causes),
                "causes": [
                    [
                        cause.kind,
                        printable(cause.title),
                        places[cause.example.id],
                        [places[name] for name in cause.ids],
                    ]
                    for cause in causes
                ],
                "marks": "".join(marks),
                "details": details,
            }
        )
    absent = left_out_of_tables(runs)
    return {
        "absent": {"operators": list(map(printable, absent)), "line": absence(absent)},
        "categories": CATEGORIES,
        "headings": HEADINGS,
        "cases": [[printable(r.id), texts(r.op), texts(r.dtype)] for r in cases.values()],
        "runs": columns,
        "comparisons": [
            {
                "title": comparison.title,
                "summary": comparison.summary,
                "run": next((i for i, run in enumerate(runs) if run is comparison.after), 0),
                "changes": [
                    [c.kind, printable(c.id), c.before, c.after, places.get(c.id)] for c in comparison.changes
                ],
            }
            for comparison in comparisons
        ],
        "texts": list(map(printable, texts.places)),
    }


def _details(record: Record, drawing: str, texts: _Table) -> dict[str, Any]:
    result = record.result
    blame, blamed = result.blame, result.node
    if blame:
        graph = "gradient graph" if blame.emitted else "forward model"
        blamed = f"{blame.operator} in the {graph} (output {blame.output!r})"
    fields = {
        "verdict": verdict(result),
        "message": result.message,
        "note": record.note,
        "why": record.why,
        "rerun": record.rerun,
        "graph": record.graph,
        "drawing": drawing,
        "blamed": blamed,
        "blamedOutput": blame and not blame.emitted and blame.output,
    }
    details: dict[str, Any] = {key: texts(text) for key, text in fields.items() if text}
    if result.mismatch:
        details["mismatch"] = _mismatch(
            result.mismatch, result.in_output or result.reason == "forward", texts
        )
    return details


def _mismatch(mismatch: Mismatch, forward: bool, texts: _Table) -> dict[str, Any]:
    gap = abs(mismatch.actual - mismatch.expected)
    # Three more digits than the two values have in common.
    wanted = (
        3 + math.log10(abs(mismatch.expected)) - math.log10(gap) if 0 < gap < abs(mismatch.expected) else 0
    )
    digits = next((count for count in DIGITS if count >= wanted), DIGITS[-1])

    def listed(values: Sequence[float], digits: int) -> int:
        return texts(" ".join(f"{value + 0.0:.{digits}g}" for value in values))

    shown = {
        "name": texts(mismatch.name),
        "forward": forward,
        "shape": [str(size) for size in mismatch.shape],
        "index": [int(place) for place in mismatch.index],
        "worst": listed([mismatch.expected, mismatch.actual], digits),
        "allowed": listed([mismatch.allowed], 2),
    }
    tensors = mismatch.expected_values, mismatch.actual_values, mismatch.allowed_values
    if tensors[0] and all(len(values) == math.prod(mismatch.shape) for values in tensors):
        errors = [_error(*numbers) for numbers in zip(*tensors, strict=True)]
        shown["tensors"] = [listed(tensors[0], digits), listed(tensors[1], digits), listed(errors, 2)]
    return shown


def _error(expected: float, actual: float, allowed: float) -> float:
    """As a multiple of what is allowed. NaN where nothing is known."""
    if not math.isfinite(expected) or math.isnan(allowed):
        return math.nan
    if actual == expected:
        return 0.0
    return abs(actual - expected) / allowed if math.isfinite(actual) and allowed else math.inf


def _drawing(text: str) -> str:
    """The graph's inputs, nodes and outputs as JSON, or nothing if it is too large or was cut short."""
    try:
        graph = onnx.parser.parse_model(text).graph
    except (onnx.parser.ParseError, ValueError, TypeError, LookupError, RuntimeError):
        return ""
    if len(graph.node) > MOST_DRAWN:
        return ""

    def shape(value: onnx.ValueInfoProto) -> str:
        dims = value.type.tensor_type.shape.dim
        sizes = ", ".join(str(d.dim_value) if d.HasField("dim_value") else d.dim_param or "?" for d in dims)
        return f"{value.name} [{sizes}]" if dims else value.name

    boxes: list[tuple[str, str, list[str], list[str]]]
    boxes = [("input", shape(value), [], [value.name]) for value in graph.input]
    boxes += [("constant", f"{t.name} {list(t.dims)}", [], [t.name]) for t in graph.initializer]
    boxes += [("node", node.op_type, list(node.input), list(node.output)) for node in graph.node]
    boxes += [("output", shape(value), [value.name], []) for value in graph.output]
    return json.dumps([(kind, printable(title), *ends) for kind, title, *ends in boxes], default=repr)
