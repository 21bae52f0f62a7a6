"""A reduced failure: in words, as a case file, and as a script."""

import math
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from gradcheck.catalog import Array, write_cases
from gradcheck.errors import BackendError, InputError, UnsupportedError
from gradcheck.protos import copy_of, free_initializers
from gradcheck.report.reproducer import save_reproducer
from gradcheck.report.reproduction import reproduction
from gradcheck.report.summary import counted
from gradcheck.report.text import printable, purpose, verdict
from gradcheck.suite import Record, Suite, literal
from gradcheck.suite.causes import describe
from gradcheck.suite.causes.candidate import Candidate
from gradcheck.suite.causes.reduction import Reduction, as_case
from gradcheck.suite.export_folder import file_names

MOST_SHOWN = 12
"""Elements of a value that are printed: a line of them."""


@dataclass(frozen=True)
class Saved:
    case: Path
    rerun: str
    script: Path | None
    why_no_script: str = ""


def save_reduction(suite: Suite, record: Record, reduction: Reduction, folder: Path) -> Saved:
    """Write the case file and the script, both named after the id that was reduced."""
    stem, trigger = file_names([record.id])[record.id], describe([reduction.trigger])
    candidate, runnable = reduction.candidate, as_case(reduction, suite.engine)
    path = folder / f"{stem}.toml"
    write_cases(path, [replace(runnable.case, why=f"{trigger}. Reduced from {record.id}.")])
    rerun = replace(suite.config, cases=path, source=None).command_line(runnable.dtype, literal(runnable.id))
    assert candidate.check is not None
    small = Record(record.id, record.op, candidate.dtype, reduction.result, why=record.why)
    try:
        found = reproduction(suite, candidate.check, candidate.pose, small, trigger)
    except (InputError, UnsupportedError, BackendError) as error:
        return Saved(path, rerun, None, str(error))
    return Saved(path, rerun, save_reproducer(found, suite, folder / stem))


def show_reduction(record: Record, reduction: Reduction, saved: Saved) -> None:
    lines = [
        f"{record.id}: {verdict(record.result)}",
        *filter(None, [purpose(record)]),
        "",
        f"Trigger: {describe([reduction.trigger])}",
    ]
    if not reduction.finished:
        lines.append("The time ran out, so it may need more than that. Try more --seconds.")
    lines += [
        "",
        f"The smallest of {counted(reduction.tried, 'model')} tried:",
        textwrap.indent(f"{candidate_text(reduction.candidate)}\n{reduction.result}", "  "),
        "",
        f"Wrote {saved.case}. Run it with: {saved.rerun}",
        f"Wrote {saved.script}, with a bug report in Markdown."
        if saved.script
        else f"There is no script: {saved.why_no_script}.",
    ]
    print(printable("\n".join(lines)))


def candidate_text(candidate: Candidate) -> str:
    """Its graph, its small inputs, and what is asked."""
    assert candidate.check is not None
    values = [
        f"{name} = {_numbers(value)}" for name, value in candidate.inputs.items() if value.size <= MOST_SHOWN
    ]
    asked = f"the gradient of {', '.join(candidate.wrt)}" if candidate.wrt else "only its outputs"
    graph = _graph_text(candidate.check.model(candidate.pose))
    return "\n".join([graph, *values, f"at opset {candidate.opset}, asking for {asked}"])


def show_no_failure(record: Record, words: str) -> None:
    print(printable(f"{record.id}: {record.result}\n{words}"))


def _graph_text(model: onnx.ModelProto) -> str:
    """With the values of small initializers only."""
    large = {tensor.name for tensor in model.graph.initializer if math.prod(tensor.dims) > MOST_SHOWN}
    graph = copy_of(model.graph)
    free_initializers(graph, large)
    return onnx.printer.to_text(graph).strip()


def _numbers(value: Array) -> str:
    shown = value.astype(np.float64) if value.dtype.kind == "V" else value
    return " ".join(np.array2string(shown, precision=4, separator=", ").split())
