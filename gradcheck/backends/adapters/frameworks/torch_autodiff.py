"""PyTorch's tensors and their derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from gradcheck.backends.literals import is_short, numbers
from gradcheck.backends.tables.framework import Idiom

TensorFunction = Callable[..., Sequence[Any]]


def array(values: np.ndarray) -> Any:
    if values.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(values.astype(np.float32)).bfloat16()
    if values.dtype.type.__module__ != "numpy" or values.dtype.kind not in "biufc":
        raise NotImplementedError(f"it cannot be given an array of {values.dtype}")
    return torch.from_numpy(np.array(values, order="C"))


def to_numpy(tensor: Any) -> np.ndarray:
    if tensor.layout != torch.strided:
        tensor = tensor.detach().to_dense()
    if tensor._is_zerotensor():
        tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.float().numpy(force=True).astype(ml_dtypes.bfloat16))
    return np.asarray(tensor.numpy(force=True))


def vjp(f: TensorFunction, inputs: list[Any], cotangents: list[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    if any(torch.func.debug_unwrap(x) is not x for x in (*inputs, *cotangents)):
        return _functional_vjp(f, inputs, cotangents)  # It is inside `jvp`.
    is_nested = any(x.requires_grad for x in (*inputs, *cotangents))
    outputs = f(*(x.requires_grad_() for x in inputs))
    return outputs, gradients(outputs, inputs, cotangents, create_graph=is_nested)


def jvp(f: TensorFunction, inputs: list[Any], tangents: list[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    return torch.func.jvp(f, tuple(inputs), tuple(tangents))


def gradients(
    outputs: Sequence[Any], inputs: Sequence[Any], cotangents: Sequence[Any], *, create_graph: bool = False
) -> Sequence[Any]:
    """By autograd. An input that it does not reach gets zeros."""
    traced = [(y, seed) for y, seed in zip(outputs, cotangents, strict=True) if y.requires_grad]
    if not traced:
        return [torch.zeros_like(x) for x in inputs]
    ends, seeds = zip(*traced, strict=True)
    return torch.autograd.grad(ends, inputs, seeds, create_graph=create_graph, materialize_grads=True)


def _functional_vjp(f: TensorFunction, inputs: list[Any], cotangents: list[Any]) -> tuple[Any, Any]:
    outputs, pull = torch.func.vjp(f, *inputs)
    return outputs, pull(cotangents)


def _plain_array(values: np.ndarray) -> Any:
    dtype = getattr(torch, values.dtype.name)
    if (values == 1).all():
        return torch.ones(values.shape, dtype=dtype)
    return torch.tensor(numbers(values), dtype=dtype) if is_short(values) else array(values)


def _plain_numpy(tensor: Any) -> Any:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def plain_vjp(f: TensorFunction, inputs: list[Any], cotangents: list[Any]) -> tuple[Any, Any]:
    options = {"create_graph": True} if any(x.requires_grad for x in inputs) else {}
    inputs = [x if x.requires_grad else x.requires_grad_() for x in inputs]
    outputs = f(*inputs)
    if len(inputs) > 1:
        options["materialize_grads"] = True
    if not any(y.requires_grad for y in outputs):  # `grad` would raise, and this gives zeros.
        return _functional_vjp(f, inputs, cotangents)
    if len(outputs) == 1:
        return outputs, torch.autograd.grad(outputs[0], inputs, cotangents[0], **options)
    traced = [index for index, y in enumerate(outputs) if y.requires_grad]
    ends, seeds = ([tensors[index] for index in traced] for tensors in (outputs, cotangents))
    return outputs, torch.autograd.grad(ends, inputs, seeds, **options)


IDIOM = Idiom(_plain_array, _plain_numpy, plain_vjp, jvp, vjp_within_jvp=_functional_vjp)
