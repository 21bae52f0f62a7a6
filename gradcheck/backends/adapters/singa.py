"""Apache SINGA: its ONNX importer, then its autograd."""

import collections
import collections.abc
import os
import re
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnx.utils

from gradcheck.backends.adapters.common import quietly, refusals, with_variables
from gradcheck.backends.adapters.legacy import (
    plain_batch_norms,
    respelled,
    scalar_outputs,
    unused_gradients,
    with_rank,
)
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValues
from gradcheck.protos import FLOAT_CODES, output_names, required_inputs

# It uses three names that Python and onnx have since removed. polish_model only tidied a model.
vars(collections).setdefault("Iterable", collections.abc.Iterable)
vars(onnx).setdefault("optimizer", sys.modules.setdefault("onnx.optimizer", ModuleType("onnx.optimizer")))
vars(onnx.utils).setdefault("polish_model", lambda model: model)
os.environ.setdefault("GLOG_logtostderr", "1")  # Or each crash leaves eight files in the temporary folder.

with quietly():
    from singa import autograd, singa_wrap, sonnx, tensor

_OTHER_FLOATS = {*FLOAT_CODES.values()} - {onnx.TensorProto.FLOAT}

_FORWARD_SCRIPT = """\
import collections.abc
import onnx.utils
import sys
import types

# It uses three names that Python and onnx have since removed.
collections.Iterable, onnx.utils.polish_model = collections.abc.Iterable, lambda model: model
onnx.optimizer = sys.modules["onnx.optimizer"] = types.ModuleType("onnx.optimizer")
from singa import autograd, sonnx, tensor

prepared = sonnx.prepare(model, device="CPU")
prepared.is_graph = autograd.training = True
for node, _ in prepared.layers:  # Its bindings may not take NumPy's numbers.
    for name, role in node.attr_inputs.items():
        if role in ("pads", "repeats", "constant") and isinstance(x := prepared.states.get(name), np.ndarray):
            prepared.states[name] = x.item() if role == "constant" else x.tolist()
stored = {weight.name for weight in model.graph.initializer}
fed = [x.name for x in model.graph.input if x.name not in stored]
leaves = {name: tensor.from_numpy(np.atleast_1d(inputs[name]).copy()) for name in fed}
for name, x in leaves.items():
    x.requires_grad = x.stores_grad = name in wrt
names = [y.name for y in model.graph.output] + [y for node in model.graph.node for y in node.output]
names = list(dict.fromkeys(names))  # Its tape knows tensors by id(), so all are kept alive.
values = leaves | dict(zip(names, prepared.run(list(leaves.values()), aux_output=names)))
outputs = {y.name: tensor.to_numpy(values[y.name]) for y in model.graph.output if values[y.name] is not None}
"""
_BACKWARD_SCRIPT = """\


class Seed(autograd.Operator):
    def forward(self, *ys):
        return tensor.from_numpy(np.zeros(1, np.float32)).data

    def backward(self, _):
        return tuple(seed.data for seed in seeds)


seeds = [tensor.from_numpy(np.atleast_1d(seed).copy()) for seed in cotangents.values()]
owners = {id(x): name for name, x in leaves.items()}
for node, layer in prepared.layers:  # A layer copies its weights into tensors of its own.
    for name, role in (node.weight_inputs | node.attr_inputs).items():
        if isinstance(getattr(layer, role, None), tensor.Tensor):
            owners[id(getattr(layer, role))] = name
gradients = {}
for x, share in autograd.backward(Seed()(*(values[y] for y in cotangents))[0]):
    if (name := owners.get(id(x))) in wrt:
        share = tensor.to_numpy(share)
        gradients[name] = gradients.get(name, 0) + (share if inputs[name].ndim else share.squeeze())
"""


class _Seed(autograd.Operator):  # type: ignore[misc]
    """A scalar whose gradients are the cotangents. A sum of products would go through SINGA's own rules."""

    def __init__(self, cotangents: Sequence[Any]) -> None:
        super().__init__()
        self._cotangents = cotangents

    def forward(self, *_: Any) -> Any:
        return tensor.from_numpy(np.zeros(1, np.float32)).data

    def backward(self, _: Any) -> tuple[Any, ...]:
        return tuple(cotangent.data for cotangent in self._cotangents)


class Singa:
    # Its version is one number: 5100 is 5.1.0.
    version = "{}.{}.{}".format(*map(int, re.findall(r"^(.+)(.)(..)$", str(singa_wrap.SINGA_VERSION))[0]))

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        model, inputs = _posed(model, inputs, cotangents, wrt)
        with quietly(), refusals("no gradient for backward"):
            prepared = sonnx.prepare(model, device="CPU")
            prepared.is_graph = True  # take and give tensors, not arrays
            _plain_numbers(prepared)
            autograd.training = True
            leaves = {name: _tensor(inputs[name], variable=name in wrt) for name in required_inputs(model)}
            # Its tape knows tensors by id(), so every one is kept alive until the end.
            names = list(
                dict.fromkeys([*output_names(model), *(y for node in model.graph.node for y in node.output)])
            )
            values = leaves | dict(
                zip(names, prepared.run(list(leaves.values()), aux_output=names), strict=True)
            )

            scalars = scalar_outputs(model, cotangents)
            outputs = {
                y.name: with_rank(_array(values[y.name], y), y.name in scalars)
                for y in model.graph.output
                if values[y.name] is not None
            }
            if any(y not in outputs or outputs[y].shape != value.shape for y, value in cotangents.items()):
                return outputs, {}
            owners = {id(leaves[name]): name for name in wrt} | _parameters(prepared)
            (loss,) = _Seed([_tensor(value) for value in cotangents.values()])(
                *(values[y] for y in cotangents)
            )
            gradients = unused_gradients(model, inputs, wrt)
            for variable, gradient in autograd.backward(loss):
                if (name := owners.get(id(variable), "")) in wrt:
                    share = with_rank(tensor.to_numpy(gradient), inputs[name].ndim == 0)
                    gradients[name] = gradients[name] + share if name in gradients else share
        return outputs, gradients

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        model, inputs = _posed(call.model, call.inputs, call.seeds, call.wrt)
        return Excerpt(_FORWARD_SCRIPT + ("" if call.is_about_outputs else _BACKWARD_SCRIPT), model, inputs)


def _posed(
    model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
) -> tuple[onnx.ModelProto, RuntimeValues]:
    """The model as its importer wants it, and its inputs."""
    model, inputs = with_variables(model, inputs, wrt)
    _require_float32(model, [*inputs.values(), *cotangents.values()])
    _require_training(model)
    frozen = [name for name, value in inputs.items() if value.dtype != np.float32]
    frozen += [
        x for node in model.graph.node if node.op_type == "Pad" for x in node.input[2:] if x not in wrt
    ]
    importer = sonnx.SingaBackend
    model = respelled(model, inputs, importer._opset_version, frozen, importer._rename_operators)
    return model, inputs


def _plain_numbers(prepared: Any) -> None:
    """Pad and Tile pass their operands on to C++, through bindings that may not take numpy's numbers."""
    for node, _ in prepared.layers:
        for name, role in node.attr_inputs.items():
            value = prepared.states.get(name)
            if role in ("pads", "repeats", "constant") and isinstance(value, np.ndarray):
                prepared.states[name] = value.item() if role == "constant" else value.tolist()


def _parameters(prepared: Any) -> dict[int, str]:
    """Gemm, Conv and BatchNormalization are layers, which copy their weights into tensors of their own."""
    return {
        id(parameter): name
        for node, layer in prepared.layers
        for name, role in (node.weight_inputs | node.attr_inputs).items()
        if isinstance(parameter := getattr(layer, role, None), tensor.Tensor)
    }


def _require_float32(model: onnx.ModelProto, arrays: Sequence[np.ndarray]) -> None:
    types = {value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
    if (types | {weight.data_type for weight in model.graph.initializer}) & _OTHER_FLOATS:
        raise NotImplementedError("its importer computes in float32 only, and would convert other floats")
    if any(array.size == 0 for array in arrays):
        raise NotImplementedError("it has no empty tensors")


def _require_training(model: onnx.ModelProto) -> None:
    """It records gradients only in training mode, which one switch sets for the whole model."""
    training = plain_batch_norms(model)
    for node in model.graph.node:
        if node.op_type in ("Dropout", "BatchNormalization") and node.output[0] not in training:
            raise NotImplementedError(f"it cannot differentiate {node.op_type} in inference mode")


def _tensor(array: np.ndarray, *, variable: bool = False) -> Any:
    made = tensor.from_numpy(np.atleast_1d(array).copy())
    made.requires_grad = made.stores_grad = variable
    return made


def _array(value: Any, declared: onnx.ValueInfoProto) -> np.ndarray:
    """It holds integers as int32 and booleans as float32, and its own run() converts them like this."""
    array = tensor.to_numpy(value)
    elem_type = declared.type.tensor_type.elem_type
    if elem_type in (onnx.TensorProto.FLOAT, onnx.TensorProto.UNDEFINED):
        return array
    return array.astype(onnx.helper.tensor_dtype_to_np_dtype(elem_type))
