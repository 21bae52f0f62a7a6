"""tinygrad's ONNX runner, and its own autodiff in native mode. It runs on the CPU unless DEV is set."""

import functools
import operator
import os
import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from tinygrad import Context, Tensor, dtypes
from tinygrad.nn.onnx import OnnxRunner

from gradcheck.backends.adapters.common import (
    Prepared,
    quietly,
    refusals,
    require_tensors,
    with_static_shapes,
    with_variables,
)
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.values import RuntimeValue, RuntimeValues
from gradcheck.errors import InputError
from gradcheck.protos import output_names, required_inputs

_MISSING = (
    "failed to compute gradient for",
    "is not a valid (?:Domain|OnnxDataType|AttributeType)",
    r"get_onnx_ops\S+ got an unexpected keyword argument",  # an attribute that it does not know
)

_SCRIPT = """\
from tinygrad import Context, Tensor, dtypes
from tinygrad.nn.onnx import OnnxRunner

Context(DEV={device!a}).__enter__()


def leaf(x):
    x = np.atleast_1d(x)  # A scalar would become a constant.
    if x.dtype.name == "bfloat16":
        return Tensor(x.astype(np.float32)).cast(dtypes.bfloat16).contiguous().realize()
    return Tensor(x).realize()


def forward(leaves, inputs):
    runner = OnnxRunner(Tensor(model.SerializeToString(), device="PYTHON"))
    results = runner({{name: leaves[name].reshape(x.shape) for name, x in inputs.items()}})
    return {{y.name: results[y.name] for y in model.graph.output}}


"""
_RUN_SCRIPT = """\
def run(inputs):
    results = list(forward({name: leaf(x) for name, x in inputs.items()}, inputs).values())
    Tensor.realize(*results)
    return [y.numpy() for y in results]
"""
_FORWARD_SCRIPT = """\
leaves = {name: leaf(x) for name, x in inputs.items()}
results = forward(leaves, inputs)
"""
_BACKWARD_SCRIPT = """\
shares = [
    results[name].gradient(*(leaves[x] for x in wrt), gradient=leaf(seed).reshape(seed.shape))
    for name, seed in cotangents.items()
]
sums = [sum(terms[1:], terms[0]) for terms in zip(*shares)]
gradients = {x: gradient.reshape(inputs[x].shape).numpy() for x, gradient in zip(wrt, sums)}
"""
_OUTPUTS_SCRIPT = """\
outputs = {name: y.numpy() for name, y in results.items()}
"""


class Tinygrad:
    version = version("tinygrad")

    def __init__(self) -> None:
        self._device = os.environ.get("DEV") or "CPU"
        try:
            with Context(DEV=self._device):
                (Tensor([1.0]) + 1).numpy()
        except Exception as error:
            raise InputError(
                f"tinygrad cannot compute on its device {self._device} ({type(error).__name__}: {error}). "
                "Install clang, or set DEV=PYTHON to use its slow interpreter"
            ) from error

    def prepare(self, model: onnx.ModelProto) -> Prepared:
        def run(inputs: Sequence[RuntimeValue]) -> list[RuntimeValue]:
            with quietly(), refusals(*_MISSING), Context(DEV=self._device):
                arrays = dict(zip(required_inputs(model), inputs, strict=True))
                feeds = {name: _to_tensor(value) for name, value in arrays.items()}
                outputs = list(_forward(with_static_shapes(model, arrays), feeds).values())
                # Its optimizers assign lazily, and would do so again for each output that is read alone.
                if tensors := [y for y in outputs if isinstance(y, Tensor)]:
                    Tensor.realize(*tensors)
                return [_from_tensor(y) for y in outputs]

        return Prepared(run)

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        model, inputs = with_variables(with_static_shapes(model, inputs), inputs, wrt)
        with quietly(), refusals(*_MISSING), Context(DEV=self._device):
            leaves = {name: _leaf(value) for name, value in inputs.items()}
            outputs = _forward(model, {name: leaves[name].reshape(inputs[name].shape) for name in inputs})
            for name, cotangent in cotangents.items():
                if tuple(outputs[name].shape) != cotangent.shape:  # the forward pass is wrong: show that
                    return {name: _from_tensor(output) for name, output in outputs.items()}, {}
            shares = [
                outputs[name].gradient(*(leaves[x] for x in wrt), gradient=_to_tensor(cotangent))
                for name, cotangent in cotangents.items()
            ]
            gradients = {
                x: functools.reduce(operator.add, terms).reshape(inputs[x].shape)
                for x, terms in zip(wrt, zip(*shares, strict=True), strict=True)
            }
            return (
                {name: _from_tensor(output) for name, output in outputs.items()},
                {name: _from_tensor(gradient) for name, gradient in gradients.items()},
            )

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        model, source = with_static_shapes(call.model, call.inputs), _SCRIPT.format(device=self._device)
        if call.kind == "run":
            require_tensors(model)
            return Excerpt(source + _RUN_SCRIPT, model, call.inputs)
        source += _FORWARD_SCRIPT + (_OUTPUTS_SCRIPT if call.is_about_outputs else _BACKWARD_SCRIPT)
        return Excerpt(source, *with_variables(model, call.inputs, call.wrt))


def _forward(model: onnx.ModelProto, feeds: dict[str, Any]) -> dict[str, Any]:
    """With a new runner each time, since one remembers the shapes and integer inputs of its first run."""
    outputs = OnnxRunner(Tensor(model.SerializeToString(), device="PYTHON"))(feeds)
    return {name: outputs[name] for name in output_names(model)}


def _leaf(array: np.ndarray) -> Any:
    """A tensor with a buffer of its own. A scalar would become a constant, shared with all equal ones."""
    array = np.atleast_1d(array)
    if array.dtype == ml_dtypes.bfloat16:
        try:
            return Tensor(array.astype(np.float32)).cast(dtypes.bfloat16).contiguous().realize()
        except subprocess.CalledProcessError as error:
            raise NotImplementedError("its C compiler has no bfloat16: name a newer clang in CC") from error
    if array.dtype.kind not in "biuf" or array.dtype.type.__module__ != "numpy":
        raise NotImplementedError(f"it cannot be given an array of {array.dtype}")
    return Tensor(array).realize()


def _to_tensor(value: RuntimeValue) -> Any:
    if isinstance(value, list):
        return [_to_tensor(item) for item in value]
    return None if value is None else _leaf(value).reshape(value.shape)


def _from_tensor(value: Any) -> RuntimeValue:
    if isinstance(value, list):
        return [_from_tensor(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    # numpy() widens bfloat16 to float32, which is exact.
    return value.numpy().astype(ml_dtypes.bfloat16) if value.dtype == dtypes.bfloat16 else value.numpy()
