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
from gradcheck.errors import BackendError, InputError, UnsupportedError
from gradcheck.graph import write_atomically
from gradcheck.report.reproduction import SLOPE, Reproduction, Wanted, reproduction
from gradcheck.report.requests import save_requests
from gradcheck.report.standalone import opening
from gradcheck.report.text import printable
from gradcheck.result import Result
from gradcheck.suite import Config, Run, Skipped, Suite, check_for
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
_JVP = """\
names = [value.name for value in model.graph.output]
results, moved = (named(it, names) for it in backend.jvp(model, inputs, tangents))
results.update({f"tangent of {name}": value for name, value in moved.items()})"""
_SLOPE = f"""


def weighed(cotangent, tangent):
    if isinstance(cotangent, list):
        return sum(map(weighed, cotangent, tangent))
    return (cotangent.astype(float) * np.asarray(tangent).astype(float))[cotangent != 0].sum()


results[{SLOPE!r}] = sum(weighed(it, moved[name]) for name, it in cotangents.items())"""


def save_reproducers(suite: Suite, run: Run, folder: Path) -> tuple[list[Path], list[Skipped]]:
    """One for each `fail` and `error`, expected or not. Returns them, and the ids that got none."""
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
                found = reproduction(suite, check, pose, failed[name])
            except (InputError, UnsupportedError, BackendError) as error:
                left_out.append(Skipped(name, str(error)))
                continue
            saved.append(save_reproducer(found, suite.config, failed[name].result, folder / stems[name]))
    return saved, left_out


def save_reproducer(found: Reproduction, config: Config, result: Result, stem: Path) -> Path:
    """As a script, or for a command as a folder."""
    if config.command:
        save_requests(found, config.command, stem)
        return stem
    write_atomically(stem.with_suffix(".py"), _script(found, config, result))
    return stem.with_suffix(".py")


def _script(found: Reproduction, config: Config, result: Result) -> str:
    hangs = result.reason == "timeout"
    tables = {"inputs": found.inputs, "cotangents": found.cotangents, "tangents": found.tangents}
    data = [_table(name, values) for name, values in tables.items() if values or name == "inputs"]
    call = {"run": _RUN, "vjp": _VJP, "jvp": _JVP}[found.call]
    if found.other is not None:
        call, data = _RUN_AGAIN, [*data, _table("other", found.other)]
    values = (*found.model.graph.input, *found.model.graph.output)
    plain = all(value.type.tensor_type.elem_type < onnx.TensorProto.BFLOAT16 for value in values)
    return _SCRIPT.format(
        # The first line is ours, since Python reads a file's encoding from a comment in the first two.
        heading=_comment(f"Written by gradcheck.\n\n{found.heading}"),
        watchdog=f"faulthandler.dump_traceback_later({config.timeout:g}, exit=True)\n" * hangs,
        model=_model(found.model, same_onnx=config.python is None),
        data="\n".join([*data, *[f"wrt = {found.wrt!r}"] * bool(found.wrt)]),
        opening=opening(config, plain_types=plain, model=found.model),
        call=call + _SLOPE * (SLOPE in found.wanted),
        check=_CHECK.format(expected=_answers(found.wanted)) if found.wanted else _NO_ERROR,
    )


def _answers(wanted: dict[str, Wanted]) -> str:
    lines = [
        "# From a float64 evaluation and its finite differences: the values (nan where no single one is",
        "# right), their allowed errors, the dtype and, at a kink, the answer that was found invalid.",
        "expected = {",
    ]
    for name, it in wanted.items():
        parts = [_literal(it.value), _literal(it.allowed, rough=True), repr(it.dtype)]
        parts += [] if it.refused is None else [_literal(it.refused)]
        lines += [f"    {name!a}: (", *(_wrapped(f"{part},", 8) for part in parts), "    ),"]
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
