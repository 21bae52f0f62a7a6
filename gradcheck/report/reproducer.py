"""A failure as a script that needs only numpy, onnx and the backend."""

import base64
import textwrap
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from gradcheck.backends.values import Value
from gradcheck.catalog.writer import faithful_text
from gradcheck.check.problem import Values
from gradcheck.check.trial import Trial
from gradcheck.errors import BackendError, InputError, UnsupportedError
from gradcheck.graph import write_atomically
from gradcheck.protos import output_names
from gradcheck.report.standalone import opening
from gradcheck.report.text import printable, purpose, verdict
from gradcheck.result import Result
from gradcheck.suite import CaseCheck, Check, Record, Run, Skipped, Suite, check_for
from gradcheck.suite.export_folder import file_names

WIDTH = 110
"""Columns."""

_SCRIPT = """\
{heading}
# It exits with status 0 once this fault is gone.
import faulthandler
import os
import sys

import numpy as np
import onnx
import onnx.parser

faulthandler.enable()
{watchdog}os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
nan, inf = np.nan, np.inf

{model}
{data}

{opening}


def named(values, names):
    if hasattr(values, "items"):
        return dict(values)
    return dict(zip(names, values if isinstance(values, (list, tuple)) else [values]))


{call}
{check}"""
_NO_ERROR = 'print("right")\n'
_CHECK = """\

{expected}


def is_right(name, got, value, allowed, dtype, refused=None):
    if isinstance(value, list) and got is not None:
        items = zip(got, value, allowed)
        return len(got) == len(value) and all([is_right(name, *item, dtype) for item in items])
    if value is None or got is None:
        print(f"{{name}}: {{'absent' if got is None else 'present'}}")
        return got is value
    got = np.asarray(got.detach().cpu() if hasattr(got, "detach") else got)
    if got.shape != value.shape or dtype not in (None, got.dtype.name):
        print(f"{{name}}: expected {{dtype or 'shape'}} {{value.shape}}, got {{got.dtype}} {{got.shape}}")
        return False
    got, known = got.astype(np.float64), np.isfinite(value)
    wrong = known & ~(np.abs(got - np.where(known, value, 0)) <= allowed)
    for index in np.argwhere(wrong)[:5].tolist():
        at = tuple(index)
        print(f"{{name}}{{index}}: expected {{value[at]}} +- {{allowed[at]}}, got {{got[at]}}")
    if refused is not None and np.allclose(got[~known], refused[~known], 1e-6, 0, equal_nan=True):
        print(f"{{name}}: {{got[~known]}} is no valid subgradient where the expected value is nan")
        return False
    return not wrong.any()


right = all([is_right(name, results.get(name), *answer) for name, answer in expected.items()])
print("right" if right else "WRONG")
sys.exit(0 if right else 1)
"""
_RUN = """\
results = backend.prepare(model).run(list(inputs.values()))
results = named(results, [value.name for value in model.graph.output])"""
_RUN_AGAIN = """\
from copy import deepcopy

prepared, names = backend.prepare(model), [value.name for value in model.graph.output]
runs = (prepared.run(list(it.values())) for it in (other, inputs, other))
first, results, third = (deepcopy(named(it, names)) for it in runs)
np.testing.assert_equal(third, first, "the first and the third run differ")"""
_VJP = """\
outputs, gradients = backend.vjp(model, inputs, cotangents, wrt)
results = named(outputs, [value.name for value in model.graph.output])
results.update({f"gradient of {name}": value for name, value in named(gradients, wrt).items()})"""


def save_reproducers(suite: Suite, run: Run, folder: Path) -> tuple[list[Path], list[Skipped]]:
    """A script for each `fail` and `error`, expected or not. Returns them, and the ids that got none."""
    failed = {record.id: record for record in run.records if record.result.status in ("fail", "error")}
    stems = file_names(list(failed))
    saved, left_out = [], []
    for task in suite.tasks:
        check = None
        for pose, name in zip(task.poses, task.ids, strict=True):
            if name not in failed:
                continue
            try:
                check = check or check_for(task.entry, task.dtype, suite.config.seed)
                text = script(suite, check, pose, failed[name])
            except (InputError, UnsupportedError) as error:
                left_out.append(Skipped(name, str(error)))
                continue
            saved.append(folder / f"{stems[name]}.py")
            write_atomically(saved[-1], text)
    return saved, left_out


def script(suite: Suite, check: Check, pose: str, record: Record, remark: str = "") -> str:
    """The text of a failure's script. It raises `InputError` if no script can show the fault."""
    result, mode = record.result, suite.backend.mode
    mode = "vjp" if mode == "native" and suite.engine.has_vjp else mode
    problem = check.posed(pose, result.order, mode)[0] if isinstance(check, CaseCheck) else None
    if problem and problem.open_steps and result.status == "fail":
        raise InputError("its right answer depends on the random numbers or the order of the backend")
    if mode == "vjp" and not problem:
        raise InputError("a training step through a backend's vjp needs gradcheck's own trainer")
    trial, call, more = check.trial(pose, result.order, mode), _RUN, []
    if problem and mode == "vjp":
        call = _VJP
        more = [_table("cotangents", problem.cotangents), f"wrt = {list(trial.graph.gradients)!r}"]
    if (
        isinstance(check, CaseCheck)
        and result.second_run
        and (other := check.other_point(pose, suite.engine))
    ):
        feeds = other.inputs | {name: other.cotangents[y] for y, name in trial.graph.cotangents.items()}
        call, more = _RUN_AGAIN, [_table("other", {name: feeds[name] for name in trial.inputs})]
    if not problem and not _fails_at_once(suite, trial):
        raise InputError("a script runs one plain training step, and that does not show the fault")

    dtypes = {name: problem.types[x] for x, name in trial.graph.gradients.items()} if problem else {}
    test = _CHECK.format(expected=_answers(trial, result, dtypes)) if result.status == "fail" else _NO_ERROR
    values = (*trial.graph.model.graph.input, *trial.graph.model.graph.output)
    plain = all(value.type.tensor_type.elem_type < onnx.TensorProto.BFLOAT16 for value in values)
    hangs = result.reason == "timeout"
    about = "\n".join(filter(None, (remark, purpose(record), suite.backend.whose_gradients)))
    heading = f"{record.id}: {verdict(result)}\n{about}\n\n{record.message}\n"
    return _SCRIPT.format(
        # The first line is ours, since Python reads a file's encoding from a comment in the first two.
        heading=_comment(f"Written by gradcheck.\n\n{heading}"),
        watchdog=f"faulthandler.dump_traceback_later({suite.config.timeout:g}, exit=True)\n" * hangs,
        model=_model(trial.graph.model, same_onnx=suite.config.python is None),
        data="\n".join([_table("inputs", trial.inputs), *more]),
        opening=opening(suite.config, plain_types=plain),
        call=call,
        check=test,
    )


def _fails_at_once(suite: Suite, trial: Trial) -> bool:
    """A training case takes several steps, of which a script has the first."""
    try:
        results = suite.engine.run(trial.graph.model, trial.inputs)
    except BackendError:
        return True
    return not all(
        name in results
        and np.shape(results[name]) == np.shape(trial.expected[name])
        and np.all(np.abs(results[name] - trial.expected[name]) <= trial.allowed[name])
        for name in output_names(trial.graph.model)
    )


def _answers(trial: Trial, result: Result, dtypes: Values) -> str:
    """Those for the tensor at fault, or all of them if there is none."""
    mismatch, largest = result.mismatch, trial.precision.largest
    outputs = {y: y for y in trial.answers.outputs} if result.in_output else trial.graph.gradients
    tensor = result.tensor or ""
    blamed = [outputs[name] for name in (tensor, tensor.rpartition("#")[0]) if name in outputs][:1]
    lines = [
        "# From a float64 evaluation and its finite differences: the values (nan where no single one is",
        "# right), their allowed errors, the dtype and, at a kink, the answer that was found invalid.",
        "expected = {",
    ]
    for name in blamed or trial.expected:
        value, allowed, refused = trial.expected[name], trial.allowed[name], []
        if not isinstance(value, list | None):
            value = np.where(np.abs(value) <= largest, value, np.nan)
            allowed = np.array(np.broadcast_to(allowed, value.shape), np.float64)
            if mismatch and blamed and value.shape == mismatch.shape:
                at = mismatch.index
                if np.isnan(value[at]) and not mismatch.actual_values:
                    raise InputError("the fault is at a kink of a tensor too large to have been kept")
                if np.isnan(value[at]):
                    refused = [_literal(np.reshape(mismatch.actual_values, mismatch.shape))]
                elif abs(mismatch.actual - value[at]) <= allowed[at]:
                    allowed[at] = mismatch.allowed  # the judge's second look is finer than the table
        dtype = dtypes.get(name)
        parts = [_literal(value), _literal(allowed, rough=True), repr(None if dtype is None else dtype.name)]
        lines += [f"    {name!a}: (", *(_wrapped(f"{part},", 8) for part in parts + refused), "    ),"]
    return "\n".join([*lines, "}"])


def _table(variable: str, values: Values) -> str:
    rows = (f"    {name!a}: {_wrapped(_literal(value), 8).lstrip()}," for name, value in values.items())
    return "\n".join([f"{variable} = {{", *rows, "}"])


def _literal(value: Value, *, rough: bool = False) -> str:
    """Exact, unless `rough`. Numbers are written with the fewest digits that give them back."""
    if value is None or isinstance(value, list):
        return "None" if value is None else f"[{', '.join(_literal(item, rough=rough) for item in value)}]"
    array = np.asarray(value)
    items: Iterable[str] = map(ascii, array.ravel().tolist())
    if rough or array.dtype.kind == "f":
        items = (f"{item:.3g}" if rough else str(item) for item in array.ravel())
    dtype = repr(array.dtype.name if array.dtype.kind in "biufc" else "object")
    if array.dtype.type.__module__ != "numpy":
        dtype = f"onnx.helper.tensor_dtype_to_np_dtype({helper.np_dtype_to_tensor_dtype(array.dtype)})"
    shape = "" if array.ndim == 1 else f".reshape({list(array.shape)})"
    listed = ", ".join(item.replace(" ", r"\x20") for item in items)  # so that no line breaks in a string
    return f"np.array([{listed}], {dtype}){shape}"


def _wrapped(text: str, indent: int) -> str:
    lines = textwrap.fill(text, WIDTH - indent, break_long_words=False, break_on_hyphens=False)
    return textwrap.indent(lines, " " * indent)


def _model(model: onnx.ModelProto, *, same_onnx: bool) -> str:
    """As text if that gives the same model back. Another interpreter's onnx may not read this one's text."""
    text = onnx.printer.to_text(model)
    if same_onnx and text == printable(text) and "'''" not in text and faithful_text(model):
        return f"model = onnx.parser.parse_model(r'''\n{text}\n''')"
    encoded = textwrap.fill(base64.b64encode(model.SerializeToString()).decode(), WIDTH)
    outline = "\n".join(line if len(line) <= WIDTH else f"{line[:WIDTH]} ..." for line in text.split("\n"))
    loading = f'model = onnx.load_from_string(base64.b64decode("""\n{encoded}\n"""))'
    return f"import base64\n\n{_comment(outline)}\n{loading}"


def _comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in printable(text).split("\n"))
