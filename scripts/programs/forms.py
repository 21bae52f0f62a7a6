"""A program as something that `gradcheck()` takes: a model, or a function of NumPy, PyTorch or JAX."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gradcheck.backends import open_backend
from gradcheck.errors import UnsupportedError
from programs.models import as_model
from programs.operations import VJPS, operations_of
from programs.program import FLOAT32, Program

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Fault:
    """What makes a twin: the gradient by one input is multiplied by `factors`."""

    name: str
    factors: np.ndarray
    seen: Arrays = field(default_factory=list)
    """The right gradients that it was applied to."""

    def apply(self, gradient: np.ndarray) -> np.ndarray:
        self.seen.append(gradient.astype(float))
        return (self.seen[-1] * self.factors).astype(gradient.dtype)


@dataclass(frozen=True)
class Form:
    subject: Any
    inputs: Any
    options: dict[str, Any]
    """The further arguments of `gradcheck()`."""
    answer: Callable[[Arrays], tuple[Arrays, Arrays]]
    """The engine's own outputs and gradients for some cotangents, without the judge."""


def _function(program: Program, run: Callable[[dict[str, Any]], dict[str, Any]]) -> Callable[..., Any]:
    """With the inputs' names for its parameters, which is how the judge then calls them."""

    def function(*inputs: Any) -> Any:
        values = run(dict(zip(program.inputs, inputs, strict=True)))
        outputs = tuple(values[name] for name in program.outputs)
        return outputs if len(outputs) > 1 else outputs[0]

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in program.inputs]
    function.__signature__ = inspect.Signature(parameters)
    return function


def _listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, tuple | list) else [values]


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(FLOAT32) if array.itemsize == 2 else array


def _accumulating(operation: Callable[..., Any], *operands: np.ndarray, **settings: Any) -> np.ndarray:
    """A 16-bit operation works in float32 and rounds once, as the frameworks' kernels do."""
    result = operation(*map(_widened, operands), **settings)
    return result if "to" in settings else result.astype(np.result_type(*operands))


_NUMPY = {name: partial(_accumulating, operation) for name, operation in operations_of(np).items()}


def numpy_values(program: Program, inputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    with np.errstate(all="ignore"):
        return program.run(_NUMPY, program.constants | inputs)


def as_numpy(program: Program, fault: Fault | None = None) -> Form:
    @np.errstate(all="ignore")
    def vjp(cotangents: Any, *inputs: np.ndarray) -> tuple[np.ndarray, ...]:
        values = numpy_values(program, dict(zip(program.inputs, inputs, strict=True)))
        gradients = {name: np.zeros_like(value) for name, value in values.items()}
        gradients |= dict(zip(program.outputs, _listed(cotangents), strict=True))
        for node in reversed(program.nodes):
            arrays = gradients[node.name], values[node.name], *(values[name] for name in node.operands)
            parts = VJPS[node.op](*map(_widened, arrays), **node.settings)
            for name, part in zip(node.operands, parts, strict=True):
                if name not in program.constants:
                    axes = tuple(axis for axis, size in enumerate(values[name].shape) if size == 1)
                    gradients[name] = gradients[name] + part.sum(axes, keepdims=True).astype(
                        values[name].dtype
                    )
        if fault:
            gradients[fault.name] = fault.apply(gradients[fault.name])
        return tuple(gradients[name] for name in program.inputs)

    function = _function(program, partial(numpy_values, program))
    inputs = tuple(program.inputs.values())
    return Form(
        function, inputs, {"vjp": vjp}, lambda gs: (_listed(function(*inputs)), list(vjp(gs, *inputs)))
    )


def as_torch(program: Program, fault: Fault | None = None) -> Form:
    import torch

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(_widened(array)).to(getattr(torch, array.dtype.name))

    def autocast_matmul(a: torch.Tensor, b: torch.Tensor, via: np.dtype) -> torch.Tensor:
        with torch.autocast("cpu", getattr(torch, via.name)):
            return (a @ b).to(a.dtype)

    class FixedPoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, tolerance):
            y = operations_of(torch)["fixed_point"](a, tolerance)
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, g):
            return g / (1 - ctx.saved_tensors[0].cos() / 4), None

    class Spoilt(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, g):
            if not fault.seen:
                fault.seen.append(np.array(g.tolist()))
            return (g * torch.tensor(fault.factors)).to(g.dtype)

    operations = operations_of(torch) | {
        "cast": lambda x, to: x.to(getattr(torch, to.name)),
        "autocast_matmul": autocast_matmul,
        "relu": torch.relu,
        "clip": torch.clamp,
        "sort": lambda x: x.sort(dim=1).values,
        "median": lambda x: x.median(dim=1, keepdim=True).values,
        "softmax": lambda x: x.softmax(dim=1),
        "fixed_point": lambda a, tolerance: FixedPoint.apply(a, tolerance),
    }
    constants = {name: tensor(array) for name, array in program.constants.items()}

    def run(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        spoilt = {fault.name: Spoilt.apply(inputs[fault.name])} if fault else {}
        return program.run(operations, constants | inputs | spoilt)

    def answer(cotangents: Arrays) -> tuple[Arrays, Arrays]:
        outputs = _listed(function(*inputs))
        gradients = torch.autograd.grad(
            outputs, inputs, list(map(tensor, cotangents)), materialize_grads=True
        )
        return [y.detach().double().numpy() for y in outputs], [g.double().numpy() for g in gradients]

    function = _function(program, run)
    inputs = tuple(tensor(array).requires_grad_() for array in program.inputs.values())
    return Form(function, inputs, {}, answer)


def as_jax(program: Program, fault: Fault | None = None) -> Form:
    """Needs `jax_enable_x64`."""
    import jax
    import jax.numpy as jnp

    @partial(jax.custom_vjp, nondiff_argnums=(1,))
    def fixed_point(a: jax.Array, tolerance: float) -> jax.Array:
        return operations_of(jnp)["fixed_point"](a, tolerance)

    @jax.custom_vjp
    def spoil(x: jax.Array) -> jax.Array:
        return x

    def spoil_backward(_: None, g: jax.Array) -> tuple[jax.Array]:
        jax.debug.callback(lambda gradient: fault.seen.append(np.array(gradient, float)), g)
        return ((g * fault.factors).astype(g.dtype),)

    fixed_point.defvjp(
        lambda a, tolerance: (fixed_point(a, tolerance),) * 2, lambda _, y, g: (g / (1 - jnp.cos(y) / 4),)
    )
    spoil.defvjp(lambda x: (x, None), spoil_backward)
    operations = operations_of(jnp) | {
        "relu": jax.nn.relu,
        "clip": jnp.clip,
        "softmax": jax.nn.softmax,
        "fixed_point": fixed_point,
    }
    constants = {name: jnp.asarray(array) for name, array in program.constants.items()}

    def run(inputs: dict[str, jax.Array]) -> dict[str, jax.Array]:
        spoilt = {fault.name: spoil(inputs[fault.name])} if fault else {}
        return program.run(operations, constants | inputs | spoilt)

    def answer(cotangents: Arrays) -> tuple[Arrays, Arrays]:
        outputs, pull_back = jax.vjp(lambda *inputs: _listed(function(*inputs)), *inputs)
        return list(map(np.asarray, outputs)), list(map(np.asarray, pull_back(cotangents)))

    function = _function(program, run)
    inputs = tuple(map(jnp.asarray, program.inputs.values()))
    return Form(function, inputs, {}, answer)


class _SpoiltBackend:
    def __init__(self, backend: str, fault: Fault) -> None:
        self.backend, self.fault = backend, fault

    def vjp(self, model: Any, inputs: Any, cotangents: Any, wrt: Any) -> tuple[Any, Any]:
        with open_backend(self.backend) as engine:
            outputs, gradients = engine.vjp(model, inputs, cotangents, wrt)
        if self.fault.name in gradients:
            gradients[self.fault.name] = self.fault.apply(gradients[self.fault.name])
        return outputs, gradients


def as_onnx(program: Program, fault: Fault | None = None) -> Form:
    """On onnxruntime, or on `precise` where that lacks a kernel, as it does for bfloat16."""
    values = numpy_values(program, program.inputs)
    model = as_model(program, values)

    def answer(backend: str, cotangents: Arrays) -> tuple[Arrays, Arrays]:
        seeds = dict(zip(program.outputs, cotangents, strict=True))
        with open_backend(backend) as engine:
            outputs, gradients = engine.vjp(model, program.inputs, seeds, list(program.inputs))
        return [outputs[name] for name in program.outputs], [gradients[name] for name in program.inputs]

    backend = "onnxruntime"
    try:
        answer(backend, [np.ones_like(values[name]) for name in program.outputs])
    except UnsupportedError:
        backend = "precise"
    options = {"backend": _SpoiltBackend(backend, fault) if fault else backend}
    return Form(model, program.inputs, options, partial(answer, backend))


FORMS = {"onnx": as_onnx, "numpy": as_numpy, "torch": as_torch, "jax": as_jax}
