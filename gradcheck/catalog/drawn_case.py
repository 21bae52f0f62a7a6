"""A case at one dtype and seed: its model and inputs, which all its poses share, and other inputs."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx

from gradcheck.backends import import_module
from gradcheck.catalog.case import STATIC, Case, TensorSpec, case_id
from gradcheck.catalog.models import build_model, symbolic_pose, weights_pose
from gradcheck.catalog.values import Array, derive_seed, realize
from gradcheck.validation import located

MAX_DRAWS = 25
"""If every other draw lands on a kink, 25 in a row do so once in 30 million: past that, it is built in."""
# An axis grows by this much. It keeps its parity, which suits strides and halves of two.
_GROWTH = 2


@dataclass(frozen=True)
class DrawnCase:
    """A case with its model built and its inputs drawn."""

    case: Case
    dtype: str
    seed: int
    """Derived from the id without its pose, and from the run's seed."""
    model: onnx.ModelProto
    inputs: dict[str, Array]

    def posed(self, pose: str = STATIC) -> onnx.ModelProto:
        """The model in a pose. An `only-` pose differs from the static one just in `case.scored(pose)`."""
        if pose == "symbolic":
            with located(_where(self.case)):
                return symbolic_pose(self.case, self.model)
        return weights_pose(self.case, self.model, self.inputs) if pose == "weights" else self.model


def instantiate(case: Case, dtype: str, seed: int = 0, *, avoid_kinks: bool = True) -> DrawnCase:
    """Build the case. Drawn inputs are drawn again while they lie within rounding of a kink."""
    seed = derive_seed(case_id(case, dtype), seed)
    with located(_where(case)):
        for module in case.imports:
            import_module(module)
        values = {
            name: realize(name, t, dtype, seed) for name, t in {**case.inputs, **case.constants}.items()
        }
        model = build_model(case, dtype, values)
        inputs = {name: values[name] for name in case.inputs}
        drawn = {name: tensor for name, tensor in case.inputs.items() if tensor.is_drawn and tensor.is_float}
        if avoid_kinks and drawn and "kink" not in case.tags:
            from gradcheck.inputs import clear_of_kinks  # It loads the oracle.

            seeds = (derive_seed(seed, draw) for draw in range(1, MAX_DRAWS))
            redraws = (
                inputs | {name: realize(name, t, dtype, s) for name, t in drawn.items()} for s in seeds
            )
            inputs = clear_of_kinks(model, inputs, redraws)
    return DrawnCase(case, dtype, seed, model, inputs)


def _where(case: Case) -> str:
    return f"{case.path}: case {case.name!r}" if case.path else f"{case.op}/{case.name}"


def free_sizes(drawn: DrawnCase) -> list[int]:
    """The lengths that the symbolic pose hides. Those of 0 and 1 are what their cases are about."""
    tensors = drawn.case.inputs
    found = {x.shape[axis] for name, x in drawn.inputs.items() for axis in _free_axes(tensors[name], x)}
    return sorted(found - {0, 1})


def other_inputs(drawn: DrawnCase, grown: Collection[int] = ()) -> dict[str, Array]:
    """The inputs drawn anew, with the hidden axes of some lengths longer. Listed values repeat."""
    seed, inputs = derive_seed(drawn.seed, "other"), {}
    for name, x in drawn.inputs.items():
        tensor = drawn.case.inputs[name]
        for axis in _free_axes(tensor, x):
            if x.shape[axis] in grown:
                x = np.take(x, np.arange(x.shape[axis] + _GROWTH), axis, mode="wrap")
        inputs[name] = (
            realize(name, replace(tensor, shape=x.shape), drawn.dtype, seed) if tensor.is_drawn else x
        )
    return inputs


def _free_axes(tensor: TensorSpec, x: Array) -> list[int]:
    if isinstance(tensor.symbolic, tuple):
        return [axis for axis, size in enumerate(tensor.symbolic) if isinstance(size, str)]
    return list(range(x.ndim)) if tensor.varies_in_shape else []
