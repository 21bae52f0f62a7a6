"""onnxsim's `graph_grad`, which writes the nodes of a backward pass for given shapes."""

from collections.abc import Sequence
from importlib.metadata import version

import numpy as np
import onnx
from onnx import helper
from onnxsim import graph_grad, qat_graph

from gradcheck.backends.adapters.common import with_variables
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.graphs import EVALUATE_IMPORTS, EVALUATE_SCRIPT, run_on_precise
from gradcheck.backends.values import RuntimeValues
from gradcheck.oracle import Evaluator
from gradcheck.protos import copy_of, declaration, namer, output_names, upstream, used_names

# Its nodes are of this opset whatever the model's, so they make a model of their own.
_EMITTED_OPSET, _EMITTED_IR = 17, 8

_SCRIPT = """\
outputs = ReferenceEvaluator(model).run(None, inputs, intermediate=True)
shapes = {{name: np.shape(value) for name, value in outputs.items() if name}}
nodes = [model.graph.node[index] for index in {nodes}]  # those between the variables and the outputs
seeds, builder = {{y: f"{{y}}/cotangent" for y in cotangents}}, qat_graph.GraphBuilder("backward/")
found = graph_grad.build_backward(builder, nodes, shapes, seeds, {variables})

values = outputs | {{seeds[y]: seed for y, seed in cotangents.items()}}
read = {{*found.values(), *(name for node in builder.nodes for name in node.input)}}
feeds = {{name: np.asarray(value) for name, value in values.items() if name and name in read}}
declared = [
    helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
    for name, x in feeds.items()
]
graph = helper.make_graph(builder.nodes, "backward", declared, [], builder.initializer)
domains = {{"": {opset}}} | {{function.domain: 1 for function in builder.functions}}
opsets = [helper.make_opsetid(*entry) for entry in domains.items()]
backward = helper.make_model(graph, opset_imports=opsets, ir_version={ir}, functions=builder.functions)
inferred = onnx.shape_inference.infer_shapes(backward, strict_mode=True).graph
backward.graph.output.extend(y for y in (*inferred.input, *inferred.value_info) if y.name in found.values())
results = evaluate(backward, feeds)
gradients = {{x: results[found[x]] if x in found else np.zeros_like(inputs[x]) for x in wrt}}
"""


class OnnxSim:
    version = version("onnxsim")

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        model, feeds = with_variables(model, inputs, wrt)
        values = _every_value(model, feeds)
        if any(values[name].dtype != np.float32 for name in (*wrt, *cotangents)):
            raise NotImplementedError("its builder has float32 constants only")
        fresh = namer(model.graph)
        seeds, builder = (
            {y: fresh(f"{y}_grad") for y in cotangents},
            qat_graph.GraphBuilder(fresh("backward/")),
        )
        places, variables = _between(model, wrt, cotangents)
        nodes = [model.graph.node[place] for place in places]
        shapes = {name: value.shape for name, value in values.items() if isinstance(value, np.ndarray)}
        try:
            found = graph_grad.build_backward(builder, nodes, shapes, seeds, variables)
        except graph_grad.UnsupportedOpError as error:
            raise NotImplementedError(str(error)) from error
        values |= {seeds[y]: cotangent for y, cotangent in cotangents.items()}
        results = _run_backward(builder, values, list(dict.fromkeys(found.values())))
        gradients = {x: results[found[x]] if x in found else np.zeros_like(values[x]) for x in wrt}
        return {y: values[y] for y in output_names(model)}, gradients

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        model, feeds = with_variables(call.model, call.inputs, call.wrt)
        nodes, variables = _between(model, call.wrt, call.seeds)
        calls = _SCRIPT.format(nodes=nodes, variables=ascii(variables), opset=_EMITTED_OPSET, ir=_EMITTED_IR)
        imports = f"from onnx import helper\nfrom onnxsim import graph_grad, qat_graph\n{EVALUATE_IMPORTS}"
        return Excerpt(f"{imports}\n{EVALUATE_SCRIPT}{calls}", model, feeds)


def _between(
    model: onnx.ModelProto, wrt: Sequence[str], cotangents: RuntimeValues
) -> tuple[list[int], list[str]]:
    """The places of the nodes between variables and outputs, which are all it wants, and their variables."""
    needed, varying, places = upstream(model.graph.node, cotangents), set(wrt), []
    for place, node in enumerate(model.graph.node):
        if not varying.isdisjoint(used_names(node)) and not needed.isdisjoint(node.output):
            varying.update(node.output)
            places.append(place)
    return places, [x for x in wrt if x in needed]


def _every_value(model: onnx.ModelProto, feeds: RuntimeValues) -> RuntimeValues:
    """Its backward pass reads the values of the forward one by name."""
    whole, known = copy_of(model), set(output_names(model))
    names = [*feeds, *(tensor.name for tensor in model.graph.initializer)]
    names += [name for node in model.graph.node for name in node.output if name]
    whole.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    try:
        return Evaluator(whole, rounded=True).run(feeds)
    except Exception as error:
        raise NotImplementedError(f"gradcheck cannot run the forward pass for it: {error}") from error


def _run_backward(builder: qat_graph.GraphBuilder, values: RuntimeValues, wanted: list[str]) -> RuntimeValues:
    read = {*wanted, *(name for node in builder.nodes for name in node.input)}
    feeds = {name: value for name, value in values.items() if name in read}
    inputs = [declaration(*feed) for feed in feeds.items()]
    graph = helper.make_graph(builder.nodes, "backward", inputs, [], builder.initializer)
    domains = {"": _EMITTED_OPSET} | {function.domain: 1 for function in builder.functions}
    opsets = [helper.make_opsetid(*opset) for opset in domains.items()]
    backward = helper.make_model(
        graph, opset_imports=opsets, ir_version=_EMITTED_IR, functions=builder.functions
    )
    inferred = onnx.shape_inference.infer_shapes(backward, strict_mode=True).graph
    types = {info.name: info for info in (*inferred.input, *inferred.value_info)}
    backward.graph.output.extend(types[name] for name in wanted)
    return run_on_precise(backward, feeds)
