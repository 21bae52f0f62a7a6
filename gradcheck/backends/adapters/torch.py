"""PyTorch's autograd, on PyTorch's own function for each operator: eager, or compiled by Inductor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gradcheck.backends.adapters.frameworks import torch_autodiff as autodiff
from gradcheck.backends.adapters.frameworks.torch_autodiff import TensorFunction
from gradcheck.backends.adapters.frameworks.torch_rows import ROWS
from gradcheck.backends.tables import OperatorTable

_compiled: dict[tuple[str, TensorFunction], TensorFunction] = {}
"""The last function that was compiled."""


@contextmanager
def _seeded() -> Iterator[None]:
    """Each call draws the same random numbers, and leaves those of the process as they were."""
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        yield


def _compile(function: TensorFunction, arguments: Sequence[Any]) -> TensorFunction:
    """The table's Python is traced away first, so that all that is left is compiled."""
    from torch.fx.experimental.proxy_tensor import make_fx

    torch.compiler.reset()
    _compiled.clear()
    traced = make_fx(lambda *values: function(*values), pre_dispatch=arguments[0].requires_grad)(*arguments)
    traced.graph.eliminate_dead_code()  # Forward mode leaves checks of sizes, which Dynamo refuses.
    traced.recompile()
    return torch.compile(traced, fullgraph=True, dynamic=False)


def _compiled_vjp(f: TensorFunction, inputs: list[Any], cotangents: list[Any]) -> Any:
    if ("vjp", f) not in _compiled:
        _compiled["vjp", f] = _compile(f, [x.detach().requires_grad_() for x in inputs])
    return autodiff.vjp(_compiled["vjp", f], inputs, cotangents)


def _compiled_jvp(f: TensorFunction, inputs: list[Any], tangents: list[Any]) -> Any:
    def pushed(*both: Any) -> Any:
        return autodiff.jvp(f, list(both[: len(inputs)]), list(both[len(inputs) :]))

    if ("jvp", f) not in _compiled:
        _compiled["jvp", f] = _compile(pushed, [*inputs, *tangents])
    return _compiled["jvp", f](*inputs, *tangents)


def _plain_compiled_vjp(f: TensorFunction, inputs: list[Any], cotangents: list[Any]) -> Any:
    return autodiff.plain_vjp(torch.compile(f, fullgraph=True, dynamic=False), inputs, cotangents)


def _plain_compiled_jvp(f: TensorFunction, inputs: list[Any], tangents: list[Any]) -> Any:
    pushed = torch.compile(lambda xs, ts: autodiff.jvp(f, xs, ts), fullgraph=True, dynamic=False)
    return pushed(inputs, tangents)


_table = partial(
    OperatorTable, array=autodiff.array, to_numpy=autodiff.to_numpy, refuses=Exception, context=_seeded
)

EAGER = _table(ROWS, vjp=autodiff.vjp, jvp=autodiff.jvp)
# A compiled function has no second derivative, and does not show Dropout's mask.
COMPILED = _table(ROWS, vjp=_compiled_vjp, jvp=_compiled_jvp, nests=False)
EAGER.default_modes = COMPILED.default_modes = ("native",)
EAGER.idioms = [autodiff.IDIOM]
COMPILED.idioms = [
    autodiff.IDIOM,
    replace(autodiff.IDIOM, vjp=_plain_compiled_vjp, jvp=_plain_compiled_jvp, unapplied=[torch.compile]),
]
