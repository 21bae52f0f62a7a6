"""What a check needs from an array library. The base class is NumPy, which has no autodiff."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from gradcheck.backends.values import to_value
from gradcheck.check.functions.programs import FunctionProgram, Survey
from gradcheck.check.functions.trees import holds_numbers
from gradcheck.errors import InputError
from gradcheck.numeric import Array, is_float_dtype

Tensors = dict[str, Any]
Forward = Callable[[Tensors], Tensors]
"""From a function's inexact tensors to its inexact outputs, both by path."""
Watched = tuple[Tensors, FunctionProgram | None]
"""The outputs of a call, and the operations behind them if the library shows those."""

# A framework's operation, with the Python around it, takes about as long as computing this many elements.
CALL_COST = 2**13


class Library:
    name = "NumPy"
    conjugates = False
    """Whether complex cotangents and gradients are the conjugates of PyTorch's."""
    has_strides = True
    has_autodiff = False
    shows_operations = False
    """Whether `watch` can give a program."""
    repeats_outputs = False
    """Whether a derivative rule computes the outputs anew, so that they may differ from the function's."""

    def __init__(self) -> None:
        self._borrowed: dict[int, tuple[Array, Array]] = {}
        """By identity: each of the caller's arrays, and a copy of its values."""
        self.has_strayed = True
        """Whether the last call may have left a function with other tensors than its caller's."""

    def is_tensor(self, value: Any) -> bool:
        return hasattr(value, "shape")

    def is_inexact(self, value: Any) -> bool:
        """Whether this is a tensor or a number that can have a gradient."""
        if package_of(value) == "torch":
            is_number = hasattr(value, "is_complex") and (value.is_floating_point() or value.is_complex())
            return is_number and value.itemsize > 1
        if holds_numbers(value):
            return any(map(self.is_inexact, value))
        if package_of(value) not in ("numpy", "jax") and self.is_tensor(value):
            value = self.to_array(value)
        dtype = getattr(value, "dtype", None)
        return isinstance(value, float | complex) or (
            isinstance(dtype, np.dtype) and (is_float_dtype(dtype) or dtype.kind == "c")
        )

    def to_array(self, tensor: Any) -> Array:
        return np.asarray(tensor if isinstance(tensor, np.ndarray) else to_value(tensor, copy=False))

    def make(self, array: Array, like: Any = None) -> Any:
        """A new tensor with the values and the dtype of `array`, and the type and the strides of `like`."""
        if isinstance(like, np.ndarray) and type(like) is not np.ndarray:
            return self.make(array, np.asarray(like)).view(type(like))
        if isinstance(like, np.ndarray) and like.size and not like.flags.c_contiguous:
            steps = [stride // like.itemsize for stride in like.strides]
            reach = [step * (size - 1) for step, size in zip(steps, like.shape, strict=True)]
            memory = np.zeros(1 + sum(map(abs, reach)), array.dtype)
            start = -sum(min(0, offset) for offset in reach) * array.itemsize
            view = np.ndarray(
                like.shape, array.dtype, memory, start, [step * array.itemsize for step in steps]
            )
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

    def beside(self, array: Array, tensor: Any, layout: Array | None = None) -> Any:
        """A cotangent or a tangent for a tensor, on its device and with the strides of `layout`."""
        return self.make(array, tensor if is_foreign(tensor) else layout)

    def borrow(self, tensor: Any) -> None:
        """Take note of one of the caller's arguments, which is to be as it was after the session."""
        if isinstance(tensor, np.ndarray):
            self._borrowed[id(tensor)] = tensor, np.array(tensor)

    def own(self, tensors: Tensors) -> Tensors:
        """The caller's own objects, with the values that they came with. Numbers and lists become arrays."""
        self._put_back(filter(None, (self._borrowed.get(id(x)) for x in tensors.values())))
        return {
            name: x if id(x) in self._borrowed else self.make(self.to_array(x), x)
            for name, x in tensors.items()
        }

    def borrow_function(self, fn: Any) -> None:
        """Take note of the modules that a function is or holds, if `watch` does not find them."""

    def reset(self) -> None:
        """Before each call: undo what earlier ones have left in the caller's modules."""

    @contextmanager
    def session(self) -> Iterator[None]:
        """Spans a check. Steps leave a function's domain on purpose, which is no reason to warn."""
        with np.errstate(all="ignore"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                yield
            finally:
                self._put_back(self._borrowed.values())

    @staticmethod
    def _put_back(pairs: Iterable[tuple[Array, Array]]) -> None:
        for array, values in pairs:
            if array.flags.writeable:
                np.copyto(np.asarray(array), values)

    def in_float64(self) -> AbstractContextManager[object]:
        return nullcontext()

    def would_leak(self, program: FunctionProgram | None) -> bool:
        """Whether a program that was made `in_float64` changes what the caller's own code does later."""
        return False

    def forget_traces(self) -> None:
        """Undo that, once nothing refers to the program."""

    def watch(
        self, run: Forward, tensors: Tensors, variables: Sequence[str], at: Callable[[bool], Tensors]
    ) -> Watched:
        """One call. `at(True)` gives further tensors at the point, and `at(False)` at another."""
        return run(tensors), None

    def survey(self, run: Forward, tensors: Tensors, variables: Sequence[str]) -> Survey:
        """For a library that `watch` gives a program: the types in a call with other tensors."""
        raise NotImplementedError

    def cost(self, sizes: Sequence[int]) -> int:
        """That of one step, in elements, if the function computes values of these sizes."""
        return sum(sizes) + CALL_COST * (len(sizes) + bool(sizes))

    def capture(self, run: Forward, tensors: Tensors, originals: Tensors) -> None:
        """Take note of the arguments that a function reads from its closure, and not from its parameters."""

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

    def pushforward(self, run: Forward, tensors: Tensors, tangents: Tensors) -> tuple[Tensors, Tensors]:
        """The outputs and their tangents."""
        raise NotImplementedError


def package_of(value: Any) -> str:
    """The package that defines a value's type, or the framework's type from which that derives."""
    return _package_of_type(type(value))  # type: ignore[arg-type]


@lru_cache
def _package_of_type(kind: type) -> str:
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    return next(
        (package for package in packages if package in ("torch", "jax", "jaxlib", "mlx", "numpy")),
        packages[0],
    ).removesuffix("lib")


def is_foreign(value: Any) -> bool:
    """Whether this is an array of a library that has no class here."""
    return hasattr(value, "shape") and package_of(value) not in ("torch", "jax", "numpy")


def library_of(values: Iterable[Any]) -> Library:
    """A framework is loaded only once one of its tensors appears."""
    packages = set(map(package_of, values))
    if "torch" in packages:
        from gradcheck.check.functions.torch_library import TorchLibrary

        return TorchLibrary()
    if "jax" in packages:
        from gradcheck.check.functions.jax_library import JaxLibrary

        return JaxLibrary()
    if "mlx" in packages:
        from gradcheck.check.functions.mlx_library import Mlx

        return Mlx()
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
