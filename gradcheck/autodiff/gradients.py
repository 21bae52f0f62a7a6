"""The gradient graph of a model."""

from collections.abc import Iterable

from onnx import ModelProto

from gradcheck.autodiff.program import Program
from gradcheck.errors import InputError
from gradcheck.graph import ModelSource, Value, required_inputs
from gradcheck.protos import GradientGraph, claim

Names = str | Iterable[str]


def differentiate(
    model: ModelSource,
    wrt: Names | None = None,
    of: Names | None = None,
    *,
    weights: bool = False,
    suffix: str = "_grad",
) -> ModelProto:
    """The model with an input `<y>_grad` for each `y` in `of` and an output `<x>_grad` for each `x` in `wrt`.

    `wrt` names inputs, initializers or intermediate values, and defaults to the float inputs. `weights` adds
    every differentiable float initializer. `of` defaults to the float outputs.
    """
    program = Program(model)
    outputs = _float_outputs(program) if of is None else program.find(of, "`of`")
    variables = _defaults(program, outputs, wrt is None, weights)
    if wrt is not None:
        variables = list(dict.fromkeys([*program.find(wrt, "`wrt`"), *variables]))
    result = _build(program, variables, outputs, suffix)
    for name, given in (*result.cotangents.items(), *result.gradients.items()):
        if given != name + suffix:
            advice = (
                "leave it out of `wrt` or `of`"
                if name + suffix not in program.values
                else "pass another `suffix`"
            )
            raise InputError(f"{name!r} needs the name {name + suffix!r}, which is taken; {advice}")
    return result.model


def gradient_graph(model: ModelSource, wrt: Names, of: Names, suffix: str = "_grad") -> GradientGraph:
    """What `differentiate` builds, under other names where the usual ones are taken."""
    program = Program(model)
    return _build(program, program.find(wrt, "`wrt`"), program.find(of, "`of`"), suffix)


def default_wrt(model: ModelSource, inputs: bool = True, weights: bool = False) -> list[str]:
    """The float inputs, except mere settings such as Resize's scales, and the differentiable initializers."""
    program = Program(model)
    return _names(_defaults(program, _float_outputs(program), inputs, weights))


def default_of(model: ModelSource) -> list[str]:
    """The float outputs."""
    return _names(_float_outputs(Program(model)))


def active_values(model: ModelSource, wrt: Names, of: Names) -> set[str]:
    """The top-level values on a differentiable path from `wrt` to `of`."""
    program = Program(model)
    varying = program.builder.varying(program.nodes, program.find(wrt, "`wrt`"))
    return set(_names(varying & program.builder.reaching(program.nodes, program.find(of, "`of`"))))


def _names(values: Iterable[Value]) -> list[str]:
    return [value.name for value in values if value.name]


def _float_outputs(program: Program) -> list[Value]:
    outputs = dict.fromkeys(program.values[value.name] for value in program.model.graph.output)
    return [value for value in outputs if value.is_float]


def _defaults(program: Program, of: list[Value], inputs: bool, weights: bool) -> list[Value]:
    found = []
    if inputs:
        floats = [x for name in required_inputs(program.model) if (x := program.values[name]).is_float]
        settings = _settings(program, of)
        found += [x for x in floats if x not in settings]
    if weights:
        reaching = program.builder.reaching(program.nodes, of)
        found += [x for t in program.model.graph.initializer if (x := program.values[t.name]) in reaching]
    return found


def _settings(program: Program, of: list[Value]) -> dict[Value, str]:
    """The values that affect `of` only through inputs without a gradient, each with the operator it sets."""
    b = program.builder
    selective = [node for node in program.nodes if b.rule_for(node).inputs]
    if not selective:
        return {}
    reaching = b.reaching(program.nodes, of)
    return {
        x: node.op_type
        for node in selective
        if not reaching.isdisjoint(node.outputs)
        for x in node.inputs
        if x is not None and x not in reaching
    }


def _build(program: Program, wrt: list[Value], of: list[Value], suffix: str) -> GradientGraph:
    if not of:
        raise InputError("there is nothing to differentiate: the model has no float output, or `of` is empty")
    if not wrt:
        raise InputError(
            "there is nothing to differentiate with respect to: name values in `wrt`, or ask for the weights"
        )
    settings = _settings(program, of)
    for x in wrt:
        if x in settings:
            raise InputError(f"{x} is only a setting of {settings[x]}, which has no gradient for it")
    b = program.builder
    cotangents = [Value(b, y.type._replace(dtype=y.dtype), claim(f"{y.name}{suffix}", b.taken)) for y in of]
    declared = [cotangent.type for cotangent in cotangents]
    found = b.backward(program.nodes, list(zip(of, cotangents, strict=True)), wrt)
    gradients = []
    for x, gradient in zip(wrt, found, strict=True):
        name = claim(f"{x.name}{suffix}", b.taken)
        result = b.named(b.zeros_like(x) if gradient is None else gradient, name)
        result.known = x.type
        gradients.append(result)
    for cotangent, type_ in zip(cotangents, declared, strict=True):
        cotangent.known = type_
    model = program.write(cotangents, gradients)
    return GradientGraph(
        model,
        dict(zip(_names(of), _names(cotangents), strict=True)),
        dict(zip(_names(wrt), _names(gradients), strict=True)),
    )
