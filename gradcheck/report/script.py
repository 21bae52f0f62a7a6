"""A failure as a script that needs only NumPy and the engine, and onnx if the engine reads that."""

import base64
import os
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.metadata import entry_points

import numpy as np
import onnx

from gradcheck.backends import BUILTINS, ENTRY_POINT_GROUP
from gradcheck.backends.excerpt import Excerpt, ResultTensor
from gradcheck.backends.literals import WIDTH, Literals, plain, wrapped
from gradcheck.backends.values import RuntimeValues
from gradcheck.catalog import faithful_text
from gradcheck.errors import BackendError, UnsupportedError
from gradcheck.protos import copy_of
from gradcheck.report.assertions import Form
from gradcheck.report.reproduction import Reproduction
from gradcheck.report.text import printable, verdict
from gradcheck.suite import Config, Suite

# A backend may return a dict, a list in order or a lone tensor, and PyTorch's tensors in any of them.
_BY_NAME = """\
def by_name(values, names):
    if not hasattr(values, "items"):
        values = dict(zip(names, values if isinstance(values, (list, tuple)) else [values]))
    return {name: y.detach().cpu() if hasattr(y, "detach") else y for name, y in values.items()}


names = [value.name for value in model.graph.output]
"""
_CALLS = {
    "run": """\
prepared = backend.prepare(model)


def run(inputs):
    results = by_name(prepared.run(list(inputs.values())), names)
    return [results.get(name) for name in names]
""",
    "vjp": """\
outputs, gradients = backend.vjp(model, inputs, cotangents, wrt)
outputs, gradients = by_name(outputs, names), by_name(gradients, wrt)
""",
    "jvp": """\
outputs, output_tangents = (by_name(part, names) for part in backend.jvp(model, inputs, tangents))
""",
}
_OUTPUTS = "outputs = dict(zip([value.name for value in model.graph.output], {}))"
_THREE_RUNS = [
    "first, second, third = (copy.deepcopy(run(feeds)) for feeds in (other_inputs, inputs, other_inputs))",
    'np.testing.assert_equal(third, first, "the first and the third run differ")',
    _OUTPUTS.format("second"),
]
_TABLES = {"output": "outputs", "gradient": "gradients", "tangent": "output_tangents"}
_NO_TELEMETRY = {"onnxruntime": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}


@dataclass(frozen=True)
class Script:
    text: str
    data: dict[str, np.ndarray]
    """The large arrays, which it reads from the `.npz` file of its own name."""
    remark: str
    """Why it needs more than the engine, if it does."""


def script_of(found: Reproduction, suite: Suite) -> Script:
    excerpt, remark = _excerpt(found, suite)
    heading, _, calls = excerpt.source.partition("\n\n")
    literals, imports = Literals(), ["import numpy as np", *heading.splitlines()]
    if excerpt.model is None:
        literals.data |= excerpt.inputs
        model, blocks = "", [calls]
        names = dict(zip(found.call.wanted, excerpt.results, strict=False))
    else:
        model, names = _model(excerpt.model, excerpt.model_text), _variables(found)
        blocks = list(_around(calls.strip(), excerpt, found, names, literals))
        imports += ["import onnx", "import onnx.parser" if "parse_model" in model else "import base64"]
        imports += ["import copy"] if found.other and found.call.kind == "run" else []
    checks = [line for assertion in found.assertions for line in assertion.lines(names, literals)]
    code = "\n\n".join(filter(None, [*blocks, "\n".join(map(wrapped, checks))]))
    imports += ["import ml_dtypes"] if re.search(r"\bml_dtypes\.", code) else []

    record, setup = found.record, []
    if found.call.is_fatal:
        imports.append("import faulthandler")
        is_stall = record.result.reason == "timeout"
        watchdog = f"faulthandler.dump_traceback_later({suite.config.timeout:g}, exit=True)"
        setup.append(watchdog if is_stall else "faulthandler.enable()")
    if literals.data:
        setup.append('data = np.load(__file__.removesuffix(".py") + ".npz")')
    # After the imports, since Python reads a file's encoding from a comment in its first two lines.
    about = _comment(f"{record.id} on {suite.backend.title}: {verdict(record.result)}\n{remark}".strip())
    opening = "\n".join(filter(None, [about, *setup, model]))
    gap = "\n\n" if model or code.startswith("def") else "\n"
    return Script(f"{_imports(imports)}\n\n{opening}{gap}{code}\n", literals.data, remark)


def _excerpt(found: Reproduction, suite: Suite) -> tuple[Excerpt, str]:
    call, why = found.call, ""
    try:
        excerpt = suite.engine.excerpt(call)
        if excerpt and excerpt.model is None and found.other:
            why = "the fault needs an earlier call"
        elif excerpt:
            return excerpt, ""
    except (UnsupportedError, BackendError) as error:
        why = str(error).partition("\n")[0]
    text = onnx.printer.to_text(call.model) if suite.config.python is None else ""
    source = f"{_opening(suite.config)}\n\n\n{_BY_NAME}{_CALLS[call.kind]}"
    remark = why and f"This imports the backend, and with it gradcheck, in place of the engine alone: {why}."
    return Excerpt(source, call.model, call.inputs, model_text=text), remark


def _opening(config: Config) -> str:
    """The lines that import a backend by its name."""
    module, _, attribute = config.backend.partition(":")
    if builtin := BUILTINS.get(config.backend):
        module, _, attribute = f"gradcheck.backends.adapters.{builtin.adapter}".partition(":")
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=config.backend):
        module, attribute = entry.module, entry.attr or ""
    folders = [os.getcwd(), *([os.path.abspath(config.path.parent)] if config.path else [])]
    homes = [folder for folder in folders if PathFinder.find_spec(module.partition(".")[0], [folder])]
    lines = ["import importlib", "import os", *(["import sys"] if homes else []), ""]
    lines += [f'os.environ.setdefault("{variable}", "1")' for variable in _NO_TELEMETRY.values()]
    if homes:
        lines.append(f"sys.path[:0] = [os.getcwd(), {homes[0]!a}]  # where the backend's module is")
    lines.append(f"backend = importlib.import_module({module!a}){attribute and f'.{attribute}'}")
    return "\n".join([*lines, "backend = backend() if isinstance(backend, type) else backend"])


def _imports(lines: list[str]) -> str:
    """An engine that reports its use is told not to, before it loads."""
    ordered = sorted(set(lines), key=lambda line: (line.startswith("from"), line))
    quiet = [name for engine, name in _NO_TELEMETRY.items() if any(engine in line for line in ordered)]
    if not quiet:
        return "\n".join(ordered)
    settings = [f'os.environ.setdefault("{name}", "1")' for name in quiet]
    return "\n".join(["import os", "", *settings, *(line for line in ordered if line != "import os")])


def _variables(found: Reproduction) -> dict[ResultTensor, str]:
    wanted = found.call.wanted
    return {tensor: f"actual{number if len(wanted) > 1 else ''}" for number, tensor in enumerate(wanted, 1)}


def _around(
    calls: str, excerpt: Excerpt, found: Reproduction, names: dict[ResultTensor, str], literals: Literals
) -> Iterator[str]:
    """The values that an excerpt with a model needs, its calls, and the results that are asserted."""
    call, other, seeds = found.call, found.other, "tangents" if found.call.kind == "jvp" else "cotangents"
    reads = set(re.findall(r"\w+", calls))
    tables = {"inputs": excerpt.inputs} | (
        {seeds: call.seeds} if seeds in reads or (other and call.seeds) else {}
    )
    if other:
        tables["other_inputs"] = excerpt.inputs | other.inputs
        tables |= {} if call.kind == "run" else {"other_cotangents": other.seeds}
    lines = [_table(name, values, literals) for name, values in tables.items()]
    yield "\n".join([*lines, *([wrapped(f"wrt = {plain(list(call.wrt))}")] if "wrt" in reads else [])])
    if call.kind == "run":
        yield f"{calls}\n"
        lines = list(_THREE_RUNS) if other else [_OUTPUTS.format("run(inputs)")]
    elif other:
        loop = "for inputs, cotangents in [(other_inputs, other_cotangents), (inputs, cotangents)]:"
        lines = [loop, textwrap.indent(calls, "    ")]
    else:
        lines = [calls]
    forms = [assertion.tensor for assertion in found.assertions if isinstance(assertion, Form)]
    for tensor, name in names.items():
        table, items = _TABLES[tensor.role], "".join(f"[{index}]" for index in tensor.item)
        value = f"np.asarray({table}[{tensor.name!a}]{items}, float)"
        lines.append(wrapped(f"{name} = {f'{table}.get({tensor.name!a})' if tensor in forms else value}"))
    yield "\n".join(lines)


def _table(variable: str, values: RuntimeValues, literals: Literals) -> str:
    items = [f"{name!a}: {literals.of(value)}" for name, value in values.items()]
    if len(line := f"{variable} = {{{', '.join(items)}}}") <= WIDTH:
        return wrapped(line)
    return "\n".join([f"{variable} = {{", *(wrapped(f"    {item},") for item in items), "}"])


def _model(model: onnx.ModelProto, text: str) -> str:
    """As text, if that gives the same model back."""
    if text and text == printable(text) and "'''" not in text:
        parsing = f"model = onnx.parser.parse_model(r'''\n{text}\n''')"
        if faithful_text(model, text):
            return parsing
        nameless = copy_of(model)  # An old onnx does not print the names of nodes.
        for node in nameless.graph.node:
            node.ClearField("name")
        if faithful_text(nameless, text):
            loop = (
                f"for node, name in zip(model.graph.node, {plain([node.name for node in model.graph.node])}):"
            )
            return f"{parsing}\n{wrapped(loop)}\n    node.name = name"
    encoded = textwrap.fill(base64.b64encode(model.SerializeToString()).decode(), WIDTH)
    lines = onnx.printer.to_text(model).split("\n")
    outline = "\n".join(line if len(line) <= WIDTH else f"{line[:WIDTH]} ..." for line in lines)
    return f'{_comment(outline)}\nmodel = onnx.load_from_string(base64.b64decode("""\n{encoded}\n"""))'


def _comment(text: str) -> str:
    return "\n".join(f"# {line}".rstrip() for line in printable(text).split("\n"))
