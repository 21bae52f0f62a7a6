"""The gradient graph of a model."""

from collections.abc import Iterable

from onnx import ModelProto

from gradcheck.autodiff.editable import EditableModel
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
    editable = EditableModel(model)
    outputs = _float_outputs(editable) if of is None else editable.find(of, "`of`")
    variables = _defaults(editable, outputs, wrt is None, weights)
    if wrt is not None:
        variables = list(dict.fromkeys([*editable.find(wrt, "`wrt`"), *variables]))
    result = _build(editable, variables, outputs, suffix)
    for name, given in (*result.cotangents.items(), *result.gradients.items()):
        if given != name + suffix:
            advice = (
                "leave it out of `wrt` or `of`"
                if name + suffix not in editable.values
                else "pass another `suffix`"
            )
            raise InputError(f"{name!r} needs the name {name + suffix!r}, which is taken; {advice}")
    return result.model


def gradient_graph(model: ModelSource, wrt: Names, of: Names, suffix: str = "_grad") -> GradientGraph:
    """What `differentiate` builds, under other names where the usual ones are taken."""
    editable = EditableModel(model)
    return _build(editable, editable.find(wrt, "`wrt`"), editable.find(of, "`of`"), suffix)


def default_wrt(model: ModelSource, inputs: bool = True, weights: bool = False) -> list[str]:
    """The float inputs, except mere settings such as Resize's scales, and the differentiable initializers."""
    editable = EditableModel(model)
    return _names(_defaults(editable, _float_outputs(editable), inputs, weights))


def default_of(model: ModelSource) -> list[str]:
    """The float outputs."""
    return _names(_float_outputs(EditableModel(model)))


def active_values(model: ModelSource, wrt: Names, of: Names) -> set[str]:
    """The top-level values on a differentiable path from `wrt` to `of`."""
    editable = EditableModel(model)
    varying = editable.builder.varying(editable.nodes, editable.find(wrt, "`wrt`"))
    return set(_names(varying & editable.builder.reaching(editable.nodes, editable.find(of, "`of`"))))


def _names(values: Iterable[Value]) -> list[str]:
    return [value.name for value in values if value.name]


def _float_outputs(editable: EditableModel) -> list[Value]:
    outputs = dict.fromkeys(editable.values[value.name] for value in editable.model.graph.output)
    return [value for value in outputs if value.is_float]


def _defaults(editable: EditableModel, of: list[Value], inputs: bool, weights: bool) -> list[Value]:
    found = []
    if inputs:
        floats = [x for name in required_inputs(editable.model) if (x := editable.values[name]).is_float]
        settings = _settings(editable, of)
        found += [x for x in floats if x not in settings]
    if weights:
        reaching = editable.builder.reaching(editable.nodes, of)
        found += [x for t in editable.model.graph.initializer if (x := editable.values[t.name]) in reaching]
    return found


def _settings(editable: EditableModel, of: list[Value]) -> dict[Value, str]:
    """The values that affect `of` only through inputs without a gradient, each with the operator it sets."""
    b = editable.builder
    selective = [node for node in editable.nodes if b.rule_for(node).inputs]
    if not selective:
        return {}
    reaching = b.reaching(editable.nodes, of)
    return {
        x: node.op_type
        for node in selective
        if not reaching.isdisjoint(node.outputs)
        for x in node.inputs
        if x is not None and x not in reaching
    }


def _build(editable: EditableModel, wrt: list[Value], of: list[Value], suffix: str) -> GradientGraph:
    if not of:
        raise InputError("there is nothing to differentiate: the model has no float output, or `of` is empty")
    if not wrt:
        raise InputError(
            "there is nothing to differentiate with respect to: name values in `wrt`, or ask for the weights"
        )
    settings = _settings(editable, of)
    for x in wrt:
        if x in settings:
            raise InputError(f"{x} is only a setting of {settings[x]}, which has no gradient for it")
    b = editable.builder
    cotangents = [Value(b, y.type._replace(dtype=y.dtype), claim(f"{y.name}{suffix}", b.taken)) for y in of]
    declared = [cotangent.type for cotangent in cotangents]
    found = b.backward(editable.nodes, list(zip(of, cotangents, strict=True)), wrt)
    gradients = []
    for x, gradient in zip(wrt, found, strict=True):
        name = claim(f"{x.name}{suffix}", b.taken)
        result = b.named(b.zeros_like(x) if gradient is None else gradient, name)
        result.known = x.type
        gradients.append(result)
    for cotangent, type_ in zip(cotangents, declared, strict=True):
        cotangent.known = type_
    model = editable.write(cotangents, gradients)
    return GradientGraph(
        model,
        dict(zip(_names(of), _names(cotangents), strict=True)),
        dict(zip(_names(wrt), _names(gradients), strict=True)),
    )
