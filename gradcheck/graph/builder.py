"""The node builder: shapes, broadcasting and control flow on top of the emitter."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from gradcheck.errors import InputError
from gradcheck.graph.convert import forget_names
from gradcheck.graph.emitter import Emitter
from gradcheck.graph.values import BOOL, FLOAT32, INT64, Dim, Type, Value

# A size: a number where it is static, and otherwise an int64 vector of one element. Both do arithmetic.
Size: TypeAlias = int | Value
Sizes: TypeAlias = Iterable[Size] | Value

# As the end of a Slice, this reaches the end of any axis.
END = 2**63 - 1


class GraphBuilder(Emitter):
    """Builds standard ONNX nodes. What is static is computed now; what is symbolic, at run time."""

    def shape(self, x: Value, start: int = 0, end: int | None = None) -> Value:
        """`x.shape[start:end]` as an int64 vector."""

        def make() -> Value:
            result = self.Shape(x, start=start or None, end=end)
            if x.shape is not None and result.const is None:
                result.items = x.shape[start:end]
                result.known = Type(INT64, (len(result.items),))
            return result

        return self.remember(("shape", x, start, end), make)

    def dim(self, x: Value, axis: int) -> Size:
        """The size of one axis."""
        if x.shape is not None and type(size := x.shape[axis]) is int:
            return size
        result = self.shape(x, axis, axis + 1 or None)
        result.known = Type(INT64, (1,))
        return result

    def dims(self, x: Value) -> list[Size]:
        """The size of each axis."""
        return [self.dim(x, axis) for axis in range(x.rank)]

    def size(self, x: Value) -> Size:
        """The number of elements."""
        return self.Reshape(self.Size(x), [1]) if x.shape is None else self.product(self.dims(x))

    def product(self, sizes: Iterable[Size]) -> Size:
        """The product of some sizes."""
        result: Size = 1
        for size in sizes:
            result = result * size
        return result

    def maximum(self, first: Size, second: Size) -> Size:
        """The larger of two sizes."""
        if isinstance(first, Value) or isinstance(second, Value):
            return self.Max(first, second)
        return max(first, second)

    def minimum(self, first: Size, second: Size) -> Size:
        """The smaller of two sizes."""
        if isinstance(first, Value) or isinstance(second, Value):
            return self.Min(first, second)
        return min(first, second)

    def scalar(self, size: Size, like: Value | DTypeLike = INT64) -> Value:
        """A size as a tensor of rank 0, with the dtype of `like`."""
        if not isinstance(size, Value):
            return self.constant(size, like)
        return self.cast(self.reshape(size, []), like)

    def arange(self, count: Size) -> Value:
        """The int64 vector 0, 1, ..., count - 1."""
        result = self.Range(self.constant(0), self.scalar(count), self.constant(1))
        result.known = Type(INT64, ((count.items or (None,))[0] if isinstance(count, Value) else count,))
        return result

    def hint(self, x: Value, shape: Sequence[Dim | Value] | None) -> Value:
        """Tell the builder a shape that inference cannot find. It adds no node."""
        if shape is not None:
            sizes = ((size.items or (None,))[0] if isinstance(size, Value) else size for size in shape)
            x.known = x.type._replace(shape=tuple(sizes))
        return x

    def cast(self, x: Value, like: Value | DTypeLike) -> Value:
        """`x` with the dtype of `like`."""
        dtype = like.dtype if isinstance(like, Value) else np.dtype(like)
        if x.dtype == dtype:
            return x
        result = self.Cast(x, to=dtype)
        result.known = Type(dtype, x.shape)
        return result

    def widen(self, x: Value) -> Value:
        """`x` in at least float32, for counts and sums that a 16-bit type cannot hold."""
        return self.cast(x, FLOAT32) if x.dtype.itemsize < FLOAT32.itemsize else x

    def full(self, shape: Sizes, value: float, like: Value | DTypeLike) -> Value:
        """A tensor that holds one value throughout."""
        element = self.constant(value, like)
        if element.dtype.name == "bfloat16":  # onnxruntime moves bfloat16 about, but cannot expand it.
            return self.cast(self.full(shape, value, FLOAT32), element)
        return self.Expand(element, self.ints(shape))

    def zeros_like(self, x: Value) -> Value:
        """Zeros with the type and the run-time shape of a tensor, a sequence or an optional."""
        type_ = x.type
        if not type_.containers:
            result = self.full(self.shape(x), 0, x)
        elif type_.containers[0] == "sequence":
            result = self.map_sequences(self.zeros_like, x)
        else:
            result = self.map_optionals(self.zeros_like, x)
        result.known = type_
        return result

    def add(self, first: Value, second: Value) -> Value:
        """The sum of two tensors, sequences or optionals of one structure."""
        if not (containers := first.type.containers):
            if first.dtype.name == "bfloat16":  # onnxruntime runs some bfloat16 graphs, but has no such Add.
                return self.cast(self.widen(first) + self.widen(second), first)
            return first + second
        return (self.map_sequences if containers[0] == "sequence" else self.map_optionals)(
            self.add, first, second
        )

    def reshape(self, x: Value, shape: Sizes) -> Value:
        """Reshape, where 0 means a size of zero. Avoid -1: it is undefined beside a size that can be 0."""
        target = self.ints(shape)
        items = target.items
        if items is not None and None not in items and items == x.shape:
            return x
        plain = items is not None and (-1 in items or all(type(size) is int and size > 0 for size in items))
        result = self.Reshape(x, target, allowzero=None if plain else 1)
        if items is not None and -1 not in items:
            result.known = Type(x.type.dtype, items)
        return result

    def reshape_like(self, x: Value, like: Value) -> Value:
        """`x` with the run-time shape of `like`."""
        return self.reshape(x, self.shape(like))

    def expand_like(self, x: Value, like: Value) -> Value:
        """`x` broadcast to the run-time shape of `like`."""
        if same_shape(x, like):
            return x
        if 0 in (like.shape or ()):  # onnxruntime's optimiser drops an Expand from size 1 to size 0.
            return self.full(self.shape(like), 0, x)
        result = self.Expand(x, self.shape(like))
        result.known = Type(x.type.dtype, like.shape)
        return result

    def transpose(self, x: Value, perm: Iterable[int]) -> Value:
        """Transpose, unless the permutation changes nothing."""
        order = list(perm)
        order = [axis % len(order) for axis in order]
        return x if order == sorted(order) else self.Transpose(x, perm=order)

    def move_axis(self, x: Value, source: int, destination: int) -> Value:
        """Move one axis, keeping the order of the others."""
        order = list(range(x.rank))
        order.insert(destination % x.rank, order.pop(source))
        return self.transpose(x, order)

    def slice(self, x: Value, axis: int, start: Size, stop: Size = END, step: int = 1) -> Value:
        """`x[start:stop:step]` along one axis."""
        return self.Slice(x, [start], [stop], [axis], None if step == 1 else [step])

    def split(self, x: Value, axis: int, count: int) -> list[Value]:
        """`x` cut into equal parts along one axis."""
        return self.multi("Split", count, x, axis=axis, num_outputs=count)

    def sum(self, x: Value, axes: Iterable[int] | Value | None = None, *, keepdims: bool = False) -> Value:
        """The sum over some axes. None means all of them, and an empty list means none."""
        if isinstance(axes, Value):
            return self.ReduceSum(x, axes, keepdims=keepdims, noop_with_empty_axes=1)
        if axes is None:
            return self.ReduceSum(x, keepdims=keepdims)
        # onnxruntime ignores negative axes when the tensor is empty.
        axes = [axis if x.shape is None else axis % x.rank for axis in axes]
        return self.ReduceSum(x, axes, keepdims=keepdims) if axes else x

    def collapse_sum_to(self, g: Value, shape: Sequence[int]) -> Value:
        """Sum `g` back to a static shape that broadcasts to its own: a ReduceSum and a Reshape at most."""
        shape = tuple(shape)
        if g.shape is None:  # Fold the unknown leading axes into one.
            tail = [self.shape(g, -len(shape))] if shape else []
            lead = self.ReduceProd(self.shape(g, 0, -len(shape) or None))
            g = self.hint(self.reshape(g, [lead, *tail]), (None,) * (len(shape) + 1))
        extra = g.rank - len(shape)
        tail_sizes = (g.shape or ())[max(extra, 0) :]
        if extra < 0 or any(
            type(n) is int and m not in (1, n) for m, n in zip(shape, tail_sizes, strict=True)
        ):
            raise InputError(f"the shape {shape} does not broadcast to {g.shape}")
        inner = [extra + i for i, size in enumerate(shape) if size == 1 and tail_sizes[i] != 1]
        if not inner and not extra:
            return g
        total = self.sum(g, [*range(extra), *inner], keepdims=not extra)
        if inner and extra:
            total = self.Reshape(total, list(shape), allowzero=1 if 0 in shape else None)
        total.known = Type(g.type.dtype, shape)
        return total

    def collapse_sum_like(self, g: Value, x: Value) -> Value:
        """Sum `g` back to the run-time shape of `x`, undoing a broadcast."""
        if same_shape(g, x):
            return g
        if (static := x.static_shape) is not None:
            return self.collapse_sum_to(g, static)
        if g.shape is None or x.shape is None:
            return self._collapse_any_rank(g, x)
        extra = g.rank - x.rank
        axes, split = list(range(extra)), [self.dim(g, axis) for axis in range(extra)]
        for axis, (size, spread) in enumerate(zip(x.shape, g.shape[extra:], strict=True)):
            full = self.dim(g, extra + axis)
            if type(size) is not int and spread != 1 and (size is None or size != spread):
                # Only run time knows if this size is 1. Split the axis in (copies, size) and sum the first.
                own = self.dim(x, axis)
                axes.append(len(split))
                split += [self.Where(self.Equal(own, 1), self.ints([full]), 1), own]
            else:
                axes += [len(split)] if size == 1 and spread != 1 else []
                split.append(full)
        if len(split) > g.rank:
            g = self.reshape(g, split)
        if len(split) - len(axes) == x.rank or len(split) == x.rank:
            total = self.sum(g, axes, keepdims=len(split) == x.rank)
        else:
            total = self.reshape_like(self.sum(g, axes), x)
        return total if total is g else self.hint(total, x.shape)

    def _collapse_any_rank(self, g: Value, x: Value) -> Value:
        shape = self.shape(x)
        missing = self.Shape(self.shape(g)) - self.Shape(shape)
        padded = self.Concat(self.full(missing, 1, INT64), shape, axis=0)
        axes = self.Reshape(self.NonZero(self.Equal(padded, 1)), [-1])
        return self.reshape_like(self.sum(g, axes, keepdims=True), x)

    def branch(
        self, condition: Value, then: Callable[[], Sequence[Value]], otherwise: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """An If."""
        first, second = self.graph(then), self.graph(otherwise)
        return self.multi("If", len(first.outputs), condition, then_branch=first, else_branch=second)

    def scan(
        self,
        body: Callable[..., Sequence[Value]],
        states: Sequence[Value],
        scanned: Sequence[Value],
        *,
        reverse: bool = False,
    ) -> list[Value]:
        """A Scan over axis 0. `body(*states, *slices)` returns the new states, then slices to be stacked.

        With `reverse` it walks from the end, and the stacked results line up with the inputs.
        """
        slices = [Type(x.dtype, None if x.shape is None else x.shape[1:]) for x in scanned]
        graph = self.graph(body, *(state.type for state in states), *slices)
        attrs: dict[str, Any] = {"body": graph, "num_scan_inputs": len(scanned)}
        if reverse:
            attrs["scan_input_directions"] = [1] * len(scanned)
            attrs["scan_output_directions"] = [1] * (len(graph.outputs) - len(states)) or None
        return self.multi("Scan", len(graph.outputs), *states, *scanned, **attrs)

    def loop(self, count: Size, body: Callable[..., Sequence[Value]], states: Sequence[Value]) -> list[Value]:
        """A Loop of `count` trips. `body(index, *states)` returns the new states, then slices to be stacked.

        The states keep the shapes known of them; `hint` an alias with fewer sizes for one that changes.
        """
        types = [Type(INT64, ()), Type(BOOL, ()), *(state.type for state in states)]
        graph = self.graph(lambda index, going, *now: [going, *body(index, *now)], *types)
        return self.multi("Loop", len(graph.outputs) - 1, self.scalar(count), True, *states, body=graph)

    def map_sequences(self, function: Callable[..., Value], *sequences: Value) -> Value:
        """The sequence of `function(*elements)`, which has the type of the first sequence's elements."""

        def step(index: Value, done: Value) -> list[Value]:
            return [self.SequenceInsert(done, function(*(self.SequenceAt(s, index) for s in sequences)))]

        (result,) = self.loop(self.SequenceLength(sequences[0]), step, [self.empty_sequence(sequences[0])])
        result.known = forget_names(sequences[0].type)
        return result

    def empty_sequence(self, like: Value) -> Value:
        """A sequence without elements, for tensors with the dtype of `like`."""
        result = self.SequenceEmpty(dtype=like.dtype)
        result.known = Type(like.dtype, None, ("sequence",))
        return result

    def map_optionals(self, function: Callable[..., Value], *optionals: Value) -> Value:
        """An optional of `function(*elements)` if the first holds an element, or else an empty one."""
        return self.branch(
            self.OptionalHasElement(optionals[0]),
            lambda: [self.Optional(function(*map(self.OptionalGetElement, optionals)))],
            lambda: [self.Optional(type=optionals[0].type.element)],
        )[0]


def same_shape(first: Value, second: Value) -> bool:
    """Whether two values provably have one shape at run time."""
    shape = first.shape
    return first is second or (shape is not None and shape == second.shape and None not in shape)
