"""Which tensors are trained: the model's parameters, as far as `train` and `freeze` allow."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from onnx import ModelProto, TensorProto, helper

from gradcheck.autodiff import EditableModel, Names, passes_straight_through, warn_of_cuts
from gradcheck.errors import GuessedWeightsWarning, InputError
from gradcheck.graph import all_graphs
from gradcheck.phrases import did_you_mean
from gradcheck.training.constants import stored_tensors
from gradcheck.training.modes import running_statistics
from gradcheck.training.origins import Parameters, module_paths


@dataclass(frozen=True)
class WeightSelection:
    """What the caller asks to train, before it is known which tensors have a gradient."""

    chosen: set[str]
    named: set[str]
    """Those of them that the caller named in full."""
    parameters: list[str]
    """All that would be chosen by default."""
    guesses: dict[str, str]
    lost: list[str]
    """These two hold what `train` and `freeze` leave open of the doubts in `Parameters`."""


def select(model: ModelProto, found: Parameters, train: Names | None, freeze: Names) -> WeightSelection:
    """A name may be any tensor's. A glob pattern or a module's path chooses among the parameters."""
    paths = module_paths(model.graph, found.copies)
    stored = [name for graph in all_graphs(model.graph) for name, _ in stored_tensors(graph)]
    names = {name: [name, *paths.get(name, ())] for name in (*stored, *found.lost)}
    for copy, base in found.copies.items():
        while base in found.copies:
            base = found.copies[base]
        names[base] += [copy, *paths.get(copy, ())]
    # An estimated gradient is for what is quantised. A step of its size could turn a scale negative.
    estimates = passes_straight_through(model)
    scales = {node.input[1] for node in model.graph.node if estimates and node.op_type == "QuantizeLinear"}
    fixed = {*running_statistics(model), *scales}
    parameters = [name for name in stored if name in found.taken and name not in fixed]
    doubtful = [name for name in (*found.guesses, *found.lost) if name in names and name not in fixed]
    patterns = (
        ["*"] if train is None and (parameters or doubtful) else _listed(() if train is None else train)
    )
    wanted = _matching(patterns, "train", names, {*parameters, *doubtful})
    wanted -= _matching(_listed(freeze), "freeze", names, {*parameters, *doubtful})
    named = {name for name in wanted if not set(patterns).isdisjoint(names[name])}
    for name in named.intersection(found.lost):
        raise InputError(f"cannot train {name!r}: the exporter removed it; export with optimize=False")
    return WeightSelection(
        named | wanted.intersection(parameters),
        named,
        parameters,
        {name: why for name, why in found.guesses.items() if name in wanted - named},
        [name for name in found.lost if name in wanted],
    )


def choose_weights(model: ModelProto, loss: str, selection: WeightSelection) -> list[TensorProto]:
    """The initializers to train, in the model's order. `loss` names a value of the model."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    editable = EditableModel(model, passes_straight_through(model))
    of = editable.outputs(loss)
    active, statistics = editable.variables((), of, weights=True), running_statistics(model)
    asked = {name: editable.values[name] for name in tensors if name in selection.chosen}
    cut = warn_of_cuts(editable, asked, of, callers=2)
    chosen = selection.named | (selection.chosen & active.keys())
    guesses = {name: why for name, why in selection.guesses.items() if name in active}
    if guesses or selection.lost:
        warnings.warn(_wording(guesses, chosen, selection.lost), GuessedWeightsWarning, stacklevel=3)
    if not chosen:
        left = (
            "`train` and `freeze` leave no weight"
            if active.keys() & selection.parameters
            else "the loss depends on no weight"
        )
        raise InputError(
            f"there is nothing to train: {cut or left}. `train` takes any float tensor by its name."
        )
    for name in sorted(chosen):
        if statistics.get(name):
            raise InputError(f"cannot train {name!r}: it is a running statistic that each step updates")
        if name not in active:
            raise InputError(f"cannot train {name!r}: the loss has no gradient for it")
        if (kind := tensors[name].data_type) not in (TensorProto.FLOAT, TensorProto.DOUBLE):
            dtype = helper.tensor_dtype_to_np_dtype(kind)
            raise InputError(f"cannot train {name!r} in {dtype}: ONNX's optimizers take float32 and float64")
    return [tensor for name, tensor in tensors.items() if name in chosen]


def _wording(guesses: Mapping[str, str], chosen: Collection[str], lost: Sequence[str]) -> str:
    groups = defaultdict(list)
    for name, why in guesses.items():
        groups["trained" if name in chosen else "not trained", why].append(name)
    if lost:
        groups["not trained", "the exporter removed it; an export with optimize=False keeps it"] += lost
    lines = [
        f"  {verdict}: {', '.join(map(repr, names))} ({why})" for (verdict, why), names in groups.items()
    ]
    example = next(iter([*guesses, *lost]))
    advice = f"freeze=[{example!r}] (--freeze) leaves a tensor as it is"
    if guesses:
        advice += f", and train=['*', {example!r}] (--train) trains it"
    return "\n".join(
        ["the file leaves open what to train, so these are guesses:", *lines, f"To settle each: {advice}."]
    )


def _listed(patterns: Names) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(map(str, patterns))


def _matching(
    patterns: list[str], role: str, names: Mapping[str, list[str]], candidates: Collection[str]
) -> set[str]:
    found = set()
    for pattern in patterns:
        matches = [name for name in names if pattern in names[name]]
        for glob in (pattern, f"{pattern}.*"):
            matches = matches or [
                name for name in candidates if any(fnmatchcase(alias, glob) for alias in names[name])
            ]
        if not matches:
            hint = did_you_mean(pattern, [alias for known in names.values() for alias in known])
            raise InputError(f"`{role}` names {pattern!r}, which matches no weight of the model.{hint}")
        found.update(matches)
    return found
