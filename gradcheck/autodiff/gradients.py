"""The gradient graph of a model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from onnx import ModelProto

from gradcheck.autodiff.cuts import warn_of_cuts
from gradcheck.autodiff.editable import EditableModel, Named, Names
from gradcheck.autodiff.idioms import with_whole_layers
from gradcheck.errors import InputError
from gradcheck.graph import ModelSource, Value
from gradcheck.protos import GradientGraph
from gradcheck.rules import Builder

_Built = dict[tuple[object, ...], tuple[ModelSource, GradientGraph]]
"""Each graph is kept with its model, so that no other model gets the `id` in its key."""
_BUILT: ContextVar[_Built | None] = ContextVar("built graphs", default=None)


def differentiate(
    model: ModelSource,
    wrt: Names | None = None,
    of: Names | None = None,
    *,
    weights: bool = False,
    suffix: str = "_grad",
    loss: str | None = None,
    straight_through: bool = False,
) -> ModelProto:
    """The model with an input `<y>_grad` for each `y` in `of` and an output `<x>_grad` for each `x` in `wrt`.

    `wrt` names inputs, initializers or intermediate values, and defaults to the float inputs. `weights` adds
    every differentiable float initializer. `of` defaults to the float outputs. `loss` names an output that
    is summed and so needs no cotangent; `of` then defaults to none. `straight_through` passes the gradient
    through rounding and quantisation, which otherwise cut it, with a `CutGradientWarning`.
    """
    editable = EditableModel(model, straight_through)
    summed = {} if loss is None else editable.find([loss], "`loss`")
    outputs = editable.outputs(() if of is None and summed else of) | summed
    variables = editable.variables(wrt, outputs, weights)
    warn_of_cuts(editable, variables, outputs)
    result = _build(editable, variables, outputs, suffix, loss)
    require_names(editable, result.cotangents, suffix)
    require_names(editable, result.gradients, suffix)
    return result.model


def gradient_graph(model: ModelSource, wrt: Names, of: Names, suffix: str = "_grad") -> GradientGraph:
    """What `differentiate` builds, under other names where the usual ones are taken."""
    wrt, of = ((names,) if isinstance(names, str) else tuple(names) for names in (wrt, of))
    built, key = _BUILT.get(), (id(model), wrt, of, suffix)
    if built and key in built:
        return built[key][1]
    editable = EditableModel(model)
    graph = _build(editable, editable.find(wrt, "`wrt`"), editable.outputs(of), suffix)
    if built is not None:
        built[key] = model, graph
    return graph


@contextmanager
def reusing_graphs() -> Iterator[None]:
    """For a block that modifies no model and no rule: `gradient_graph` builds each graph once."""
    token = _BUILT.set({})
    try:
        yield
    finally:
        _BUILT.reset(token)


def default_wrt(model: ModelSource, inputs: bool = True, weights: bool = False) -> list[str]:
    """The float inputs, except mere settings such as Resize's scales, and the differentiable initializers."""
    editable = EditableModel(model)
    return list(editable.variables(None if inputs else (), editable.outputs(), weights))


def default_of(model: ModelSource) -> list[str]:
    """The float outputs."""
    return list(EditableModel(model).outputs())


def active_values(model: ModelSource, wrt: Names, of: Names) -> set[str]:
    """The top-level values on a differentiable path from `wrt` to `of`."""
    editable = EditableModel(model)
    varying = editable.builder.varying(editable.nodes, editable.find(wrt, "`wrt`").values())
    reaching = editable.builder.reaching(editable.nodes, editable.outputs(of).values())
    return {value.name for value in varying & reaching if value.name}


def require_names(editable: EditableModel, given: Mapping[str, str], suffix: str) -> None:
    """Refuse a result in which a new input or output could not have the name that callers expect."""
    for name, new in given.items():
        if new != name + suffix:
            advice = (
                "pass another `suffix`"
                if name + suffix in editable.values
                else "leave it out of `wrt` or `of`"
            )
            raise InputError(f"{name!r} needs the name {name + suffix!r}, which is taken; {advice}")


def names_of(values: Named) -> dict[str, str]:
    return {key: str(value.name) for key, value in values.items()}


def seed_of_sum(b: Builder, y: Value) -> Value:
    """The cotangent that sums a tensor."""
    if y.type.containers:
        raise InputError(f"{y} cannot be summed: it is not a tensor")
    return b.hint(b.full(b.shape(y), 1, y), y.shape)


def _build(
    editable: EditableModel, wrt: Named, of: Named, suffix: str, loss: str | None = None
) -> GradientGraph:
    editable.check_question(wrt, of)
    b = editable.builder
    cotangents = {name: editable.new_input(name + suffix, y) for name, y in of.items() if name != loss}
    declared = [cotangent.type for cotangent in cotangents.values()]
    seeds = [(y, seed_of_sum(b, y) if name == loss else cotangents[name]) for name, y in of.items()]
    found = b.backward(
        with_whole_layers(editable.nodes, {*wrt.values(), *of.values()}), seeds, list(wrt.values())
    )
    gradients = {
        name: editable.new_output(name + suffix, gradient, x)
        for (name, x), gradient in zip(wrt.items(), found, strict=True)
    }
    for cotangent, type_ in zip(cotangents.values(), declared, strict=True):
        cotangent.known = type_
    model = editable.write(list(cotangents.values()), list(gradients.values()))
    return GradientGraph(model, names_of(cotangents), names_of(gradients))
