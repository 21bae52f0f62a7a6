"""What a check needs from an array library. The base class is NumPy, which has no autodiff."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from gradcheck.backends.values import to_value
from gradcheck.errors import InputError
from gradcheck.numeric import Array

Tensors = dict[str, Any]
Forward = Callable[[Tensors], Tensors]
"""From a function's inexact tensors to its inexact outputs, both by path."""

# A framework's operation, with the Python around it, takes about as long as computing this many elements.
CALL_COST = 2**13


class Library:
    name = "NumPy"
    conjugates = False
    """Whether complex cotangents and gradients are the conjugates of PyTorch's."""
    has_strides = True
    has_autodiff = False

    def to_array(self, tensor: Any) -> Array:
        return np.asarray(tensor if isinstance(tensor, np.ndarray) else to_value(tensor, copy=False))

    def make(self, array: Array, like: Any = None) -> Any:
        """A new tensor with the values and the dtype of `array`, and the type and the strides of `like`."""
        if isinstance(like, np.ndarray) and like.size and not like.flags.c_contiguous:
            steps = [stride // like.itemsize for stride in like.strides]
            reach = [step * (size - 1) for step, size in zip(steps, like.shape, strict=True)]
            memory = np.zeros(1 + sum(map(abs, reach)), array.dtype)
            start = -sum(min(0, it) for it in reach) * array.itemsize
            view = np.ndarray(like.shape, array.dtype, memory, start, [it * array.itemsize for it in steps])
            view[...] = array
            if np.array_equal(view, array):  # Elements that share their memory cannot move apart.
                return view
        if is_foreign(like):
            try:
                return type(like)(np.array(array))
            except Exception as error:
                kind = f"{type(like).__module__}.{type(like).__name__}"
                advice = "pass NumPy arrays, and convert them in the function and its vjp"
                raise InputError(f"a {kind} cannot be made from a NumPy array ({error}); {advice}") from None
        return np.array(array)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Spans a check. Steps leave a function's domain on purpose, which is no reason to warn."""
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield

    def in_float64(self) -> AbstractContextManager[object]:
        return nullcontext()

    def capture(self, outputs: Tensors, originals: Sequence[Any]) -> None:
        """Take note of the arguments that a function reads from its closure, and not from its parameters."""

    def sizes(self, run: Forward, tensors: Tensors) -> tuple[Tensors, list[int]]:
        """The outputs, and the size of each value that is computed on the way, as far as it shows."""
        return run(tensors), []

    def plain(self, output: Any) -> Any:
        """An output in a layout and a type that NumPy has, with its derivatives kept."""
        return output

    def for_steps(self, run: Forward, variables: Sequence[str]) -> list[Forward]:
        """The ways to evaluate a function many times, fastest first."""
        return [run]

    def differentiable(self, tensor: Any) -> Any:
        """The tensor, ready for the library's own autodiff."""
        return tensor

    def is_traced(self, output: Any) -> bool:
        """Whether autodiff follows an output."""
        return True

    def pullback(
        self, run: Forward, tensors: Tensors, variables: Sequence[str], graph: bool = False
    ) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
        """The outputs, and the function from some of their cotangents to the gradients, or `None` for zero.

        With `graph`, the gradients can be differentiated again.
        """
        raise NotImplementedError

    def pushforward(self, run: Forward, tensors: Tensors, tangents: Tensors) -> Tensors:
        """The tangents of the outputs."""
        raise NotImplementedError


def home(value: Any) -> str:
    """The package that defines a value's type, or the framework's type from which that derives."""
    return _home_of(type(value))  # type: ignore[arg-type]


@lru_cache
def _home_of(kind: type) -> str:
    packages = [it.__module__.partition(".")[0] for it in kind.__mro__]
    return next(
        (it for it in packages if it in ("torch", "jax", "jaxlib", "numpy")), packages[0]
    ).removesuffix("lib")


def is_foreign(value: Any) -> bool:
    """Whether this is an array of a library that has no class here."""
    return hasattr(value, "shape") and home(value) not in ("torch", "jax", "numpy")


def library_of(values: Iterable[Any]) -> Library:
    """A framework is loaded only once one of its tensors appears."""
    homes = set(map(home, values))
    if "torch" in homes:
        from gradcheck.check.functions.torch_library import Torch

        return Torch()
    if "jax" in homes:
        from gradcheck.check.functions.jax_library import Jax

        return Jax()
    return Library()


def real_parts(arrays: Mapping[str, Array], conjugate: bool = False) -> dict[str, Array]:
    """The arrays, with a complex `z` as `z.real` and `z.imag`."""
    parts: dict[str, Array] = {}
    for name, x in arrays.items():
        if x.dtype.kind == "c":
            parts |= {f"{name}.real": x.real, f"{name}.imag": -x.imag if conjugate else x.imag}
        else:
            parts[name] = x
    return parts


def joined(name: str, parts: Mapping[str, Array], conjugate: bool = False) -> Array:
    """The inverse of `real_parts` for one array."""
    if name in parts:
        return parts[name]
    real, imaginary = parts[f"{name}.real"], parts[f"{name}.imag"]
    whole = np.array(real, np.result_type(real, np.complex64))
    whole.imag = -imaginary if conjugate else imaginary
    return whole
