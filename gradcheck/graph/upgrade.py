"""Bringing a model to the form that rules are written for: opset 18 or later, without local functions.

Between opsets 7 and 18 only the operators below changed in more than their types. They are rewritten here
because onnx's converter changes the result of Resize-10, and rejects several valid models.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx.version_converter
from onnx import ModelProto

from gradcheck.errors import InputError
from gradcheck.graph.builder import END, GraphBuilder
from gradcheck.graph.values import FLOAT32, INT64, Node, Value
from gradcheck.protos import all_nodes, opsets_of

BASE_OPSET = 18

# Before this opset, broadcasting followed other rules. onnx's converter takes models this far.
OLDEST_OPSET = 7


def inline_functions(model: ModelProto, kept: Sequence[tuple[str, str]] = ()) -> ModelProto:
    """The model with each call of a local function, but those in `kept`, replaced by its body."""
    if len(model.functions) == len(kept):
        return model
    versions: dict[str, int] = {}
    for source in (*model.functions, model):
        versions |= opsets_of(source)  # The checker has seen to it that each operator means the same in all.
    for source in (*model.functions, model):
        domains = versions if source is model else opsets_of(source)
        del source.opset_import[:]
        source.opset_import.extend(onnx.helper.make_opsetid(domain, versions[domain]) for domain in domains)
    originals = list(model.functions) if kept else []  # A function that stays may call any other.
    # onnx's inliner ignores default attributes. So they are filled in, one level of calls at a time.
    while pending := {(f.domain, f.name) for f in model.functions} - set(kept):
        bodies = [f for f in model.functions if (f.domain, f.name) in pending]
        outermost = pending - {(node.domain, node.op_type) for node in all_nodes(*bodies)}
        if not outermost:
            raise InputError("the model's functions call each other in a cycle")
        defaults = {(f.domain, f.name, f.overload): f.attribute_proto for f in model.functions}
        for node in all_nodes(model.graph):
            given = {attribute.name for attribute in node.attribute}
            node.attribute.extend(
                a for a in defaults.get((node.domain, node.op_type, node.overload), ()) if a.name not in given
            )
        others = [f for f in model.functions if (f.domain, f.name) not in outermost]
        try:
            model = onnx.inliner.inline_selected_functions(model, list(outermost))
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise InputError(f"cannot inline the model's functions: {error}") from None
        del model.functions[:]
        model.functions.extend(others)
    del model.functions[:]
    model.functions.extend(originals)
    return model


def reach_oldest_opset(model: ModelProto) -> ModelProto:
    """The model at opset 7, if it is older."""
    if opsets_of(model).get("", OLDEST_OPSET) >= OLDEST_OPSET:
        return model
    try:
        return onnx.version_converter.convert_version(model, OLDEST_OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(f"cannot upgrade the model to opset {OLDEST_OPSET}: {error}") from None


def upgrade(b: GraphBuilder, nodes: Iterable[Node], opset: int) -> None:
    """Emit nodes of an older opset into a builder for opset 18. Their outputs stay the same values."""
    for node in nodes:
        for graph in node.graphs:
            with b.rewriting(graph) as inner:
                upgrade(b, inner, opset)
            node.proto = None
        changed, rewrite = _REWRITES.get("" if node.domain else node.op_type, (0, None))
        if rewrite is None or opset >= changed:
            b.nodes.append(node)
            continue
        start = len(b.nodes)
        results = rewrite(b, node, opset)
        for output, result in zip(
            node.outputs, [results] if isinstance(results, Value) else results, strict=False
        ):
            if output is not None:
                b.define(output, result)
        main = next((new for new in b.nodes[start:] if new.op_type == node.op_type), b.nodes[-1])
        main.name = node.name


Rewrite = Callable[[GraphBuilder, Node, int], Value | Sequence[Value]]


def _again(b: GraphBuilder, node: Node, name: str = "", /, **attrs: Any) -> list[Value]:
    """The same call. The builder passes each attribute that has become an input as that input."""
    return b.multi(name or node.op_type, len(node.outputs), *node.inputs, **(node.attrs | attrs))


def _renamed(**new_names: str) -> Rewrite:
    def rewrite(b: GraphBuilder, node: Node, opset: int) -> list[Value]:
        node.attrs = {new_names.get(name, name): value for name, value in node.attrs.items() if value != []}
        return _again(b, node)

    return rewrite


def _split(b: GraphBuilder, node: Node, opset: int) -> list[Value]:
    sized = node.attrs.get("split") or any(x is not None and x.shape != (0,) for x in node.inputs[1:])
    if sized:
        return _again(b, node)
    return b.multi(
        "Split", len(node.outputs), node.inputs[0], axis=node.attrs.get("axis"), num_outputs=len(node.outputs)
    )


def _top_k(b: GraphBuilder, node: Node, opset: int) -> list[Value]:
    return _again(b, node, k=None, K=[node.attrs["k"]])


def _dropout(b: GraphBuilder, node: Node, opset: int) -> list[Value]:
    """Before opset 12 nothing asks for training mode, and before opset 10 the mask has the data's type."""
    x: Any = node.inputs[0]
    outputs = b.multi("Dropout", len(node.outputs), x)
    return [outputs[0], *(b.cast(mask, x) if opset < 10 else mask for mask in outputs[1:])]


def _softmax(b: GraphBuilder, node: Node, opset: int) -> Value:
    """Before opset 13 these work on all axes from `axis` on, taken together."""
    x: Any = node.inputs[0]
    axis = node.attrs.get("axis", 1)
    if axis == -1 or (x.shape is not None and axis == x.rank - 1):
        return b.op(node.op_type, x, axis=-1)
    return b.reshape_like(b.op(node.op_type, b.Flatten(x, axis=axis), axis=-1), x)


def _batch_normalization(b: GraphBuilder, node: Node, opset: int) -> list[Value]:
    """Before opset 14, extra outputs meant training. With `spatial=0` each position is a channel."""
    inputs: list[Any] = node.inputs
    x, *parameters = inputs
    spatial = node.attrs.pop("spatial", 1)
    if not spatial:
        x, parameters = b.Flatten(x), [b.Reshape(parameter, [-1]) for parameter in parameters]
    training = any(output is not None for output in node.outputs[1:])
    results = b.multi(
        node.op_type, 3 if training else 1, x, *parameters, training_mode=training or None, **node.attrs
    )
    if any(output is not None for output in node.outputs[3:]):
        axes = [0, *range(2, x.rank)]
        variance = b.ReduceMean((x - b.ReduceMean(x, axes)) ** 2, axes, keepdims=0)
        results += [b.ReduceMean(x, axes, keepdims=0), variance]
    if spatial:
        return results
    return [b.reshape_like(result, inputs[min(index, 1)]) for index, result in enumerate(results)]


def _resize(b: GraphBuilder, node: Node, opset: int) -> Value:
    inputs: list[Any] = node.inputs
    if opset < 11:
        scales: Any = inputs[1] if len(inputs) > 1 else b.constant(node.attrs["scales"], FLOAT32)
        return _first_resize(b, inputs[0], scales, node.attrs.get("mode", "nearest"))
    inputs = [*inputs, None]
    x, roi, scales, sizes = inputs[:4]
    if sizes is not None and sizes.shape == (0,):
        sizes = None
    scales = scales if sizes is None else None  # Opset 11 wanted empty tensors for what is now omitted.
    transform = node.attrs.get("coordinate_transformation_mode")
    if transform != "tf_half_pixel_for_nn":
        return b.Resize(x, roi if transform == "tf_crop_and_resize" else None, scales, sizes, **node.attrs)
    # The coordinates (i + 1/2) / scale are the odd ones of an asymmetric resize to twice the size.
    if sizes is not None:
        steps = b.Where(b.Equal(sizes, b.shape(x)), 1, 2)
        sizes = sizes * steps
    elif scales.const is not None:
        steps = b.constant(np.where(scales.const == 1, 1, 2), INT64)
        scales = b.constant(scales.const * np.where(scales.const == 1, 1, 2), FLOAT32)
    else:
        steps = b.Where(b.Equal(scales, 1), 1, 2)
        scales = scales * b.cast(steps, scales)
    doubled = b.Resize(
        x, None, scales, sizes, **(node.attrs | {"coordinate_transformation_mode": "asymmetric"})
    )
    return b.Slice(doubled, steps - 1, b.full(b.shape(steps), END, INT64), None, steps)


def _first_resize(b: GraphBuilder, x: Value, scales: Value, mode: str) -> Value:
    """Upsample and Resize-10, whose nearest mode rounds down when it enlarges and up when it shrinks."""
    attrs: Mapping[str, str] = {
        "mode": mode.removeprefix("bi"),
        "coordinate_transformation_mode": "asymmetric",
    }
    if mode != "nearest":
        return b.Resize(x, None, scales, **attrs)
    if (known := scales.stored) is None:
        larger, smaller = b.Max(scales, 1), b.Min(scales, 1)
    elif (known >= 1).all() or (known <= 1).all():
        return b.Resize(x, None, scales, nearest_mode="floor" if (known >= 1).all() else "ceil", **attrs)
    else:
        larger, smaller = b.constant(np.maximum(known, 1), scales), b.constant(np.minimum(known, 1), scales)
    return b.Resize(
        b.Resize(x, None, smaller, nearest_mode="ceil", **attrs), None, larger, nearest_mode="floor", **attrs
    )


def _scan(b: GraphBuilder, node: Node, opset: int) -> list[Value]:
    """Scan-8 has a batch axis on everything, which becomes an outer Scan."""
    inputs: list[Any] = node.inputs
    lengths, *batched = inputs
    node.attrs["scan_input_directions"] = node.attrs.pop("directions", None)
    states = len(batched) - node.attrs["num_scan_inputs"]

    def whole(*rows: Value) -> list[Value]:
        return b.multi("Scan", len(node.outputs), *rows, **node.attrs)

    def shortened(length: Value, *rows: Value) -> list[Value]:
        """The outputs past the length are undefined, and get zeros."""
        results = whole(*rows[:states], *(b.slice(row, 0, 0, length) for row in rows[states:]))
        missing = b.dim(rows[-1], 0) - length
        return [*results[:states], *(b.Pad(y, [0, missing], axes=[0]) for y in results[states:])]

    return b.scan(whole, [], batched) if lengths is None else b.scan(shortened, [], [lengths, *batched])


_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# Each operator, with the first opset at which it needs no rewriting.
_REWRITES: dict[str, tuple[int, Rewrite]] = {
    **{f"Reduce{name}": (18, _renamed()) for name in _REDUCTIONS},
    **dict.fromkeys(("ReduceSum", "Squeeze", "Unsqueeze"), (13, _renamed())),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13, _softmax)),
    "BatchNormalization": (14, _batch_normalization),
    "Clip": (11, _renamed()),
    "Dropout": (12, _dropout),
    "Pad": (11, _renamed(value="constant_value")),
    "Resize": (13, _resize),
    "RoiAlign": (16, lambda b, node, _: _again(b, node, coordinate_transformation_mode="output_half_pixel")),
    "Scan": (9, _scan),
    "Scatter": (11, lambda b, node, _: _again(b, node, "ScatterElements")),
    "Slice": (10, _renamed()),
    "Split": (18, _split),
    "TopK": (10, _top_k),
    "Upsample": (10, _resize),
}
