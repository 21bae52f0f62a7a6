"""One check of one backend on one problem: gather the evidence, decide, and then add the blame."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx

from gradcheck.autodiff import gradient_graph
from gradcheck.backends import Engine
from gradcheck.check import pinning
from gradcheck.check.answers import Answer, answer, unconfirmed
from gradcheck.check.evidence import Culprit, Evidence, NodeEvidence
from gradcheck.check.leaves import leaves
from gradcheck.check.locate.emitted import blame_operator
from gradcheck.check.locate.nodes import Nodes, blame_node
from gradcheck.check.problem import Problem, Values
from gradcheck.check.second_run import OtherPoint, answer_after
from gradcheck.check.verdict import decide, in_turn
from gradcheck.errors import UnsupportedError
from gradcheck.numeric import NumericGradient, tolerance
from gradcheck.numeric.precision import FLOAT64, KINK_RADIUS
from gradcheck.oracle import near_kink
from gradcheck.progress import announce
from gradcheck.result import Result

OnCulprit = Callable[[Culprit, Problem], None]


def examine(
    subject: Problem,
    engine: Engine,
    *,
    model: onnx.ModelProto | None = None,
    wrt: Sequence[str] | None = None,
    order: int = 1,
    locate: bool = True,
    on_culprit: OnCulprit | None = None,
    other: OtherPoint | None = None,
) -> Result:
    """The verdict on a backend's gradients. Nothing that the backend does raises.

    `model` is a pose of the subject's model with the same value names, and `wrt` some of its variables.
    With `locate`, a failure is followed to the node at fault, which `on_culprit` receives with its problem.
    A prepared model also runs at the `other` point, and must not remember that.
    """
    model = subject.model if model is None else model
    wrt = subject.wrt if wrt is None else wrt
    announce("running the model in float64")
    try:
        subject.cotangents  # noqa: B018 - the oracle's refusal must not pass for the backend's
    except UnsupportedError as error:
        return decide(Evidence(invalid=str(error)))
    announce("holding the backend's gradients against finite differences")
    given = answer_after(other, subject, engine, model, wrt) if other else answer(subject, engine, model, wrt)
    result = decide(given.evidence)
    if (slip := unconfirmed(engine, result)) is not None:
        return slip
    if given.evidence.second_run:  # No node fails in a model of its own.
        return result
    evidence, deep = given.evidence, pinning.is_deep(subject)
    fault, doubt = evidence.gradients.fault, evidence.gradients.doubt
    # At a kink the chain rule may miss the derivative, but each of its links still needs a subgradient.
    unsure = doubt and (deep or (doubt.cause and doubt.cause.kind in ("kink", "undeclared")))
    if (evidence.malformed or fault or unsure or any(not y.cause for y in evidence.outputs)) and (
        locate or deep
    ):
        announce("watching the nodes")
        nodes = Nodes(subject, engine, model, wrt)
        evidence = replace(evidence, nodes=_by_node(nodes, given, deep))
        if on_culprit and (culprit := evidence.nodes.culprit) and (alone := nodes.problem_of(culprit.node)):
            on_culprit(culprit, alone)
        result = decide(evidence)

    if evidence.nodes.culprit:
        result = blame_node(result, evidence.nodes.culprit)
    if locate and engine.mode == "lowered" and result.status not in ("pass", "inconclusive"):
        result = blame_operator(result, subject, engine, model, wrt)
    if order == 1 or not result:
        return result

    second = subject.second_order(wrt)
    posed = second.model if model is subject.model else gradient_graph(model, wrt, subject.of).model
    again = examine(second, engine, model=posed, locate=locate, on_culprit=on_culprit)
    return replace(in_turn([result, again], "second order"), order=2)


def _by_node(nodes: Nodes, given: Answer, deep: bool) -> NodeEvidence:
    """Look for the node at fault. In a deep network there may be none, but only a flipped branch."""
    gradients, holds = given.evidence.gradients, False
    if (gradients.fault or gradients.doubt) and (watched := nodes.in_place()):
        found, seen = watched
        holds = not found.culprit and _same_gradients(given, seen, nodes.wrt)
        # In a small graph the whole has the last word: its links can excuse it, but not make it pass.
        if found.culprit or (deep and holds and found.chain):
            return found
    culprit, complete = nodes.one_by_one()
    explain = deep and complete and gradients.fault is not None and _branches_explain(given)
    return NodeEvidence(culprit, links_hold=holds and not culprit, branches_explain=explain)


def _same_gradients(given: Answer, others: Values, wrt: Sequence[str]) -> bool:
    """Whether watching the nodes left the gradients under test as they were."""
    mine, theirs = (leaves({x: it.get(x) for x in wrt}) for it in (given.gradients, others))
    if mine.keys() != theirs.keys() or any(mine[name].shape != theirs[name].shape for name in mine):
        return False
    for name, precision in given.problem.precisions.items():
        if name in mine and not np.array_equal(np.isfinite(mine[name]), np.isfinite(theirs[name])):
            return False
        a, b = (
            np.nan_to_num(np.asarray(it.get(name, 0), float), posinf=0, neginf=0) for it in (mine, theirs)
        )
        if np.linalg.norm(a - b) > tolerance.rounding(float(np.linalg.norm(a)), precision):
            return False
    return True


def _branches_explain(given: Answer) -> bool:
    """Whether the whole is off by no more than flipped branches explain, or has ties and no pattern."""
    problem, fault = given.problem, given.evidence.gradients.fault
    if not near_kink(problem.evaluator, problem.inputs, KINK_RADIUS * problem.precision.eps):
        return False
    loose = {name: tolerance.with_flipped_branches(it) for name, it in problem.precisions.items()}
    gradient = NumericGradient(problem.function, leaves(problem.cotangents), loose, problem.seed)
    if not gradient.compare(leaves(given.gradients)).fault:
        return True
    tied = near_kink(problem.evaluator, problem.inputs, KINK_RADIUS * FLOAT64.eps)
    return tied and not (fault and fault.mismatch.pattern)
