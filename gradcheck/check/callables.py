"""Checking a Python function against its vector-Jacobian product."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import SkipTest

import numpy as np

from gradcheck.backends.values import to_value
from gradcheck.check.evidence import Evidence, Malformed, wrong_form
from gradcheck.check.inputs import as_array
from gradcheck.check.verdict import decide
from gradcheck.errors import BackendError, InputError, UnsupportedError
from gradcheck.numeric import (
    Array,
    Batch,
    Function,
    NumericGradient,
    batch_size,
    coarsest,
    draw_cotangents,
    is_float,
    precision_of,
)
from gradcheck.result import Result


def check_callable(
    fn: Callable[..., Any], inputs: object, vjp: Callable[..., Any], wrt: object, seed: int
) -> Result:
    """The verdict on `vjp(cotangent, *inputs)` as the gradient of `fn(*inputs)`."""
    return decide(_evidence(_Call(fn, _arguments(inputs)), vjp, wrt, seed))


def _evidence(call: "_Call", vjp: Callable[..., Any], wrt: object, seed: int) -> Evidence:
    variables = call.select(wrt)
    several, outputs = call.at_the_point()
    floats = {f"output {i}": y for i, y in enumerate(outputs) if is_float(y.dtype)}
    if not floats:
        raise InputError("there is nothing to differentiate: the function returns no float array")
    dtypes = {name: y.dtype for name, y in floats.items()}
    precision = coarsest([*dtypes.values(), *(call.arrays[name].dtype for name in variables)])
    function = call.as_function(variables, outputs)
    cotangents = draw_cotangents(function.outputs, dtypes, dict.fromkeys(dtypes, precision), seed)

    seeds = [call.wrap(cotangents.get(f"output {i}", np.zeros_like(y))) for i, y in enumerate(outputs)]
    try:
        with _quietly():
            claimed = vjp(tuple(seeds) if several else seeds[0], *call.arguments({}))
    except Exception as error:
        kind = UnsupportedError if isinstance(error, NotImplementedError | SkipTest) else BackendError
        return Evidence(refusal=kind(f"the vjp raised {type(error).__name__}: {error}"))

    gradients = {}
    for name, gradient in call.match(claimed, variables).items():
        like = call.arrays[name]
        try:
            array = None if gradient is None else np.asarray(to_value(gradient, copy=False))
        except (TypeError, ValueError):
            return Evidence(
                malformed=Malformed("gradient", name, "dtype", like.dtype, type(gradient).__name__)
            )
        exact = array is None or (array.dtype.kind in "iu" and not array.any())
        fine = exact or (
            array is not None and is_float(array.dtype) and not precision < precision_of(array.dtype)
        )
        if malformed := wrong_form("gradient", name, like, array, None if fine else like.dtype):
            return Evidence(malformed=malformed)
        gradients[name] = np.asarray(array)
    gradient = NumericGradient(function, cotangents, dict.fromkeys(variables, precision), seed)
    return Evidence(gradients=gradient.compare(gradients))


def _arguments(inputs: object) -> list[Any]:
    if inputs is None:
        raise InputError("a function needs its inputs: gradcheck(fn, (x, y), vjp=...)")
    several = isinstance(inputs, list) and all(hasattr(item, "shape") for item in inputs)
    return (
        [*inputs] if isinstance(inputs, tuple | list) and (several or isinstance(inputs, tuple)) else [inputs]
    )


@contextmanager
def _quietly() -> Iterator[None]:
    """Steps leave a function's domain on purpose, which is no reason to warn."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class _Call:
    """Calls a function with copies of its arguments, in the array library that they came in."""

    def __init__(self, fn: Callable[..., Any], given: Sequence[Any]) -> None:
        self.fn, self.given = fn, dict(zip(_names(fn, len(given)), given, strict=True))
        tensors = {k: x for k, x in self.given.items() if hasattr(x, "shape") or isinstance(x, float | list)}
        self.arrays = {name: as_array(f"argument {name}", x) for name, x in tensors.items()}
        self.floats = [name for name, x in self.arrays.items() if is_float(x.dtype)]
        libraries = {type(x).__module__.split(".")[0] for x in given}
        self.library = "torch" if "torch" in libraries else "jax" if "jaxlib" in libraries else "numpy"

    def select(self, wrt: object) -> list[str]:
        """The arguments to differentiate by."""
        if not self.floats:
            raise InputError("there is no float argument to differentiate by; write 1.0 rather than 1")
        if wrt is None:
            return self.floats
        names = list(self.given)
        items: list[Any] = [*wrt] if isinstance(wrt, list | tuple) else [wrt]
        chosen = [names[it] if isinstance(it, int) and 0 <= it < len(names) else it for it in items]
        if not chosen or any(name not in self.floats for name in chosen):
            raise InputError(
                f"`wrt` must name or number float arguments ({', '.join(self.floats)}), not {wrt!r}"
            )
        return list(dict.fromkeys(chosen))

    def wrap(self, array: Array) -> Any:
        """A copy of an array, in the caller's library."""
        if self.library == "jax":
            return sys.modules["jax"].numpy.array(array)
        if self.library == "torch":
            torch = sys.modules["torch"]
            if array.dtype.name == "bfloat16":
                return torch.tensor(array.astype(np.float32)).bfloat16()
            return torch.from_numpy(np.array(array))
        return np.array(array)

    def arguments(self, changed: dict[str, Array]) -> list[Any]:
        arrays = self.arrays | changed
        return [self.wrap(arrays[name]) if name in arrays else x for name, x in self.given.items()]

    def __call__(self, changed: dict[str, Array]) -> tuple[bool, list[Array]]:
        result = self.fn(*self.arguments(changed))
        several = isinstance(result, tuple) or (
            isinstance(result, list)
            and all(isinstance(y, np.ndarray) or hasattr(y, "detach") for y in result)
        )
        return several, [np.asarray(to_value(y)) for y in (result if several else [result])]

    def at_the_point(self) -> tuple[bool, list[Array]]:
        """Whether the function returns several outputs, and their values."""
        errors = []
        for self.library in dict.fromkeys([self.library, "numpy"]):  # noqa: B020
            try:
                with _quietly():
                    return self({})
            except Exception as error:
                errors.append(error)
        first = errors[0]
        raise InputError(f"the function raised {type(first).__name__} at its inputs: {first}") from first

    def as_function(self, variables: list[str], outputs: list[Array]) -> Function:
        """The function in float64, or in its own types if it takes no others."""
        kept = [index for index, y in enumerate(outputs) if is_float(y.dtype)]
        wide = {name: self.arrays[name].astype(np.float64) for name in self.floats}
        dtypes: dict[str, Any] = dict.fromkeys(wide, np.float64)

        def run(values: dict[str, Array]) -> list[Array]:
            results = self({name: np.asarray(x, dtypes[name]) for name, x in values.items()})[1]
            return [results[index] for index in kept]

        try:
            with self._in_float64():
                base = run(wide)
        except Exception:
            dtypes = {name: self.arrays[name].dtype for name in wide}
            base = [outputs[index] for index in kept]

        def evaluate(batch: Batch) -> list[Array]:
            results = [np.full((batch_size(batch), *y.shape), np.nan) for y in base]
            moved = {name: rows for name, rows in zip(variables, batch, strict=True) if rows is not None}
            with self._in_float64():
                for point in range(batch_size(batch)):
                    try:
                        values = run(wide | {name: rows[point] for name, rows in moved.items()})
                    except Exception:
                        continue  # Outside the function's domain.
                    for result, y in zip(results, values, strict=True):
                        if y.shape == result.shape[1:] and y.dtype.kind != "c":
                            result[point] = y
            return results

        eps = coarsest([*dtypes.values(), *(y.dtype for y in base)]).eps
        return Function(evaluate, {x: wide[x] for x in variables}, [f"output {i}" for i in kept], eps)

    @contextmanager
    def _in_float64(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(_quietly())
            if (enable := getattr(sys.modules.get("jax"), "enable_x64", None)) is not None:
                stack.enter_context(enable(True))
            yield

    def match(self, claimed: Any, variables: list[str]) -> dict[str, Any]:
        """The vjp's answer by argument. It may cover all arguments, the float ones, or those in question."""
        lone = not isinstance(claimed, tuple | list) or (
            isinstance(claimed, list) and len(variables) == 1 and all(np.isscalar(x) for x in claimed)
            and np.shape(claimed) == self.arrays[variables[0]].shape
        )  # fmt: skip
        items = [claimed] if lone else list(claimed)
        for names in (list(self.given), self.floats, variables):
            if len(items) == len(names):
                return {name: items[names.index(name)] for name in variables}
        if len(items) > len(self.given):
            raise InputError(f"the vjp returned {len(items)} gradients for {len(self.given)} arguments")
        by_name = dict(zip(self.given, items, strict=False))
        return {name: by_name.get(name) for name in variables}


def _names(fn: Callable[..., Any], count: int) -> list[str]:
    """The names of a function's first parameters, or x0, x1, ... if it does not show them."""
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    names = [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
    if len(names) >= count:
        return names[:count]
    return ["x"] if count == 1 else [f"x{index}" for index in range(count)]
