"""What the converters from ONNX to PyTorch modules share."""

import importlib
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from gradcheck.backends.adapters.common import quietly, refusals, require_tensors
from gradcheck.backends.adapters.frameworks.torch_autodiff import array, gradients, to_numpy
from gradcheck.backends.excerpt import EngineCall, Excerpt
from gradcheck.backends.values import RuntimeValues
from gradcheck.backends.weights import with_initializers
from gradcheck.protos import copy_of, output_names, required_inputs

Convert = Callable[[onnx.ModelProto], Any]
_VISION = ("torchvision", "torchvision.io", "torchvision.ops")

_WITHOUT_VISION_SCRIPT = """\
import sys
import torch
from unittest import mock

# It imports torchvision, which does not load beside this torch and is not needed here.
sys.modules.update(dict.fromkeys({vision}, mock.MagicMock()))
import {package}

"""
_FORWARD_SCRIPT = """\
leaves = {{name: torch.tensor(x, requires_grad=name in wrt) for name, x in inputs.items()}}
results = {module}(*(x.clone() for x in leaves.values()))
results = results if isinstance(results, (list, tuple)) else [results]
results = {{value.name: torch.as_tensor(y) for value, y in zip(model.graph.output, results)}}
outputs = {{name: y.numpy(force=True) for name, y in results.items()}}
"""
_BACKWARD_SCRIPT = """\
for name, seed in cotangents.items():
    if results[name].requires_grad:
        results[name].backward(torch.tensor(seed), retain_graph=True)
gradients = {x: np.zeros_like(inputs[x]) if leaves[x].grad is None else leaves[x].grad.numpy() for x in wrt}
"""


class _Absent(ModuleType):
    """Stands for a torchvision that does not load, as beside a torch for which it was not built."""

    def __getattr__(self, name: str) -> "_Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return _Absent(f"{self.__name__}.{name}")

    def __call__(self, *_: object, **__: object) -> None:
        raise NotImplementedError(f"it needs {self.__name__}, and torchvision does not load here")


def import_converter(name: str) -> Any:
    """They import torchvision at once, but use it for a few operators only."""
    try:
        importlib.import_module("torchvision")
    except Exception:
        sys.modules.update({module_name: _Absent(module_name) for module_name in _VISION})
        try:
            return importlib.import_module(name)
        finally:
            for absent in _VISION:
                del sys.modules[absent]
    return importlib.import_module(name)


def converted_vjp(
    convert: Convert,
    model: onnx.ModelProto,
    inputs: RuntimeValues,
    cotangents: RuntimeValues,
    wrt: Sequence[str],
) -> tuple[RuntimeValues, RuntimeValues]:
    """Stored weights stay stored, since that is all that some operators are converted with."""
    require_tensors(model)
    stored = {
        tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name in wrt
    }
    if inner := [name for name in wrt if name not in inputs and name not in stored]:
        raise NotImplementedError(f"it differentiates only by inputs and initializers, not by {inner[0]!r}")
    leaves = {x: array(value).requires_grad_(x in wrt) for x, value in (inputs | stored).items()}
    with quietly(), refusals(), torch.enable_grad():
        module = _module(convert, model)
        weights = torch.cat([leaves[x].double().reshape(-1) for x in stored]) if stored else None
        state = _linked(convert, model, stored, _tensors(module), weights) if stored else {}
        arguments = tuple(leaves[x].clone() for x in required_inputs(model))  # It may write into them.
        results = torch.func.functional_call(module, state, arguments)
        names = output_names(model)
        results = results if isinstance(results, list | tuple) else [results]
        if len(results) != len(names):
            raise TypeError(f"its module gives {len(results)} outputs, and the model has {len(names)}")
        outputs = dict(zip(names, map(torch.as_tensor, results), strict=True))
        arrays = {name: to_numpy(y) for name, y in outputs.items()}
        if any(arrays[name].shape != seed.shape for name, seed in cotangents.items()):
            return arrays, {}  # The forward pass is wrong: show that.
        seeds = list(map(array, cotangents.values()))
        found = gradients([outputs[name] for name in cotangents], [leaves[x] for x in wrt], seeds)
        return arrays, dict(zip(wrt, map(to_numpy, found), strict=True))


def converted_excerpt(call: EngineCall, package: str, module: str) -> Excerpt:
    """`module` is the source that converts the model."""
    if not call.inputs.keys() >= set(call.wrt):
        raise NotImplementedError("its modules do not keep the names of stored weights")
    if any(x.dtype.type.__module__ != "numpy" for x in call.inputs.values()):
        raise NotImplementedError("its inputs have a type that PyTorch does not take from NumPy")
    opening = f"import {package}\nimport torch\n\n"
    if "torchvision" not in sys.modules:
        opening = _WITHOUT_VISION_SCRIPT.format(vision=_VISION, package=package)
    backward = "" if call.is_about_outputs else _BACKWARD_SCRIPT
    return Excerpt(opening + _FORWARD_SCRIPT.format(module=module) + backward, call.model, call.inputs)


def _module(convert: Convert, model: onnx.ModelProto) -> Any:
    with torch.random.fork_rng([]):  # A parameter that the model does not set is the same each time.
        torch.default_generator.manual_seed(0)
        return convert(copy_of(model))


def _tensors(module: Any) -> dict[str, Any]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _linked(
    convert: Convert, model: onnx.ModelProto, stored: RuntimeValues, own: dict[str, Any], weights: Any
) -> RuntimeValues:
    """The module's tensors that hold stored weights, as selections from `weights`.

    They have lost their names and may be reordered, so a model whose weights count 1, 2, ... shows the way.
    """
    ends = np.cumsum([weight.size for weight in stored.values()])
    codes = {
        name: np.arange(end - weight.size + 1, end + 1).reshape(weight.shape).astype(weight.dtype)
        for end, (name, weight) in zip(ends, stored.items(), strict=True)
    }
    state, seen = {}, torch.zeros(len(weights), dtype=torch.bool)
    for name, coded in _tensors(_module(convert, with_initializers(model, codes))).items():
        if coded.is_floating_point() and not torch.equal(coded, own[name]):
            at = (coded.detach().long() - 1).clamp(0, len(weights) - 1)
            state[name], seen[at] = weights[at].to(coded.dtype), True
            if not torch.equal(state[name], own[name]):
                raise NotImplementedError(
                    "it changes a stored weight as it converts, so autograd cannot reach it"
                )
    if not seen.all():
        raise NotImplementedError(
            "it does not keep every stored weight as a tensor that autograd could reach"
        )
    return state
