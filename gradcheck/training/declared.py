"""Giving each parameter that a file from PyTorch's dynamo exporter declares one tensor of its own."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from onnx import GraphProto, NodeProto

from gradcheck.graph import type_from_proto
from gradcheck.protos import all_nodes
from gradcheck.training.copies import (
    Array,
    Initializers,
    NodeSpec,
    is_uniform,
    steps_between,
    without_repeats,
)
from gradcheck.training.origins import Parameters, call_of, record_sources
from gradcheck.training.removed import lost_parameters, restore_removed
from gradcheck.training.uses import MOVES, PARTS, REPEATS, TRANSPOSITIONS, Origin, Use, Uses, stem

_LOOKUPS = frozenset(("embedding", "index", "index_select", "gather"))
# The calls that make the indices of a lookup.
_INDICES = frozenset(("arange", "zeros"))
_JOINS = frozenset(("cat", "concat", "stack"))
# A parameter takes the same steps as its sum with a constant.
_SHIFTS = frozenset(("add", "sub", "rsub", "neg"))
# For each function that keeps a parameter in a range, the operator and its inverse.
_INVERSES: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "exp": ("Exp", np.log),
    "sigmoid": ("Sigmoid", lambda y: np.log(y) - np.log1p(-y)),
    "softplus": ("Softplus", lambda y: y + np.log(-np.expm1(-y))),
    "tanh": ("Tanh", np.arctanh),
}
_UNFOLDED = "an export with optimize=False keeps the parameters themselves"


def declared_parameters(graph: GraphProto) -> Parameters:
    """Undo, in place, what the exporter merged, folded and dropped, as far as the file allows."""
    restore_removed(graph)
    uses = Uses(graph)
    tensors, found = Initializers(graph), Parameters(lost=lost_parameters(uses))
    origins = _separate(uses, tensors) | _restore_biases(graph, uses, tensors)
    batch = next((dim.dim_value for value in graph.input for dim in value.type.tensor_type.shape.dim), 0)
    for name, origin in [entry for entry in origins.items() if entry[1].parameters and entry[1].calls]:
        value, steps, doubt = _unfold(name, tensors[name], origin, batch)
        if steps:
            base = tensors.add(origin.parameters[0], value)
            tensors.compute(name, base, steps)
            found.copies[name], origins[base], name = base, origins.pop(name), base
        if doubt:
            found.guesses[name] = doubt
    _tie(origins, tensors, found)
    for name, origin in origins.items():
        if origin.parameters != (name,) and origin != uses.own_origin(name):
            record_sources(graph, name, [*origin.parameters, *sorted(origin.calls)])
    found.taken = {name for name, origin in origins.items() if origin.parameters}
    return found


def _separate(uses: Uses, tensors: Initializers) -> dict[str, Origin]:
    """Give the uses of an initializer a copy for each origin that they have."""
    groups: dict[str, dict[tuple[str, ...], list[Use]]] = defaultdict(lambda: defaultdict(list))
    for use in uses.all:
        assert use.origin is not None
        groups[use.name][use.origin.parameters].append(use)
    origins = {}
    for name, by_origin in groups.items():
        own = uses.own_origin(name).parameters
        keeper = own if own in by_origin else next(iter(by_origin))
        for parameters, group in by_origin.items():
            # A folded copy may have another layout than its parameter, so it does not get that name.
            is_whole = len(parameters) == 1 and own == (name,) and not (group[0].origin or Origin()).calls
            wish = parameters[0] if is_whole else f"{(*parameters, name)[0]}.copy"
            new = name if parameters == keeper else tensors.add(wish, tensors[name])
            for use in group:
                use.node.input[use.index] = new
            origins[new] = group[0].origin or Origin()
    return origins


def _restore_biases(graph: GraphProto, uses: Uses, tensors: Initializers) -> dict[str, Origin]:
    """The exporter drops a bias that is all zeros, as many are at the start."""
    names: dict[str, str] = {}
    for use in uses.all:
        if use.origin and len(use.origin.parameters) == 1 and not use.origin.calls:
            names[use.origin.parameters[0]] = use.node.input[use.index]
    restored = {}
    types = {value.name: type_from_proto(value.type) for value in (*graph.value_info, *graph.output)}
    for node in all_nodes(graph):
        if (path := _dropped_bias(node, uses)) and (result := types.get(node.output[0])):
            if not result.shape or not isinstance(channels := result.shape[1], int):
                continue
            if path not in names:
                names[path] = tensors.add(path, np.zeros(channels, result.dtype))
                restored[names[path]] = Origin((path,))
            node.input.append(names[path])
    return restored


def _dropped_bias(node: NodeProto, uses: Uses) -> str | None:
    call = call_of(node)
    if not call or node.op_type not in ("Conv", "ConvTranspose", "Gemm") or len(node.input) != 2:
        return None
    # A normalisation that was folded into the layer has its bias in the same place as the layer.
    argument = call.arguments[0 if call.operator == "addmm" else 2 :][:1]
    path = uses.signature.stored.get(argument[0]) if argument else None
    return path if path in uses.signature.parameters else None


def _unfold(name: str, x: Array, origin: Origin, batch: int) -> tuple[Array, list[NodeSpec], str]:
    """The parameter behind a folded value, the steps from it, and the reason for doubt if there is any."""
    calls = origin.calls - MOVES
    doubt = f"in place of {' and '.join(origin.parameters)}, which it was folded from; {_UNFOLDED}"
    if not calls or (calls <= _JOINS and not origin.has_buffer):
        return x, [], ""
    if len(origin.parameters) > 1:
        return x, [], doubt
    if calls <= _SHIFTS:
        return x, [], "" if origin.calls.isdisjoint(TRANSPOSITIONS) else doubt
    if calls == {"mul"} and origin.has_buffer and not x.all() and x.any():
        mask: NodeSpec = ("Mul", [(x != 0).astype(x.dtype)], {})
        return x, [mask], f"as a product with a mask of zeros and ones, which it seems to be; {_UNFOLDED}"
    spreads = calls & (REPEATS | _LOOKUPS | _INDICES)
    base, steps, is_sure = _undo_spreading(x, spreads, batch) if spreads else (x, [], True)
    if calls != spreads:
        if not (undone := _undo_function(name, base, calls - spreads)):
            return x, [], doubt
        base, steps = undone[0], [*undone[1], *steps]
    return base, steps, "" if is_sure else doubt


def _undo_spreading(x: Array, calls: frozenset[str], batch: int) -> tuple[Array, list[NodeSpec], bool]:
    """Each value of a lookup or a repetition once, and whether that is sure."""
    if not is_uniform(x):
        return *(without_repeats(x) or (x, [])), True
    if not calls <= REPEATS:
        return x, [], "arange" in calls
    # The values do not show which axes were repeated. A class token is repeated for each sample.
    axes = [axis for axis, size in enumerate(x.shape) if size == batch]
    if batch == 1 or not axes:
        return x, [], batch == 1
    return x.take([0], axes[0]), [("Expand", [np.array(x.shape, np.int64)], {})], len(axes) == 1


def _undo_function(name: str, y: Array, calls: frozenset[str]) -> tuple[Array, list[NodeSpec]] | None:
    """The argument of a function that can be inverted. Its result may have been negated, as in `-exp(a)`."""
    function, *others = sorted(calls, key=lambda call: call == "neg")
    if function not in _INVERSES or others not in ([], ["neg"]):
        return None
    (op_type, inverse), negated = _INVERSES[function], bool(others) and stem(name) != function
    with np.errstate(all="ignore"):
        x = inverse((-y if negated else y).astype(np.float64)).astype(y.dtype)
    steps: list[NodeSpec] = [(op_type, [], {}), ("Neg", [], {})]
    return (x, steps if negated else steps[:1]) if np.isfinite(x).all() else None


def _tie(origins: dict[str, Origin], tensors: Initializers, found: Parameters) -> None:
    """Compute all tensors that hold one parameter from the largest of them."""
    holders = defaultdict(list)
    for name, origin in origins.items():
        for path in origin.parameters:
            holders[path].append(name)
    for path, names in holders.items():
        names = [name for name in names if name in origins]
        if len(names) < 2:
            continue
        kept: list[str] = []
        for name in sorted(names, key=lambda name: (-tensors[name].size, name != path)):
            for base in kept:
                if (steps := _steps(origins[base], tensors[base], origins[name], tensors[name])) is not None:
                    tensors.compute(name, base, steps)
                    found.copies[name] = base
                    del origins[name]
                    break
            else:
                kept.append(name)
        if len(kept) > 1 and not _are_disjoint(
            [origins[name] for name in kept], [tensors[name] for name in kept]
        ):
            found.guesses |= dict.fromkeys(kept, f"apart, though all are made of {path}; {_UNFOLDED}")


def _steps(origin: Origin, base: Array, copy_origin: Origin, copy: Array) -> list[NodeSpec] | None:
    """Equal values do not show where in the parameter a part lies."""
    is_part = not PARTS.isdisjoint(origin.calls | copy_origin.calls)
    return None if is_part and is_uniform(base) else steps_between(base, copy)


def _are_disjoint(origins: list[Origin], values: list[Array]) -> bool:
    """Whether these are parts of a parameter that do not overlap, as its query, key and value blocks are."""
    if any(origin.calls.isdisjoint(PARTS | _LOOKUPS) for origin in origins):
        return False
    distinct = [np.unique(x) for x in values if not is_uniform(x)] or [np.empty(0)]
    # Random values may be equal by chance, but not one in a hundred.
    return np.unique(np.concatenate(distinct)).size >= 0.99 * sum(x.size for x in distinct)
