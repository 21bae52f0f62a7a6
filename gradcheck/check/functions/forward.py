"""The evidence on a function's forward mode.

The cotangents times the outputs' tangents are a claim about one slope, so the judge of gradients serves.
"""

from dataclasses import replace

import numpy as np

from gradcheck.check.evidence import Evidence, wrong_form
from gradcheck.check.forward import GROUPS, seeds, steps_of, weighed, with_grouped
from gradcheck.check.functions.libraries import joined, real_parts
from gradcheck.check.functions.problem import FunctionProblem, refusal
from gradcheck.check.functions.reference import Arrays
from gradcheck.errors import InputError
from gradcheck.numeric import Array, Batch, Function, signed_uniform
from gradcheck.numeric.probes import step_scales

# Each tangent takes a call. A tensor up to this size gets one for each element, and a larger one `GROUPS`.
_SMALL = 64


def forward_evidence(problem: FunctionProblem) -> Evidence:
    assert problem.function is not None
    function, rng = problem.function, np.random.default_rng([problem.seed, 0, 2])
    own = real_parts({name: problem.flat.arrays[name] for name in problem.flat.variables})
    weights = {}
    for name, x in own.items():
        sizes = step_scales(function, name, slice(None)) if x.size > _SMALL else 1
        weights[name] = (np.nan_to_num(sizes, posinf=0) * signed_uniform(rng, x.size)).astype(x.dtype)
    still = {name: np.zeros_like(x) for name, x in own.items()}
    try:
        # Where a slope is infinite, even a tangent of zero gives NaN.
        lost = {y: ~np.isfinite(it) for y, it in _tangents(problem, still).items()}
        claims = {}
        for name, x in own.items():
            slopes = []
            for tangent in seeds(weights[name], x.size if x.size <= _SMALL else GROUPS):
                found = _tangents(problem, still | {name: tangent.reshape(x.shape)})
                for y, part in problem.parts.items():
                    if malformed := wrong_form("tangent", y, part, found.get(y)):
                        return Evidence(malformed=malformed)
                kept = {y: np.where(lost[y], 0, g.astype(float)) for y, g in problem.cotangents.items()}
                slopes.append(weighed(found, kept))
            if x.size > _SMALL:
                claims[steps_of(name)] = np.array(slopes)
            else:
                claims[name] = (np.array(slopes) / weights[name].astype(float)).reshape(x.shape)
    except InputError:
        raise
    except Exception as error:
        return refusal("the jvp", error)
    large = {name: it.astype(float) for name, it in weights.items() if it.size > _SMALL}
    gradient = (
        problem.gradient_for(problem.cotangents, _in_groups(function, large)) if large else problem.gradient
    )
    return with_grouped(problem.weigh(gradient, claims), {name: it.size for name, it in large.items()})


def _tangents(problem: FunctionProblem, parts: Arrays) -> Arrays:
    """The outputs' tangents by real part. A library gives none for an output that does not move."""
    flat, library = problem.flat, problem.flat.library
    found = flat.pushforward(
        flat.fresh(), {name: library.make(joined(name, parts)) for name in flat.variables}
    )
    given = {y: library.to_array(it) for y in problem.outputs if (it := found.get(y)) is not None}
    return real_parts(
        given if flat.jvp else {y: np.zeros_like(it) for y, it in problem.outputs.items()} | given
    )


def _in_groups(function: Function, weights: Arrays) -> Function:
    """The function of how far each group of a large variable has moved along its weights, plus 1."""
    point = {
        steps_of(x) if x in weights else x: np.ones(GROUPS) if x in weights else it
        for x, it in function.point.items()
    }

    def evaluate(batch: Batch) -> list[Array]:
        moved = {}
        for name, rows in zip(function.point, batch, strict=True):
            if rows is not None and name in weights:
                steps = (rows - 1)[:, np.arange(weights[name].size) % GROUPS]
                moved[name] = function.flat[name] + steps * weights[name]
            elif rows is not None:
                moved[name] = rows
        return list(function.evaluate(function.batch(moved)))

    return replace(function, evaluate=evaluate, point=point, work=function.cost)
