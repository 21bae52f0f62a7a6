"""One check of one backend on one subject, from the call to the verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import onnx

from gradcheck.autodiff import gradient_graph
from gradcheck.backends import Engine
from gradcheck.check import pinning
from gradcheck.check.answers import REFUSALS, Values, ask, refusal, verdict
from gradcheck.check.emitted import blame_operator
from gradcheck.check.leaves import leaves
from gradcheck.check.nodes import Culprit, Nodes
from gradcheck.check.pieces import describe, exposing, label
from gradcheck.check.subject import Subject
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.numeric import Judge
from gradcheck.numeric.precision import FLOAT64, KINK_RADIUS
from gradcheck.oracle import near_kink
from gradcheck.result import Result

# Flipped branches move a right float32 gradient of a deep network by up to 0.8 % of its norm.
# A judge that allows for that can rule out only gross faults.
_FLIPPED, _LOOSE = 0.01, 0.25


def examine(
    subject: Subject,
    engine: Engine,
    *,
    model: onnx.ModelProto | None = None,
    wrt: Sequence[str] | None = None,
    order: int = 1,
    locate: bool = True,
    on_culprit: Callable[[Culprit], None] | None = None,
) -> Result:
    """The verdict on a backend's gradients. Nothing that the backend does raises.

    `model` is a pose of the subject's model with the same value names, and `wrt` some of its variables.
    With `locate`, a failure is followed to the node at fault, which `on_culprit` receives.
    """
    model = subject.model if model is None else model
    wrt = subject.wrt if wrt is None else wrt
    try:
        subject.cotangents  # noqa: B018 - the oracle's refusal must not pass for the backend's
    except UnsupportedError as error:
        return Result("inconclusive", None, str(error))
    result = _Examination(subject, engine, model, wrt, on_culprit).run(locate)
    if order == 1 or not result:
        return result

    second = subject.second_order(wrt)
    posed = second.model if model is subject.model else gradient_graph(model, wrt, subject.of).model
    again = examine(second, engine, model=posed, locate=locate, on_culprit=on_culprit)
    return replace(
        again,
        message=f"second order: {again.message}" if again.message else result.message,
        judged=result.judged + again.judged,
        unjudged=result.unjudged + again.unjudged,
    )


class _Examination:
    def __init__(
        self,
        subject: Subject,
        engine: Engine,
        model: onnx.ModelProto,
        wrt: Sequence[str],
        on_culprit: Callable[[Culprit], None] | None,
    ) -> None:
        self.subject, self.engine, self.wrt, self.on_culprit = subject, engine, wrt, on_culprit
        self.model, self.masks = pinning.with_masks(subject, model)
        self.deep = pinning.is_deep(subject)
        self.pinned, self.observed = subject, False
        self.gradients: Values = {}

    def run(self, locate: bool) -> Result:
        result = self._whole()
        if result:
            return result
        suspect = result.status == "fail" or (self.deep and result.status == "inconclusive")
        if suspect and self.subject.is_compound and (locate or self.deep):
            result = self._by_node(result)
        if not locate or self.engine.mode != "lowered" or result.status in ("pass", "inconclusive"):
            return result
        line = blame_operator(self.subject, self.engine, self.model, self.wrt, result)
        return _adding(result, line) if line else result

    def _whole(self) -> Result:
        subject = self.subject
        model = exposing(self.model, self.masks.values())
        try:
            outputs, self.gradients = self._ask(model)
        except REFUSALS as error:
            return refusal(error)
        pins = {
            key: np.asarray(outputs[mask]).astype(bool)
            for key, mask in self.masks.items()
            if mask in outputs and np.shape(outputs[mask]) == subject.branches[key].shape
        }
        if self.deep:
            branches = pinning.observed_branches(subject, outputs)
            self.observed = branches is not None
            pins |= pinning.own_branches(subject) if branches is None else branches
        self.pinned = subject.pinned(pins) if pins else subject
        return verdict(self.pinned, outputs, self.gradients, self.wrt)

    def _ask(self, model: onnx.ModelProto) -> tuple[Values, Values]:
        if self.deep:
            try:
                watched = exposing(model, pinning.deciding_values(self.subject))
                return ask(self.subject, self.engine, watched, self.wrt)
            except REFUSALS:
                pass  # The further outputs may be all that it objects to.
        return ask(self.subject, self.engine, model, self.wrt)

    def _by_node(self, result: Result) -> Result:
        """Name the node at fault. In a deep network, nodes that all pass overrule a flipped branch."""
        try:
            nodes = Nodes(self.subject, self.engine, self.model, self.wrt)
        except InputError:
            return result
        wrong_value = result.reason in ("wrong-value", "imprecise", "nan", None)
        survey = nodes.in_place() if wrong_value else None
        watched = survey is not None and not survey.culprit and self._same_gradients(survey.gradients)
        if survey is None or not (survey.culprit or watched):
            survey = nodes.one_by_one()
        if culprit := survey.culprit:
            if self.on_culprit:
                self.on_culprit(culprit)
            where = "alone, at its real inputs" if culprit.reproduced else "only inside this graph"
            what = "output" if culprit.result.reason == "forward" else "gradient"
            lines = f"the first wrong {what} is that of the {describe(culprit.node)}, which fails {where}:"
            detail = "  " + culprit.result.message.replace("\n", "\n  ")
            # A fault in one branch is diluted in the whole, where it can look like mere imprecision.
            if result.status != "fail" or result.reason == "imprecise":
                result = replace(result, status="fail", reason=culprit.result.reason)
            return replace(_adding(result, f"{lines}\n{detail}"), node=label(culprit.node))
        if not (self.deep and wrong_value and survey.complete):
            return result
        return self._passed_by_node() if watched else self._allowing_for_branches(result)

    def _passed_by_node(self) -> Result:
        count = sum(
            x.size for x in leaves({name: self.subject.variables[name] for name in self.wrt}).values()
        )
        return Result("pass", None, "judged node by node: ties or rounding decide some branches", None, count)

    def _same_gradients(self, others: Values) -> bool:
        """Whether watching the nodes left the gradients under test as they were."""
        precision = self.subject.precision
        mine, theirs = (leaves({x: it.get(x) for x in self.wrt}) for it in (self.gradients, others))
        if mine.keys() != theirs.keys() or any(mine[name].shape != theirs[name].shape for name in mine):
            return False
        pairs = ((mine[name].astype(np.float64), theirs[name].astype(np.float64)) for name in mine)
        limit = precision.slack * precision.eps
        return all(np.linalg.norm(a - b) <= limit * np.linalg.norm(a) for a, b in pairs)

    def _allowing_for_branches(self, result: Result) -> Result:
        """The verdict when the whole is off, each node passes alone, and the backend shows no interior."""
        subject, precision = self.pinned, self.subject.precision
        if not near_kink(subject.evaluator, subject.inputs, KINK_RADIUS * precision.eps):
            return result
        loose = replace(precision, slack=max(precision.slack, _FLIPPED / precision.eps), resolution=_LOOSE)
        judge = Judge(subject.function, leaves(subject.cotangents), loose, subject.seed)
        close = judge.verdict(leaves({name: self.gradients[name] for name in self.wrt}))
        if close and not self.observed:
            return self._passed_by_node()
        tied = near_kink(subject.evaluator, subject.inputs, KINK_RADIUS * FLOAT64.eps)
        if not close and (not tied or (result.mismatch and result.mismatch.pattern)):
            return result
        line = "each node passes alone, and ties inside the graph may explain this; try other inputs"
        return replace(_adding(result, line), status="inconclusive", reason=None)


def _adding(result: Result, line: str) -> Result:
    return replace(result, message=f"{result.message}\n{line}" if result.message else line)
