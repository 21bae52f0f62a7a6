"""Apache MXNet: its ONNX importer, then its autograd."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from gradcheck.backends.adapters.common import (
    model_file,
    quietly,
    refusals,
    require_numpy_tensors,
    with_variables,
)
from gradcheck.backends.adapters.legacy import (
    plain_batch_norms,
    respelled,
    scalar_outputs,
    unused_gradients,
    with_rank,
)
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValues
from gradcheck.protos import output_names

# The newest opset that its importer distinguishes.
_OPSET = 12
_MISSING = ("didn't register FGradient", "is not differentiable")

_FORWARD_SCRIPT = """\
import os
import tempfile
from onnx import numpy_helper

os.environ.setdefault("MXNET_ENGINE_TYPE", "NaiveEngine")
import mxnet as mx


def array(x):
    return mx.nd.array(np.atleast_1d(x), dtype=x.dtype)  # It has no rank 0.


with tempfile.TemporaryDirectory() as folder:
    onnx.save(model, f"{{folder}}/model.onnx")
    symbol, _, _ = mx.contrib.onnx.import_model(f"{{folder}}/model.onnx")
values = {{tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}} | inputs
arrays = {{name: array(values[name]) for name in symbol.list_inputs()}}
for name in arrays.keys() & set(wrt):
    arrays[name].attach_grad()
with mx.autograd.record(train_mode={training}):
    results = mx.nd.CachedOp(symbol)(*arrays.values())
results = dict(zip([y.name for y in model.graph.output], results if isinstance(results, list) else [results]))
outputs = {{name: y.asnumpy() for name, y in results.items()}}
"""
_BACKWARD_SCRIPT = """\
seeds = [array(seed) for seed in cotangents.values()]
mx.autograd.backward([results[name] for name in cotangents], seeds, train_mode={training})
gradients = {{x: arrays[x].grad.asnumpy() for x in wrt if x in arrays}}
gradients = {{x: gradient if inputs[x].ndim else gradient.squeeze() for x, gradient in gradients.items()}}
"""


class MxNet:
    def __init__(self) -> None:
        # The default engine is asynchronous, and would raise one case's error during the next.
        os.environ.setdefault("MXNET_ENGINE_TYPE", "NaiveEngine")
        with quietly():
            import mxnet
            from mxnet.contrib.onnx.onnx2mx._import_helper import _convert_map

        self._operators = set(_convert_map)
        self._mx = mxnet
        self.version = mxnet.__version__

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        mx = self._mx
        model, inputs, training = self._posed(model, inputs, cotangents, wrt)
        values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | inputs
        with quietly(), refusals(*_MISSING):
            with model_file(model) as path:
                symbol, _, _ = mx.contrib.onnx.import_model(path)
            arrays = {name: self._array(values[name]) for name in symbol.list_inputs()}
            if statistics := [name for name in wrt if name in symbol.list_auxiliary_states()]:
                raise NotImplementedError(f"it keeps {statistics[0]!r} as a state, which has no gradient")
            variables = [name for name in wrt if name in symbol.list_arguments()]
            for name in variables:
                arrays[name].attach_grad()
            with mx.autograd.record(train_mode=training):
                results = mx.nd.CachedOp(symbol)(*(arrays[name] for name in symbol.list_inputs()))
            heads = dict(
                zip(output_names(model), results if isinstance(results, list) else [results], strict=True)
            )
            scalars = scalar_outputs(model, cotangents)
            outputs = {name: with_rank(head.asnumpy(), name in scalars) for name, head in heads.items()}
            gradients = unused_gradients(model, inputs, wrt)
            if not variables or any(outputs[name].shape != value.shape for name, value in cotangents.items()):
                return outputs, gradients
            seeds = [self._array(value) for value in cotangents.values()]
            mx.autograd.backward([heads[name] for name in cotangents], seeds, train_mode=training)
            gradients |= {x: with_rank(arrays[x].grad.asnumpy(), inputs[x].ndim == 0) for x in variables}
            return outputs, gradients

    def _posed(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[onnx.ModelProto, RuntimeValues, bool]:
        """The model as its importer wants it, its inputs, and whether it runs in training mode."""
        require_numpy_tensors(model)
        model, inputs = with_variables(model, inputs, wrt)
        if any(value.size == 0 for value in (*inputs.values(), *cotangents.values())):
            raise NotImplementedError("it has no empty tensors: a size of 0 means unknown there")
        # The importer looks up every operand but the first among the initializers. They stay variables.
        frozen = inputs.keys() - {node.input[0] for node in model.graph.node if node.input}
        batch_norms = plain_batch_norms(model)
        model = respelled(model, inputs, _OPSET, frozen, self._operators)
        _require_one_output(model)
        training = _choose_mode(model, batch_norms)
        return model, inputs, training

    def _array(self, value: np.ndarray) -> Any:
        return self._mx.nd.array(np.atleast_1d(value), dtype=value.dtype)

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        model, inputs, training = self._posed(call.model, call.inputs, call.seeds, call.wrt)
        source = _FORWARD_SCRIPT + ("" if call.is_about_outputs else _BACKWARD_SCRIPT)
        return Excerpt(source.format(training=training), model, inputs)


def _require_one_output(model: onnx.ModelProto) -> None:
    used = {*output_names(model), *(name for node in model.graph.node for name in node.input)}
    for node in model.graph.node:
        if node.op_type in ("Dropout", "MaxPool") and used.intersection(node.output[1:]):
            raise NotImplementedError(f"its {node.op_type} has no second output")


def _choose_mode(model: onnx.ModelProto, training: set[str]) -> bool:
    """Whether to run in training mode, which is one switch for the whole model.

    Only then does MaxPool keep what its gradient needs. But Dropout then drops, and BatchNormalization
    uses the batch's statistics unless it is told otherwise, by an attribute that the importer passes on.
    """
    for node in model.graph.node:
        if node.op_type == "BatchNormalization" and node.output[0] not in training:
            node.attribute.append(onnx.helper.make_attribute("use_global_stats", 1))
    operators = {node.op_type for node in model.graph.node}
    if "Dropout" in operators and (training or operators & {"MaxPool", "GlobalMaxPool"}):
        raise NotImplementedError("it needs training mode for this model, and inference mode for its Dropout")
    return "Dropout" not in operators
