"""The message of a result. It formats the evidence, and decides nothing."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gradcheck.check.evidence import Evidence, Malformed
from gradcheck.check.forward import ALL_TANGENTS
from gradcheck.numeric import FLOAT32, MOST_LISTED, Comparison, Discrepancy, Excuse, State, describe_shape
from gradcheck.numeric.tolerance import PASSING_SHARE
from gradcheck.phrases import first_few
from gradcheck.result import Condition, Status

_ROLES = {"output": "forward output", "gradient": "gradient of", "tangent": "tangent of", "state": "the new"}
_UNJUDGED = {
    State.UNASKED: "they are not marked as variables, and got no gradient",
    State.UNTRACED: "this output moves with the variables, but autodiff does not follow it",
    State.NO_SLOPE: "they are at a jump or an infinite slope, or their output is too large or not finite",
    State.FAINT: "they are so small that rounding would hide a flipped sign",
    State.SKIPPED: "they are among too many kinks or singular points, which were only sampled",
    State.UNTIED: "each is valid alone, but they share too many ties for all to be added up",
    State.SPARED: "a few directions left doubt, and settling that would take far longer than the old checker",
    State.GROUPED: "in forward mode a tensor this large gets a few tangents, which each move many elements",
}
_CONDITIONS: Mapping[Condition, str] = {
    "together": "when several tangents are given at once",
    "second-time": "the second time",
    "interleaved": "when another call comes between it and its forward",
    "kept": "once it runs again, which overwrites the gradient that it gave",
    "other-inputs": "once it has run on other inputs",
    "strided": "with a non-contiguous cotangent",
    "absent": "with absent cotangents",
    "batched": "with a batch of cotangents",
    "one-sign": "with a cotangent of a single sign",
    "partly-zero": "with a cotangent that is partly zero",
    "huge": "with a cotangent as large as loss scaling makes it (these numbers are scaled back)",
    "tiny": "with a cotangent as small as a mean makes it (these numbers are scaled back)",
    "broadcast": "with a broadcast cotangent",
    "small-outputs": "for the outputs whose slopes are far smaller than the others'",
}
_WHOSE_OUTPUT = {
    "oracle": "",
    "reference": "the function and its reference differ, so ",
    "function": "the derivative rule computes another output than the function, so ",
}
_CAUSES = {
    "kink": "the point is on a kink inside the graph, at {}, where the chain rule may rightly miss the "
    "derivative\ntry inputs away from the kink, or check that operator alone",
    "undeclared": "{} is not smooth at this point, so the chain rule may rightly miss the derivative\n"
    "try other inputs, or check that operator alone",
    "singular": "{} overflows or has an infinite slope, and the chain rule then gives NaN on any backend; "
    "try other inputs",
    "random": "{} draws other numbers on each backend, and this one hides them; try feeding them as inputs",
    "unordered": "the result of {} depends on an order that the standard leaves open; try inputs that fix it",
    "disputed": "{} can be read in two ways here: {why}",
    "stairs": "the function climbs in small jumps, as a solver, a quantiser or a 16-bit step does, and the "
    "claim fits\nits slope either between or across them; try it without those",
    "rounding": "rounding in {dtype} decides the outputs here; try inputs without huge offsets or masks",
    "overflow": "the model overflows or loses an output in {dtype} on any backend; try smaller inputs",
}


def message(
    evidence: Evidence, gradients: Comparison, status: Status, ground: Discrepancy | Malformed | None
) -> str:
    """What to say of a verdict, given the part of the evidence that decided it."""
    if evidence.withheld and status == "unsupported":
        return f"no gradient, or only zeros, for {', '.join(evidence.withheld)}, which ONNX does not ask for"
    if evidence.invalid is not None or evidence.refusal is not None:
        lines = [evidence.invalid or str(evidence.refusal)]
    elif evidence.disputed_shape:
        lines = [_explained(evidence.disputed_shape)]
    elif evidence.overwritten:
        lines = [
            f"the backward writes into {evidence.overwritten}",
            "in f(x) + x the other branch needs that same tensor; work on a copy",
        ]
    elif isinstance(ground, Malformed):
        lines = [_malformed(ground)]
    else:
        lines = [*(_discrepancy(evidence, ground, status) if ground else _notes(evidence, gradients, status))]
    if status != "pass" and not (evidence.invalid or evidence.refusal or isinstance(ground, Malformed)):
        lines += _advice(evidence, gradients, status, ground)
    if evidence.remark and status == "pass":
        lines.insert(0, evidence.remark)
    if evidence.second_run:
        lines.append(
            f"a newly prepared model is right; this one had run before, with other {evidence.second_run}"
        )
    if evidence.refused_other:
        lines.append(f"a second run was not tried: the backend raises on other {evidence.refused_other}")
    if evidence.condition and evidence.condition in _CONDITIONS:
        what, when = "backward", _CONDITIONS[evidence.condition]
        if evidence.condition == "together" or "forward mode" in evidence.place:
            what, when = "jvp", "with absent tangents" if evidence.condition == "absent" else when
        lines.append(f"the {what} goes wrong {when}, and not before")
    return "\n".join(lines)


def _advice(
    evidence: Evidence, gradients: Comparison, status: Status, ground: Discrepancy | None
) -> Iterator[str]:
    """The argument of `gradcheck()` that would help."""
    lacks_digits = (
        gradients.count(State.FAINT) if not ground else not ground.cause or ground.cause.kind == "stairs"
    )
    if status == "inconclusive" and lacks_digits and "reference" in evidence.arguments:
        yield "to measure it precisely, pass reference=, a plain version of the function that takes float64"
    is_slight = ground and 0 < ground.error < PASSING_SHARE * FLOAT32.resolution
    if status == "fail" and ground and is_slight and "rtol" in evidence.arguments:
        rtol = 10 ** np.ceil(np.log10(ground.error / PASSING_SHARE))
        yield f"if it is meant to be no more exact, as with a solver's tolerance, pass rtol={rtol:.0e}"


def wrong_definition(operators: Sequence[str], ground: Discrepancy | Malformed) -> str:
    """That onnxruntime's kernels give another output than our definitions of these operators."""
    if isinstance(ground, Malformed):
        difference = _malformed(ground)
    else:
        difference = f"output {_element(ground.mismatch.name, ground.mismatch.index)}: {_numbers(ground)}"
    return (
        f"gradcheck's definition of {_listed(operators)} is not the function that onnxruntime computes here\n"
        f"{difference} from onnxruntime\n"
        "this is gradcheck's error, and its gradients of this model may be wrong too; please report it"
    )


def kernels_not_run(operators: Sequence[str], error: Exception) -> str:
    reason = str(error).partition("\n")[0]
    return f"only gradcheck's definition of {_listed(operators)} was run, and not onnxruntime's: {reason}"


def _malformed(malformed: Malformed) -> str:
    subject = f"{_ROLES[malformed.role]} {malformed.name}"
    if malformed.reason == "missing":
        return f"{subject}: the backend gave none"
    if not (isinstance(malformed.expected, tuple) and isinstance(malformed.given, tuple)):
        return f"{subject}: expected {malformed.expected}, got {malformed.given}"
    pattern = describe_shape(malformed.expected, malformed.given) if malformed.role == "gradient" else None
    shapes = f"expected shape {list(malformed.expected)}, got {list(malformed.given)}"
    return f"{subject}: {shapes}\n{pattern or ''}".rstrip()


def _discrepancy(evidence: Evidence, discrepancy: Discrepancy, status: Status) -> Iterator[str]:
    name, dtype, is_output = (
        discrepancy.mismatch.name,
        discrepancy.precision.name,
        any(discrepancy is y for y in evidence.outputs),
    )
    place = _element(name, discrepancy.mismatch.index)
    if discrepancy is evidence.update:
        yield f"the new {place}: {_numbers(discrepancy)}"
        yield f"the gradient was right; the fault is in the update from {discrepancy.at:.7g}"
    elif discrepancy is evidence.statistic:
        yield f"a running statistic is wrong: forward output {place}: {_numbers(discrepancy)}"
    else:
        yield f"{f'forward output {place}' if is_output else _probe(discrepancy)}: {_numbers(discrepancy)}"
    if discrepancy.cause:
        yield _cause(discrepancy)
    elif discrepancy is evidence.gradients.doubt:
        yield f"rounding here could hide a fault of {100 * discrepancy.precision.resolution:g} %"
        wider = "" if dtype == "float64" or evidence.outputs_against == "reference" else "float64, or "
        yield f"try {wider}inputs at which the function is better conditioned: no saturation, offset or noise"
    elif discrepancy.is_imprecise:
        yield f"{_error_words(discrepancy)} is too large for {dtype}"
    elif is_output and not evidence.condition:
        yield f"{_WHOSE_OUTPUT[evidence.outputs_against]}the gradient was not judged"
    if discrepancy.differing:
        count, measured = discrepancy.differing
        some = "" if measured == np.prod(discrepancy.mismatch.shape) else "measured "
        yield f"{count:,} of {measured:,} {some}elements of {name} differ"
    if discrepancy.mismatch.pattern:
        yield discrepancy.mismatch.pattern
    if evidence.at_unseen_kink:
        yield "this is a kink or a singular point: the chain rule inside the function may be the reason"
    if status != "fail" and evidence.nodes.links_hold and discrepancy is evidence.gradients.fault:
        yield "each link of the chain rule is right, so any backend loses this gradient between them"
        yield "try inputs at which no gradient inside overflows, underflows or meets a singular point"
    if status != "fail" and evidence.nodes.branches_explain:
        yield "each node passes alone, and flipped branches or ties may explain this; try other inputs"


def _error_words(discrepancy: Discrepancy) -> str:
    """The error of the element that the message shows."""
    expected, error = (
        abs(discrepancy.mismatch.expected),
        abs(discrepancy.mismatch.actual - discrepancy.mismatch.expected),
    )
    return (
        f"the relative error of {error / expected:.1g}" if expected > error else f"the error of {error:.1g}"
    )


def _cause(discrepancy: Discrepancy) -> str:
    assert discrepancy.cause is not None
    return _explained(discrepancy.cause, discrepancy.precision.name)


def _explained(cause: Excuse, dtype: str = "") -> str:
    """The words for why a right backend may differ."""
    node = f"the {cause.node}" if cause.node else "an operator"
    return _CAUSES[cause.kind].format(node, dtype=dtype, why=cause.why)


def _notes(evidence: Evidence, gradients: Comparison, status: Status) -> Iterator[str]:
    total = gradients.count(*State)
    if evidence.nodes.chain:
        yield "judged node by node: ties or rounding decide some branches"
    for state, why in _UNJUDGED.items():
        if names := [name for name, counts in gradients.counts.items() if counts[state]]:
            share = f"{gradients.count(state):,} of {total:,} elements"
            yield f"{share} could not be judged, in {_listed(names)}: {why}"
    for discrepancy in evidence.unrelated:
        yield f"the output {discrepancy.mismatch.name} was not judged: {_cause(discrepancy)}"
    if status == "pass":
        if gradients.is_leaning:
            yield "it is further off than rounding explains, and within rtol and atol"
        for dtype in dict.fromkeys(evidence.coarser.values()):
            names = [name for name, coarser in evidence.coarser.items() if coarser == dtype]
            yield f"judged at {dtype}, the coarsest type that the gradient flows through: {_listed(names)}"
    elif not total:
        yield "the gradient has no elements to judge; try inputs that are not empty"
    elif gradients.count(State.FAINT):
        yield "too little is left to decide; try float64, or inputs at which the gradient does not vanish"
    elif not gradients.count(State.SPARED):
        yield "none is left to decide; try inputs inside the function's domain and away from jumps"


def _listed(names: Sequence[str]) -> str:
    return first_few(names, MOST_LISTED)


def _element(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def _probe(discrepancy: Discrepancy) -> str:
    names, count = (
        [_element(*member) for member in discrepancy.members],
        sum(count for _, count in discrepancy.moved),
    )
    if discrepancy.mismatch.name == ALL_TANGENTS:
        return "slope along many tangents at once"
    if count == 1:
        return f"gradient of {names[0]} (input value {discrepancy.at:.9g})"
    if count <= MOST_LISTED:
        return f"slope when {', '.join(names[:-1])} and {names[-1]} move together"
    return (
        f"slope when {count:,} elements of {_listed([name for name, _ in discrepancy.moved])} move together"
    )


def _numbers(discrepancy: Discrepancy) -> str:
    """`expected 1.5 ± 1e-05, got 1.6`, with enough digits to show the difference."""
    allowed, actual = discrepancy.mismatch.allowed, discrepancy.mismatch.actual
    expected, width = discrepancy.kink or (discrepancy.mismatch.expected, 0.0)
    gap, digits = abs(actual - expected) - width, 6
    if 0 < gap < abs(expected):
        digits = int(np.clip(np.log10(abs(expected) / gap) + 4, 6, 17))
    if width > allowed:
        low, high = (0.0 if abs(end) <= allowed else end for end in (expected - width, expected + width))
        valid = f"a subgradient from {low:.{digits}g} to {high:.{digits}g}"
    else:
        valid = f"{expected + 0.0:.{digits}g}"
    return f"expected {valid} ± {allowed:.2g}, got {actual + 0.0:.{digits}g}"
