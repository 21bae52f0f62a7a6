"""Other inputs for the model of an instance, to run it more than once."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from gradcheck.catalog.case import Tensor
from gradcheck.catalog.instance import Instance
from gradcheck.catalog.values import Array, derive_seed, realize

# An axis grows by this much. It keeps its parity, which suits strides and halves of two.
_GROWTH = 2


def free_sizes(instance: Instance) -> list[int]:
    """The lengths that the symbolic pose hides. Those of 0 and 1 are what their cases are about."""
    tensors = instance.case.inputs
    found = {x.shape[axis] for name, x in instance.inputs.items() for axis in _free_axes(tensors[name], x)}
    return sorted(found - {0, 1})


def other_inputs(instance: Instance, grown: Collection[int] = ()) -> dict[str, Array]:
    """The inputs drawn anew, with the hidden axes of some lengths longer. Listed values repeat."""
    seed, inputs = derive_seed(instance.seed, "other"), {}
    for name, x in instance.inputs.items():
        tensor = instance.case.inputs[name]
        for axis in _free_axes(tensor, x):
            if x.shape[axis] in grown:
                x = np.take(x, np.arange(x.shape[axis] + _GROWTH), axis, mode="wrap")
        inputs[name] = (
            realize(name, replace(tensor, shape=x.shape), instance.dtype, seed) if tensor.is_drawn else x
        )
    return inputs


def _free_axes(tensor: Tensor, x: Array) -> list[int]:
    if isinstance(tensor.symbolic, tuple):
        return [axis for axis, size in enumerate(tensor.symbolic) if isinstance(size, str)]
    return list(range(x.ndim)) if tensor.varies_in_shape else []
