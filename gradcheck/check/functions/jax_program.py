"""A JAX function as the equations of its jaxpr."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from gradcheck.check.functions.libraries import Forward, Tensors
from gradcheck.check.functions.programs import Interim, Paths, Survey, Visit
from gradcheck.numeric import FLOAT64, Array, Precision, is_float_dtype, precision_of

# The primitives that only call a jaxpr, and whether they bring a derivative of their own.
_CALLS = {
    "jit": False,
    "closed_call": False,
    "remat2": False,
    "custom_jvp_call": True,
    "custom_vjp_call": True,
}


@dataclass(frozen=True)
class _Step:
    """An equation, with numbers for its values."""

    equation: Any
    inputs: Sequence[int]
    outputs: Sequence[int]
    link: int | None


class JaxProgram:
    """It raises if the function cannot be traced, as with Python control flow on its values."""

    is_compiled = True

    def __init__(self, run: Forward, tensors: Tensors, variables: Sequence[str]) -> None:
        self._variables = list(variables)

        def of_variables(*values: Any) -> Tensors:
            return run(tensors | dict(zip(variables, values, strict=True)))

        closed, shapes = jax.make_jaxpr(of_variables, return_shape=True)(
            *(tensors[name] for name in variables)
        )
        self._numbers, self._steps = count(len(variables)), list[_Step]()
        self._constants: dict[int, Any] = {}
        ends = self._inline(closed.jaxpr, closed.consts, range(len(variables)), None)
        self._outputs = dict(zip(sorted(shapes), ends, strict=True))
        starts = enumerate(closed.jaxpr.invars)
        self._paths = {index: Paths({_precision(x.aval) or FLOAT64: 1 << index}) for index, x in starts}
        sizes, types = [], set[Precision]()
        for step in self._steps:
            if sources := [self._paths[number] for number in step.inputs if number in self._paths]:
                if step.equation.primitive.name == "stop_gradient" and step.link is None:
                    sources = [source.detached(len(variables)) for source in sources]
                inner = {FLOAT64, *_precisions_in(step.equation)}
                for number, output in zip(step.outputs, step.equation.outvars, strict=True):
                    own = _precision(output.aval)
                    self._paths[number] = Paths.through(sources, max(own, *inner)) if own else Paths()
                    types |= inner | {own or FLOAT64}
                    sizes.append(getattr(output.aval, "size", 0))
        outputs = {name: self._paths.get(number, Paths()) for name, number in self._outputs.items()}
        self.survey = Survey.of(variables, outputs, sizes, types)

    @property
    def is_whole(self) -> bool:
        """A trace misses nothing. An opaque call keeps its own type, and then `run` raises."""
        return True

    @property
    def holds_wide_arrays(self) -> bool:
        """Whether it closes over NumPy arrays that have 64 bits only if JAX is told to keep those."""
        arrays = (x for x in self._constants.values() if isinstance(x, np.ndarray) and x.ndim)
        return any(x.real.itemsize == 8 for x in arrays)

    def run(self, variables: Mapping[str, Array], visit: Visit | None) -> Mapping[str, Array]:
        with jax.enable_x64(True):
            self._fixed, self._varying  # noqa: B018 - outside any trace
            outputs = self._interpreted(variables, visit) if visit else self._compiled(dict(variables))
        return {name: np.asarray(y, _wide(y.dtype)) for name, y in outputs.items()}

    @cached_property
    def _compiled(self) -> Forward:
        return compiled(lambda variables: self._interpreted(variables, None))

    def _interpreted(self, variables: Mapping[str, Array], visit: Visit | None) -> Tensors:
        values = self._fixed | {number: variables[name] for number, name in enumerate(self._variables)}
        for step, params in self._varying:
            inputs = [values[number] for number in step.inputs]
            results = _precisely(step.equation, params, inputs)
            precisions = [_precision(output.aval) for output in step.equation.outvars]
            for index, (number, result) in enumerate(zip(step.outputs, results, strict=True)):
                if visit and (precisions[index] or result.dtype.kind in "biu"):
                    interim = Interim(number, precisions[index], step.link, not any(precisions))
                    result = visit(
                        interim, np.asarray(result), partial(_rounded, step.equation, inputs, index)
                    )
                values[number] = result
        return {name: values[number] for name, number in self._outputs.items()}

    @cached_property
    def _fixed(self) -> dict[int, Any]:
        """The values that depend on no variable, as their own types make them."""
        values = dict(self._constants)
        for step in self._steps:
            if self._paths.keys().isdisjoint(step.inputs):
                inputs = [values[number] for number in step.inputs]
                values.update(
                    zip(step.outputs, _bind(step.equation, step.equation.params, inputs), strict=True)
                )
        return values

    @cached_property
    def _varying(self) -> list[tuple[_Step, dict[str, Any]]]:
        steps = (step for step in self._steps if not self._paths.keys().isdisjoint(step.inputs))
        return [(step, _wide_params(step.equation)) for step in steps]

    def _inline(
        self, jaxpr: Any, consts: Sequence[Any], inputs: Sequence[int], link: int | None
    ) -> list[int]:
        """Add a jaxpr's equations, with each call replaced by its body. Gives the numbers of its outputs."""
        numbers = dict(zip(jaxpr.invars, inputs, strict=True))
        numbers.update(zip(jaxpr.constvars, map(self._constant, consts), strict=True))

        def number_of(atom: Any) -> int:
            return (
                self._constant(np.asarray(atom.val, atom.aval.dtype))
                if isinstance(atom, Literal)
                else numbers[atom]
            )

        for equation in jaxpr.eqns:
            given = list(map(number_of, equation.invars))
            if equation.primitive.name in _CALLS:
                inner = next(self._numbers) if link is None and _CALLS[equation.primitive.name] else link
                made = self._inline(*_body(equation), given, inner)
            else:
                made = [next(self._numbers) for _ in equation.outvars]
                self._steps.append(_Step(equation, given, made, link))
            numbers.update(zip(equation.outvars, made, strict=True))
        return list(map(number_of, jaxpr.outvars))

    def _constant(self, value: Any) -> int:
        number = next(self._numbers)
        self._constants[number] = value
        return number


def compiled(run: Forward) -> Forward:
    """It is traced anew, and runs too few times to repay an optimising compiler."""
    return jax.jit(lambda tensors: run(tensors), compiler_options={"xla_backend_optimization_level": 0})


def _body(equation: Any) -> tuple[Any, Sequence[Any]]:
    body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
    return (body.jaxpr, body.consts) if isinstance(body, ClosedJaxpr) else (body, ())


def _precision(aval: Any) -> Precision | None:
    dtype = getattr(aval, "dtype", None)
    if not isinstance(dtype, np.dtype):
        return None
    real = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    return precision_of(real) if is_float_dtype(real) else None


def _precisions_in(equation: Any) -> Iterator[Precision]:
    """Those of the values inside a loop, a branch or a kernel."""
    for jaxpr in jax.extend.core.jaxprs_in_params(equation.params):
        for inner in jaxpr.eqns:
            yield from filter(
                None, (_precision(output.aval) for output in inner.outvars if not output.aval.weak_type)
            )
            yield from _precisions_in(inner)


def _wide(dtype: Any) -> Any:
    if not isinstance(dtype, np.dtype):
        return dtype
    return (
        np.dtype(np.complex128)
        if dtype.kind == "c"
        else np.dtype(np.float64)
        if is_float_dtype(dtype)
        else dtype
    )


def _as(value: Any, dtype: Any) -> Any:
    if not isinstance(dtype, np.dtype) or value.dtype == dtype:
        return value
    return value.astype(dtype) if isinstance(value, jax.core.Tracer) else np.asarray(value).astype(dtype)


def _bind(equation: Any, params: Mapping[str, Any], inputs: Sequence[Any]) -> list[Any]:
    results = equation.primitive.bind(*inputs, **params)
    return list(results) if equation.primitive.multiple_results else [results]


def _rounded(equation: Any, inputs: Sequence[Any], index: int) -> Array:
    """One result of an equation in its own types."""
    narrow = [_as(x, atom.aval.dtype) for x, atom in zip(inputs, equation.invars, strict=True)]
    result = _bind(equation, equation.params, narrow)[index]
    return np.asarray(result).astype(_wide(result.dtype))


def _precisely(equation: Any, params: Mapping[str, Any], inputs: Sequence[Any]) -> list[Any]:
    if equation.primitive.name == "bitcast_convert_type":  # Bits mean something only in their own type.
        (bits,) = _bind(equation, equation.params, [_as(inputs[0], equation.invars[0].aval.dtype)])
        return [_as(bits, _wide(bits.dtype))]
    if equation.primitive.name == "reduce_precision":
        return [_as(inputs[0], _wide(inputs[0].dtype))]
    results = _bind(equation, params, [_as(x, _wide(x.dtype)) for x in inputs])
    if any(result.dtype != _wide(result.dtype) for result in results):
        raise TypeError(f"{equation.primitive.name} does not run in float64")
    return results


def _wide_params(equation: Any) -> dict[str, Any]:
    return {name: _wide_param(value) for name, value in equation.params.items()}


def _wide_param(value: Any) -> Any:
    """Types are widened, and the bodies of loops and branches traced anew."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        jaxpr, consts = (value.jaxpr, value.consts) if isinstance(value, ClosedJaxpr) else (value, ())
        inputs = [jax.ShapeDtypeStruct(x.aval.shape, _wide(x.aval.dtype)) for x in jaxpr.invars]
        traced = jax.make_jaxpr(partial(_evaluate, jaxpr, consts))(*inputs)
        return traced if isinstance(value, ClosedJaxpr) else traced.jaxpr
    if isinstance(value, tuple) and any(isinstance(item, Jaxpr | ClosedJaxpr) for item in value):
        items = map(_wide_param, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return _wide(value)


def _evaluate(jaxpr: Any, consts: Sequence[Any], *inputs: Any) -> list[Any]:
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))

    def value_of(atom: Any) -> Any:
        value = np.asarray(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else values[atom]
        return _as(value, _wide(value.dtype))

    for equation in jaxpr.eqns:
        given = list(map(value_of, equation.invars))
        if equation.primitive.name in _CALLS:
            made = _evaluate(*_body(equation), *given)
        else:
            made = _precisely(equation, _wide_params(equation), given)
        values.update(zip(equation.outvars, made, strict=True))
    return [jnp.asarray(value_of(atom)) for atom in jaxpr.outvars]
