"""Gradients that exist, but that ONNX does not ask of an engine."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from gradcheck.check.answers import weigh, weigh_gradients
from gradcheck.check.containers import leaves
from gradcheck.check.evidence import Evidence
from gradcheck.check.problem import Problem
from gradcheck.check.subject import Answer, Arrays


def withheld_in(problem: Problem, answer: Answer, optional: Collection[str]) -> tuple[str, ...]:
    """The optional variables for which the answer has only zeros, where finite differences do not."""
    withheld = []
    for name in optional:
        claims = _claims_on([name], problem, answer)
        if claims and not any(claim.any() for claim in claims.values()):
            found = weigh_gradients(problem, replace(answer, gradients=claims), [name]).gradients
            if found.fault or found.doubt:
                withheld.append(name)
    return tuple(withheld)


def weigh_without(withheld: Sequence[str], problem: Problem, answer: Answer, wrt: Sequence[str]) -> Evidence:
    """The evidence on the outputs, and on the gradients that the engine did give."""
    if not withheld:
        return weigh(problem, answer, wrt)
    given = [name for name in wrt if name not in withheld]
    rest = replace(answer, gradients=_claims_on(given, problem, answer))
    return replace(weigh(problem, rest, given), withheld=tuple(withheld))


def _claims_on(variables: Sequence[str], problem: Problem, answer: Answer) -> Arrays:
    tensors = leaves({name: problem.variables[name] for name in variables})
    labels = set(map(answer.claim_on, tensors))
    return {label: claim for label, claim in answer.gradients.items() if label in labels}
