"""One check of one function: each mode of its autodiff in turn, and then those of its derivatives."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from gradcheck.check.evidence import Evidence
from gradcheck.check.functions.arguments import flat_function
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.forward import forward_evidence
from gradcheck.check.functions.libraries import Library, Tensors, joined, library_of, real_parts
from gradcheck.check.functions.problem import RANDOM, FunctionProblem, at_the_point, refusal
from gradcheck.check.functions.reverse import Backward, Extras, Reverse
from gradcheck.check.verdict import decide, in_turn
from gradcheck.errors import InputError
from gradcheck.numeric import draw_cotangents
from gradcheck.result import Result

Mode = Literal["reverse", "forward"]


def check_function(
    fn: Callable[..., Any], inputs: object, *, order: int, forward_ad: bool, seed: int, **options: Any
) -> Result:
    """The verdict on a function's own derivatives, or on the `vjp` and `jvp` among the options."""
    flat = flat_function(fn, inputs, **options)
    with flat.library.session():
        try:
            point = at_the_point(flat)
        except InputError:
            if not (flat.vjp and flat.library.has_autodiff):
                raise
            point, flat = _in_numpy(fn, inputs, options)
        # A JAX function takes NumPy's arrays too, and shows itself only by what it returns.
        if (
            not (flat.vjp or flat.jvp or flat.library.has_autodiff)
            and library_of(point[0].values()).name == "JAX"
        ):
            flat = flat_function(fn, inputs, library=library_of(point[0].values()), **options)
            point = at_the_point(flat)
        automatic = flat.library.has_autodiff
        if not (automatic or flat.vjp or flat.jvp):
            raise InputError(
                "a function needs its gradient: pass vjp=lambda g, *inputs: ..., or torch or JAX tensors"
            )
        if not automatic and (order > 1 or (forward_ad and not flat.jvp)):
            raise InputError(
                "`order=2` and `forward_ad` are for ONNX models, and for torch or JAX tensors; or pass jvp="
            )
        modes: list[Mode] = ["reverse"] * bool(automatic or flat.vjp)
        modes += ["forward"] * bool(forward_ad or flat.jvp)
        return examine_function(flat, modes, seed, order=order, point=point)


def _in_numpy(fn: Callable[..., Any], inputs: object, options: Any) -> tuple[Any, FlatFunction]:
    """A NumPy function may be given a framework's tensors."""
    flat = flat_function(fn, inputs, library=Library(), **options)
    return at_the_point(flat), flat


def examine_function(
    flat: FlatFunction,
    modes: Sequence[Mode],
    seed: int = 0,
    *,
    order: int = 1,
    derived: Sequence[Mode] = ("reverse",),
    extras: Extras | None = None,
    may_be_empty: bool = False,
    point: tuple[Tensors, list[int]] | None = None,
) -> Result:
    """The verdict on some modes, inside the library's session. Higher orders check the `derived` modes so."""
    results: list[Result] = []
    for place, level, evidence in _evidence(flat, modes, derived, order, seed, extras or Extras(), point):
        results.append(decide(replace(evidence, may_be_empty=may_be_empty or evidence.may_be_empty)))
        result = replace(in_turn(results, place), order=level)
        if not result:
            break
    return result


def _evidence(
    flat: FlatFunction,
    modes: Sequence[Mode],
    derived: Sequence[Mode],
    order: int,
    seed: int,
    extras: Extras,
    point: tuple[Tensors, list[int]] | None = None,
) -> Iterator[tuple[str, int, Evidence]]:
    """That of each check, with the words for where it is made and the order of its derivative."""
    outputs, sizes = point or at_the_point(flat)
    if not outputs:
        if flat.is_derived:
            yield "", 1, Evidence(may_be_empty=True)  # No gradient depends on anything.
            return
        raise InputError("there is nothing to differentiate: the function returns no float array")
    back, untraced = None, []
    if "reverse" in modes:
        try:
            traced, back = _pulled_back(flat)
        except Exception as error:
            yield "", 1, refusal("the backward", error)
            return
        outputs = traced or outputs
        # Autodiff may decline some outputs. If it declines all, it claims that the gradient is zero.
        untraced = [name for name, y in traced.items() if not (flat.is_derived or flat.library.is_traced(y))]
        untraced *= len(untraced) < len(outputs)
    problem = FunctionProblem(
        flat, {name: y for name, y in outputs.items() if name not in untraced}, sizes, seed
    )
    if problem.function is None:
        yield "", 1, RANDOM
        return
    if back:
        reverse = Reverse(problem, back, extras)
        yield "", 1, replace(reverse.evidence(), untraced=tuple(untraced))
        if reverse.left_out:
            flat = replace(flat, variables=[x for x in flat.variables if x not in reverse.left_out])
            problem = FunctionProblem(flat, {name: outputs[name] for name in problem.outputs}, sizes, seed)
    if "forward" in modes:
        yield "forward mode", 1, forward_evidence(problem)
    for mode in derived if order > 1 else ():
        inner = problem.flat.derivative(_seeds(problem, mode), forward=mode == "forward")
        for place, level, evidence in _evidence(inner, modes, derived, order - 1, seed + 1, extras):
            yield f"second order{', ' + place if place else ''}", level + 1, evidence


def _pulled_back(flat: FlatFunction) -> tuple[Tensors, Backward]:
    """The outputs and the backward. The optional variables get no gradient if autodiff refuses them."""
    if flat.vjp:
        return {}, lambda seeds: flat.pullback(flat.fresh())[1](seeds)
    try:
        outputs, back = flat.pullback(flat.fresh())
        if flat.optional:
            back({name: flat.library.make(flat.library.to_array(y)) for name, y in outputs.items()})
            outputs, back = flat.pullback(flat.fresh())
        return outputs, back
    except Exception:
        if not flat.optional:
            raise
    outputs, part = flat.without_optional().pullback(flat.fresh())
    return outputs, lambda seeds: dict.fromkeys(flat.optional) | part(seeds)


def _seeds(problem: FunctionProblem, mode: Mode) -> Tensors:
    """The cotangents or the tangents at which a derivative is differentiated again."""
    flat = problem.flat
    if mode == "reverse":
        return problem.seeds(problem.cotangents)
    parts = real_parts({name: flat.arrays[name] for name in flat.variables})
    dtypes = {name: x.dtype for name, x in parts.items()}
    drawn = draw_cotangents(parts, dtypes, dict.fromkeys(parts, problem.precision), problem.seed)
    return {name: flat.library.make(joined(name, drawn)) for name in flat.variables}
