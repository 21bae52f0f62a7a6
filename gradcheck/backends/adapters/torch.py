"""PyTorch's autograd, on PyTorch's own function for each operator: eager, or compiled by Inductor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import onnx
import torch

from gradcheck.backends.adapters.common import Latest, quietly, refusals
from gradcheck.backends.adapters.frameworks.interpreter import Interpreted, Row, Table
from gradcheck.backends.adapters.frameworks.torch_images import TORCH_IMAGES
from gradcheck.backends.adapters.frameworks.torch_layers import TORCH_LAYERS
from gradcheck.backends.adapters.frameworks.torch_math import TORCH_MATH
from gradcheck.backends.adapters.frameworks.torch_shapes import TORCH_SHAPES
from gradcheck.backends.adapters.torch_tensors import as_array, as_tensor, pulled_back
from gradcheck.backends.values import Values

OPERATORS: Table = TORCH_MATH | TORCH_SHAPES | TORCH_IMAGES | TORCH_LAYERS


class Torch:
    version = str(torch.__version__)

    def __init__(self) -> None:
        self._latest = Latest()

    def vjp(
        self, model: onnx.ModelProto, inputs: Values, cotangents: Values, wrt: Sequence[str]
    ) -> tuple[Values, Values]:
        with _calling_torch():
            function, variables = _interpreted(model, inputs, wrt)
            for variable in variables:
                variable.requires_grad_()
            return pulled_back(self.built(function, variables)(*variables), cotangents, wrt, variables)

    def jvp(self, model: onnx.ModelProto, inputs: Values, tangents: Values) -> tuple[Values, Values]:
        seeds = [as_tensor(it) for it in tangents.values()]

        def build() -> Row:
            function, variables = _interpreted(model, inputs, list(tangents))

            def pushed(*both: Any) -> Any:
                return torch.func.jvp(function, both[: len(seeds)], both[len(seeds) :])

            ready = self.built(pushed, [*variables, *seeds])
            return lambda *moves: ready(*variables, *moves)

        with _calling_torch():
            ready = self._latest.get(model, inputs, tangents, build)
        with _calling_torch():
            outputs, moved = ({y: as_array(it) for y, it in found.items()} for found in ready(*seeds))
        return outputs, moved

    def built(self, function: Row, arguments: Sequence[Any]) -> Row:
        return lambda *values: function(*values)


class Compiled(Torch):
    def built(self, function: Row, arguments: Sequence[Any]) -> Row:
        """The table's Python is traced away first, so that all that is left is compiled."""
        from torch.fx.experimental.proxy_tensor import make_fx

        torch.compiler.reset()
        traced = make_fx(lambda *values: function(*values), pre_dispatch=arguments[0].requires_grad)(
            *arguments
        )
        traced.graph.eliminate_dead_code()  # Forward mode leaves checks of sizes, which Dynamo refuses.
        traced.recompile()
        return torch.compile(traced, fullgraph=True, dynamic=False)


def _interpreted(model: onnx.ModelProto, inputs: Values, wrt: Sequence[str]) -> tuple[Interpreted, list[Any]]:
    function = Interpreted(model, inputs, wrt, OPERATORS, as_tensor)
    variables = [as_tensor(it) for it in function.variables]
    function(*variables, trial=True)
    return function, variables


@contextmanager
def _calling_torch() -> Iterator[None]:
    """Each call draws the same random numbers, and leaves those of the process as they were."""
    with quietly(), refusals("is not differentiable"), torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        yield
