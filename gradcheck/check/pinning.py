"""Making the oracle follow the backend where the two may rightly part.

Each backend draws its own numbers and picks its own order, and rounding flips a few of a deep network's
millions of branches. With all of these pinned to the backend's, the model is smooth and the gradients agree.
"""

from collections.abc import Mapping

import numpy as np
import onnx

from gradcheck.check.interior import node_of
from gradcheck.check.pieces import UntypedError, excerpt
from gradcheck.check.problem import Problem
from gradcheck.errors import InputError
from gradcheck.numeric import Array
from gradcheck.oracle import Evaluator, RuntimeValue, Step
from gradcheck.protos import copy_of, namer

# With fewer branches than this, inputs that keep clear of all of them are easy to find, and the judge can
# afford to treat each kink in full.
_MANY_BRANCHES = 2048


def is_deep(problem: Problem) -> bool:
    """Whether the problem has too many kinks inside to be judged without pins."""
    if not problem.interior.is_chain or problem.function.cost < _MANY_BRANCHES:
        return False
    return sum(branches.size for branches in _own_branches(problem).values()) > _MANY_BRANCHES


def _own_branches(problem: Problem) -> dict[str, Array]:
    """Those that the oracle takes in the nodes that can follow another's, their further choices included."""
    names = {step.name for step in _piecewise(problem)}
    return {
        key: taken
        for key, taken in problem.interior.branches.items()
        if node_of(key) in names or key in names
    }


def _piecewise(problem: Problem) -> list[Step]:
    """The top-level nodes that can follow a branch."""
    steps = (event.step for key, event in problem.trace.events.items() if key in problem.interior.branches)
    fixed = (step for step in steps if step and step not in problem.open_steps and not step.kernel.pointwise)
    return [step for step in fixed if step.name in problem.trace.events]


def showing_choices(problem: Problem, model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[Step, str]]:
    """A pose in which each top-level node shows how it draws or orders, and the outputs that do so."""
    steps = {step.name: step for step in problem.open_steps if step.name in problem.trace.events}
    if not steps:
        return model, {}
    posed, shown, fresh = copy_of(model), {}, namer(model.graph)
    for node in posed.graph.node:
        if (step := steps.get(node.output[0])) and (index := step.kernel.shown_by) is not None:
            node.output.extend([""] * (index + 1 - len(node.output)))
            shown[step] = node.output[index] = node.output[index] or fresh(f"{step.name}_choice")
    return posed, shown


def deciding_values(problem: Problem) -> list[str]:
    """The computed values on which the branches of a deep network depend."""
    steps = _piecewise(problem) if is_deep(problem) else []
    return [name for step in steps for name in step.reads if name in problem.computed]


def shown_choices(
    problem: Problem, seen: Mapping[str, RuntimeValue], shown: Mapping[Step, str]
) -> dict[str, Array]:
    """The pins that follow from a backend's values. An order is taken only if it has the right items."""
    pins = {}
    for step, name in shown.items():
        own = problem.interior.branches.get(step.name)
        if own is not None and isinstance(given := seen.get(name), np.ndarray) and given.shape == own.shape:
            reordered = any(
                np.array_equal(np.sort(given, axis), np.sort(own, axis)) for axis in range(own.ndim)
            )
            pins[step.name] = own if step.kernel.unordered and not reordered else given.astype(own.dtype)
    return pins


def following(problem: Problem, seen: Mapping[str, RuntimeValue], shown: Mapping[Step, str]) -> Problem:
    """The problem pinned to what a backend's values show."""
    pins = shown_choices(problem, seen, shown)
    if is_deep(problem):
        observed = _observed_branches(problem, seen)
        pins |= observed or _own_branches(problem)
    if not pins:
        return problem
    pinned = problem.pinned(pins)
    try:
        pinned.interior  # noqa: B018 - a backend's draws may be ones on which the model does not run
    except InputError:
        return problem
    return pinned


def _observed_branches(problem: Problem, observed: Mapping[str, RuntimeValue]) -> dict[str, Array] | None:
    """The branches that follow from a backend's own values, or `None` if it did not show them all."""
    pins: dict[str, Array] = {}
    for step in _piecewise(problem):
        names, key = step.reads, step.name
        if any(name in problem.computed and name not in observed for name in names):
            return None
        values = problem.evaluator.run(problem.inputs, [x for x in names if x not in problem.computed])
        values |= {name: observed[name] for name in names if name in problem.computed}
        try:
            piece, feeds = excerpt(problem.model, [step.proto], values, names, {})
            piece.graph.output.add(name=key)
            pins |= Evaluator(piece).branches(feeds)
        except (InputError, UntypedError):
            return None
    own = _own_branches(problem)
    if any(key not in pins or pins[key].shape != taken.shape for key, taken in own.items()):
        return None
    return {key: pins[key] for key in own}
