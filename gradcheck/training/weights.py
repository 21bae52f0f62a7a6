"""Which initializers are trained."""

from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from onnx import ModelProto, TensorProto, helper

from gradcheck.autodiff.cuts import warn_of_cuts
from gradcheck.autodiff.editable import EditableModel, Names
from gradcheck.autodiff.lowering import passes_straight_through
from gradcheck.errors import InputError
from gradcheck.graph import is_float
from gradcheck.phrases import did_you_mean
from gradcheck.training.modes import running_statistics


def choose_weights(
    model: ModelProto,
    loss: str,
    train: Names | None,
    freeze: Names,
    aliases: Mapping[str, Sequence[str]],
    tables: Collection[str],
) -> list[TensorProto]:
    """The initializers to train, in the model's order. `loss` names a value of the model.

    `aliases` are their other names, and `tables` those that are trained only if they are named in full.
    """
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    estimates = passes_straight_through(model)
    editable = EditableModel(model, estimates)
    of = editable.outputs(loss)
    active, statistics = editable.variables((), of, weights=True), running_statistics(model)
    # An estimated gradient is for what is quantised. A step of its size could turn a scale negative.
    scales = {it.input[1] for it in model.graph.node if estimates and it.op_type == "QuantizeLinear"}
    fixed = {*tables, *statistics, *scales}
    parameters = [
        name for name, it in tensors.items() if is_float(it.data_type) and it.dims and name not in fixed
    ]
    names = {name: [name, *aliases.get(name, ())] for name in tensors}
    named = None if train is None else _listed(train)
    chosen = set(parameters) if named is None else _matching(named, "train", names, parameters)
    chosen -= _matching(_listed(freeze), "freeze", names, parameters)
    cut = warn_of_cuts(
        editable, {name: editable.values[name] for name in tensors if name in chosen}, of, callers=2
    )
    chosen = {name for name in chosen if name in active or set(named or ()).intersection(names[name])}
    if not chosen:
        left = (
            "`train` and `freeze` leave no weight"
            if active.keys() & parameters
            else "the loss depends on no weight"
        )
        raise InputError(f"there is nothing to train: {cut or left}. Weights are float initializers.")
    for name in sorted(chosen):
        if statistics.get(name):
            raise InputError(f"cannot train {name!r}: it is a running statistic that each step updates")
        if name not in active:
            raise InputError(f"cannot train {name!r}: the loss has no gradient for it")
        if (kind := tensors[name].data_type) not in (TensorProto.FLOAT, TensorProto.DOUBLE):
            dtype = helper.tensor_dtype_to_np_dtype(kind)
            raise InputError(f"cannot train {name!r} in {dtype}: ONNX's optimizers take float32 and float64")
    return [tensor for name, tensor in tensors.items() if name in chosen]


def _listed(patterns: Names) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(map(str, patterns))


def _matching(
    patterns: list[str], role: str, names: Mapping[str, list[str]], parameters: list[str]
) -> set[str]:
    """A name may be any initializer's. A glob pattern or a module's path chooses among the parameters."""
    found = set()
    for pattern in patterns:
        matches = [pattern] if pattern in names else [name for name in names if pattern in names[name]]
        for glob in (pattern, f"{pattern}.*"):
            matches = matches or [
                name for name in parameters if any(fnmatchcase(it, glob) for it in names[name])
            ]
        if not matches:
            hint = did_you_mean(pattern, [it for known in names.values() for it in known])
            raise InputError(f"`{role}` names {pattern!r}, which matches no weight of the model{hint}")
        found.update(matches)
    return found
