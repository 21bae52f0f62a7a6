"""The gradient graph builder of onnxruntime-training, whose graphs the same package then runs."""

from collections.abc import Sequence

import onnx
import onnxruntime as ort
from onnxruntime.capi._pybind_state import GradientGraphBuilder, get_optimized_model

from gradcheck.backends.adapters.common import refusals, with_variables
from gradcheck.backends.adapters.onnxruntime import FATAL, MISSING, OnnxRuntime
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValues
from gradcheck.protos import (
    all_names,
    namer,
    output_names,
    rename,
    required_inputs,
    subgraphs,
    uses_batch_statistics,
)

_NO_GRADIENT = ("gradient builder has not been registered", "Cannot compute the partial derivative")
# Its rules address these operators' optional inputs and outputs by position, whether they are there or not.
_INPUTS = {"GRU": 6, "LSTM": 8}
_OUTPUTS = {"Dropout": 2, "LayerNormalization": 3, "SoftmaxCrossEntropyLoss": 2}

_BUILD_SCRIPT = """\
options = ort.SessionOptions()
optimized = get_optimized_model(model.SerializeToString(), set(wrt), options)
builder = GradientGraphBuilder(optimized, set(cotangents), set(wrt), "", options)
builder.build()
built = onnx.load_from_string(builder.get_model())
seeds = {y: f"{y}_grad" for y in cotangents}
"""
_SUM_SCRIPT = """\
for y in cotangents:  # Of an output that other nodes read, it leaves the sum of the shares to its caller.
    for node in [node for node in built.graph.node if seeds[y] in node.output]:
        node.output[list(node.output).index(seeds[y])] = f"{y}_inner"
        built.graph.node.append(onnx.helper.make_node("Add", [f"{y}_inner", f"{y}_outer"], [seeds[y]]))
        seeds[y] = f"{y}_outer"
"""
_RUN_SCRIPT = """\
for y in model.graph.output:
    if y.name in seeds and seeds[y.name] not in [x.name for x in built.graph.input]:
        built.graph.input.append(onnx.helper.make_value_info(seeds[y.name], y.type))
session = ort.InferenceSession(built.SerializeToString(), options, ["CPUExecutionProvider"])
feeds = inputs | {seeds[y]: seed for y, seed in cotangents.items()}
results = session.run(None, {x.name: feeds[x.name] for x in session.get_inputs()})
outputs = dict(zip([y.name for y in session.get_outputs()], results))
gradients = {x: outputs.get(f"{x}_grad") for x in wrt}
"""
_RENAMED_SCRIPT = """\
renamed = {renamed}  # It takes the names that end in _grad for its own.
wrt, cotangents = [renamed.get(x, x) for x in wrt], {{renamed.get(y, y): g for y, g in cotangents.items()}}
{calls}for table in (outputs, gradients):
    table.update({{old: table[new] for old, new in renamed.items() if new in table}})
"""
_IMPORTS_SCRIPT = """\
import onnxruntime as ort
from onnxruntime.capi._pybind_state import GradientGraphBuilder, get_optimized_model

"""


class OrtTraining:
    version = ort.__version__

    def __init__(self) -> None:
        ort.set_default_logger_severity(FATAL)

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        model, feeds = with_variables(model, inputs, wrt)
        _require_trainable(model.graph)
        _spell_out(model.graph)
        renamed = _rename(model.graph)
        xs, ys = {renamed[x] for x in wrt}, {renamed[y] for y in cotangents}
        options = ort.SessionOptions()
        options.log_severity_level = FATAL
        with refusals(*MISSING):
            optimized = get_optimized_model(model.SerializeToString(), xs, options)
        with refusals(*_NO_GRADIENT):
            # With no value named as the loss, each output's cotangent is left for us to declare.
            builder = GradientGraphBuilder(optimized, ys, xs, "", options)
            builder.build()
            built = onnx.load_from_string(builder.get_model())
        feeds = {renamed[name]: value for name, value in feeds.items()}
        declared, types = required_inputs(built), {y.name: y.type for y in model.graph.output}
        for name, cotangent in cotangents.items():
            seed = _seed(built.graph, f"{renamed[name]}_grad")
            feeds[seed] = cotangent
            if seed not in declared:
                built.graph.input.append(onnx.helper.make_value_info(seed, types[renamed[name]]))
        results = OnnxRuntime().prepare(built).run([feeds[name] for name in required_inputs(built)])
        named = dict(zip(output_names(built), results, strict=True))
        return (
            {name: named[new] for name, new in renamed.items() if new in named},
            {name: named.get(f"{renamed[name]}_grad") for name in wrt},
        )

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        model, feeds = with_variables(call.model, call.inputs, call.wrt)
        is_read = any(name in call.seeds for node in model.graph.node for name in node.input)
        _spell_out(model.graph)
        renamed = _rename(model.graph)
        calls = _BUILD_SCRIPT + (_SUM_SCRIPT if is_read else "") + _RUN_SCRIPT
        if changed := {name: renamed[name] for name in (*call.wrt, *call.seeds) if renamed[name] != name}:
            calls = _RENAMED_SCRIPT.format(renamed=ascii(changed), calls=calls)
        return Excerpt(_IMPORTS_SCRIPT + calls, model, {renamed[name]: x for name, x in feeds.items()})


def _require_trainable(graph: onnx.GraphProto) -> None:
    for node in graph.node:
        if any(subgraphs(node)):  # it would raise on a captured value before it looked for the rule
            raise NotImplementedError(f"it has no gradient for {node.op_type}")
        if node.op_type == "BatchNormalization" and not uses_batch_statistics(node):
            raise NotImplementedError("it turns every BatchNormalization into one in training mode")


def _spell_out(graph: onnx.GraphProto) -> None:
    """Give nodes the optional inputs and outputs that its rules take for granted."""
    fresh = namer(graph)
    for node in graph.node:
        node.input.extend([""] * (_INPUTS.get(node.op_type, 0) - len(node.input)))
        if count := _OUTPUTS.get(node.op_type):
            node.output[:] = [name or fresh("optional") for name in [*node.output, *[""] * count][:count]]


def _seed(graph: onnx.GraphProto, gradient: str) -> str:
    """The name under which to feed an output's cotangent.

    If other nodes read that output too, the builder computes their share and leaves the sum to its caller.
    """
    for node in graph.node:
        if gradient in node.output:
            fresh = namer(graph)
            inner, outer = fresh(f"{gradient}_inner"), fresh(f"{gradient}_outer")
            node.output[list(node.output).index(gradient)] = inner
            graph.node.append(onnx.helper.make_node("Add", [inner, outer], [gradient], fresh("seed")))
            return outer
    return gradient


def _rename(graph: onnx.GraphProto) -> dict[str, str]:
    """Name every node, since it derives its own names from theirs, and free the names that end in `_grad`.

    It uses those for gradients without looking, and a gradient graph has them already.
    """
    fresh = namer(graph)
    for index, node in enumerate(graph.node):
        node.name = fresh(f"node{index}")
    renamed = {
        name: fresh(name.replace("_grad", "_cotangent")) if "_grad" in name else name
        for name in sorted(all_names(graph))
    }
    rename(graph, renamed)
    return renamed
