"""Values inside the evaluator.

Every tensor carries one extra leading axis, the *points* axis, so that a kernel evaluates many points at
once. Its length is the number of points, or 1 for a tensor that is the same at all of them. A sequence is a
list of such tensors, and an empty optional is None.
"""

import math
from collections.abc import Callable, Sequence, ValuesView
from contextvars import ContextVar
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from gradcheck.errors import InputError
from gradcheck.protos import FLOATS

Array: TypeAlias = NDArray[Any]
RuntimeValue: TypeAlias = Any  # Array | list[Array] | None
Ints: TypeAlias = Sequence[int] | Array  # an attribute in old opsets, an input in new ones

FLOAT64 = np.dtype(np.float64)
NARROW_FLOATS = FLOATS - {FLOAT64}

# 2 GiB in float64. Among the largest real tensors is XLM-RoBERTa's embedding, with 192 million elements.
MAX_ELEMENTS = 2**28
# A lower limit that an observer may set, for the kernels that check before they allocate.
ELEMENT_LIMIT = ContextVar("element_limit", default=MAX_ELEMENTS)


class LimitError(InputError):
    """A model is beyond what the oracle will compute, so other inputs of the same kind are no remedy."""


class TooMuchError(Exception):
    """A kernel's way to ask for a LimitError that names its node."""


class DivergedError(Exception):
    """The points need different shapes, indices or control flow. Those with equal labels may go together."""

    def __init__(self, labels: Sequence[object]) -> None:
        super().__init__("the points diverge")
        self.labels = labels


def each(function: Callable[[Array], Array], value: RuntimeValue) -> RuntimeValue:
    """Apply `function` to a tensor, or to every tensor of a sequence."""
    if isinstance(value, np.ndarray):
        return function(value)
    if isinstance(value, list):
        return [each(function, item) for item in value]
    return value


def tensors_of(value: RuntimeValue) -> list[Array]:
    """Those of a tensor, a sequence or an optional, or of several."""
    if isinstance(value, list | tuple | ValuesView):
        return [x for item in value for x in tensors_of(item)]
    return [value] if isinstance(value, np.ndarray) else []


def widen(x: Array) -> Array:
    return x.astype(FLOAT64) if x.dtype in NARROW_FLOATS else x


def lift(value: RuntimeValue) -> RuntimeValue:
    """Give a plain value its points axis."""
    if isinstance(value, list | tuple):
        return [lift(item) for item in value]
    if value is None or isinstance(value, dict):
        return value
    return np.asarray(value)[None]


def shared(x: Array) -> Array:
    """The plain tensor that all points have in common."""
    if len(x) > 1 and not (x == x[:1]).all():
        raise DivergedError([point.tobytes() for point in x])
    return x[0, ...]


def from_proto(tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
    """A stored tensor, dense or sparse, as a plain array."""
    if isinstance(tensor, onnx.TensorProto):
        return onnx.numpy_helper.to_array(tensor)
    values, indices = from_proto(tensor.values), from_proto(tensor.indices)
    if math.prod(tensor.dims) > MAX_ELEMENTS:
        raise LimitError(
            f"a sparse tensor of shape {tensor.dims} is beyond the limit of {MAX_ELEMENTS:,} elements"
        )
    dense = np.zeros(tensor.dims, values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def within_limit(shape: Ints) -> list[int]:
    """`shape`, unless a tensor of that shape would be too large to hold."""
    sizes = ints(shape)
    if math.prod(sizes) > (limit := min(MAX_ELEMENTS, ELEMENT_LIMIT.get())):
        raise TooMuchError(f"a tensor of shape {sizes} is beyond the limit of {limit:,} elements")
    return sizes


def ints(values: Ints) -> list[int]:
    return values.reshape(-1).tolist() if isinstance(values, np.ndarray) else list(values)


def scalar(value: Array | float) -> Any:
    return value.item() if isinstance(value, np.ndarray) else value


def position(axis: int, rank: int) -> int:
    """Where an ONNX axis of a tensor of rank `rank` lies, behind the points axis."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank + 1


def axis_of(x: Array, axis: int) -> int:
    return position(axis, x.ndim - 1)


def with_ndim(x: Array, ndim: int) -> Array:
    """`x` with axes of length 1 put behind the points axis, as broadcasting would."""
    return x if x.ndim >= ndim else x.reshape(x.shape[:1] + (1,) * (ndim - x.ndim) + x.shape[1:])


def align(*tensors: Array) -> list[Array]:
    """The tensors at one rank, so that they broadcast against each other point by point."""
    ndim = max([x.ndim for x in tensors])
    aligned = [with_ndim(x, ndim) for x in tensors]
    if math.prod([x.size for x in tensors]) > ELEMENT_LIMIT.get():
        within_limit([max(sizes) for sizes in zip(*(x.shape[1:] for x in aligned), strict=True)])
    return aligned


def onto(x: Array, target: Array) -> Array:
    """`x`, ready to broadcast against `target` in one direction only."""
    x = with_ndim(x, target.ndim)
    if x.ndim > target.ndim or any(
        n not in (1, m) for n, m in zip(x.shape[1:], target.shape[1:], strict=True)
    ):
        raise ValueError(f"shape {x.shape[1:]} does not broadcast to {target.shape[1:]}")
    return x


def per_channel(vector: Array, ndim: int) -> Array:
    """A tensor of shape (C, ...), ready to broadcast against one of shape (N, C, ...)."""
    return vector.reshape((len(vector), 1, *vector.shape[1:]) + (1,) * (ndim - vector.ndim - 1))


def spread(x: Array, points: int) -> Array:
    """`x` with a points axis of the given length."""
    return x if len(x) == points else np.broadcast_to(x, (points, *x.shape[1:]))


def spread_all(tensors: Sequence[Array]) -> list[Array]:
    points = max(map(len, tensors))
    return [spread(x, points) for x in tensors]


def reshaped(x: Array, *shape: int) -> Array:
    """Each point of `x` in a new shape."""
    return x.reshape(len(x), *shape)


def matrix(x: Array, split: int) -> Array:
    """Each point of `x` as a matrix, whose columns are the axes from position `split` on."""
    return reshaped(x, math.prod(x.shape[1:split]), math.prod(x.shape[split:]))
