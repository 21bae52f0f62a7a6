"""The axes of the operators whose sizes do more than broadcast.

Ids and values follow from this table, so a released entry never changes. The first that names a case holds.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from gradcheck.catalog.case import Tensor
from gradcheck.catalog.sizes.growth import GRAPH, LENGTHS, OUTPUT, Changes, Growth

_SHORT, _MIDDLE, _LONG = LENGTHS
_STRIDE = 7919
"""A prime above every length, so that its multiples visit each place once."""


def _indices(count: int, *shape: int) -> Tensor:
    """Places among `count`, with repeats."""
    return Tensor(shape, "int64", range=(0, count - 1))


def _distinct(count: int, number: int) -> list[int]:
    """`number` places among `count`, scattered and without repeats."""
    return [(1 + k * _STRIDE) % count for k in range(number)]


def _within(low: float, high: float, *shape: int) -> Tensor:
    return Tensor(shape, range=(low, high))


def _weights(terms: int, *shape: int) -> Tensor:
    """Small enough that a sum of `terms` products saturates no gate, and that no recurrence is chaotic."""
    return _within(-(limit := 1 / math.sqrt(terms)), limit, *shape)


def _variant(source: str, label: str, growth: Growth) -> Growth:
    """The same axes on another of an operator's kernels, which gets one length and the large case."""
    return replace(growth, source=source, label=label, lengths=(_SHORT,), extra=(), vast=())


def _small(source: str, changes: Callable[..., Changes], label: str = "") -> Growth:
    """Axes that shrink to 1 in the derived cases, and give no sized ones."""
    return Growth(source, changes, label, lengths=(), large=False)


def _flat(*names: str) -> Growth:
    return Growth("", lambda length=8: dict.fromkeys(names, (length,)))


def _boxes(count: int, height: int, width: int) -> list[list[float]]:
    """Corners that lie inside the image, and on no pixel's edge or centre."""
    starts = [(k * 0.618 % 1, k * 0.414 % 1) for k in range(1, count + 1)]
    corners = [(int(x * (width - 3)) + 0.3, int(y * (height - 3)) + 0.2) for x, y in starts]
    return [[x, y, x + 1.9, y + 2.1] for x, y in corners]


def _recurrent(op: str, gates: int, states: str) -> Growth:
    def changes(steps: int = 3, batch: int = 2, features: int = 3, hidden: int = 2) -> Changes:
        return {
            "hidden_size": hidden,
            "x": (steps, batch, features),
            "w": _weights(features, 1, gates * hidden, features),
            "r": _weights(hidden, 1, gates * hidden, hidden),
            "b": _weights(2, 1, 2 * gates * hidden),
            **dict.fromkeys(states, (1, batch, hidden)),
        }

    return Growth(f"{op}/square", changes, longest={"steps": _MIDDLE, "hidden": _MIDDLE})


def _channelwise(source: str, *names: str) -> Growth:
    return Growth(
        source,
        lambda batch=2, channels=3, width=4: {
            "x": (batch, channels, 2, width),
            **dict.fromkeys(names, (channels,)),
        },
        # Two elements normalise to -1 and 1, whatever they are.
        shrinks=lambda batch=2, channels=3, height=5, width=4: {
            "x": (batch, channels, height, width),
            **dict.fromkeys(names, (channels,)),
        },
    )


def _convolution(
    batch: int = 1, channels: int = 2, filters: int = 3, height: int = 4, width: int = 5
) -> Changes:
    return {"x": (batch, channels, height, width), "w": (filters, channels, 3, 2), "b": (filters,)}


def _last_axis(op: str, *vectors: str) -> Callable[..., Changes]:
    """At a lone element, the default epsilon would multiply the backward's rounding by 316."""
    return lambda rows=3, width=4: {
        GRAPH: f"y = {op}<epsilon = 0.3>(x, {', '.join(vectors)})",
        "x": (rows, width),
        **dict.fromkeys(vectors, (width,)),
    }


def _groups(batch: int = 2, groups: int = 2, channels: int = 3, width: int = 2) -> Changes:
    return {
        "num_groups": groups,
        "x": (batch, groups * channels, width),
        **dict.fromkeys(("scale", "bias"), (groups * channels,)),
    }


def _attention(batch: int = 1, heads: int = 2, queries: int = 3, keys: int = 4, depth: int = 3) -> Changes:
    rows = {"q": queries, "k": keys, "v": keys}
    return {name: (batch, heads, count, depth) for name, count in rows.items()}


_ALIGNED = ({"channels": 32, "filters": 48, "width": 19},)
"""Whole blocks of 8 and 16 channels, for which engines have kernels of their own."""

_WINDOW = {"height": 3, "width": 2}
"""The kernel of the convolutions and pools here, which leaves an output of length 1."""

_CONV = Growth("Conv/bias", _convolution, shortest=_WINDOW, extra=_ALIGNED)
_ATTENTION = Growth("Attention/plain", _attention)
_BATCH_NORM = _channelwise("BatchNormalization/inference", "scale", "bias", "mean", "var")
_RESIZE = Growth(
    "Resize/sizes-linear",
    lambda channels=2, height=3, width=5: {
        "x": (1, channels, height, width),
        "sizes": [1, channels, 2 * height, 2 * width],
    },
)

_ELEMENTWISE = (
    # Kernels see such tensors as one long vector.
    replace(_flat("a", "b"), source="GeGLU SwiGLU/matrix"),
    replace(_flat("a", "b"), source="Mod/truncated"),
    replace(_flat("x"), source="Clip/both-bounds"),
    replace(_flat("x"), source="Ceil Floor Round Sign/flat"),
    replace(_flat("x"), source="BitCast Cast CastLike Dropout DynamicQuantizeLinear Identity Unique/*"),
    replace(_flat("x"), source="Optional OptionalGetElement/*"),
    replace(_flat("x"), source="*/matrix"),
    _variant("Gelu/tanh", "tanh", _flat("x")),
    _variant("Dropout/switch-training1", "training", _flat("x")),
    replace(_flat("a", "b"), source="Add Sub Mul Div Pow Max Min/broadcast*"),
    replace(_flat("a", "b", "c"), source="Sum Mean/broadcast"),
    replace(_flat("a", "b", "mask"), source="Where/broadcast"),
    Growth("Add Sub Mul Div Pow Max Min Sum Mean Where/broadcast*", label="broadcast", lengths=(_LONG,)),
    Growth(
        "PRelu/slope-channel",
        lambda batch=2, channels=3, width=4: {"x": (batch, channels, width), "slope": (channels, 1)},
    ),
    Growth("Range/steps", lambda length=5: {"limit": 0.5 + 0.5 * length, OUTPUT: (length,)}),
    Growth(
        "DequantizeLinear/per-axis-axis1",
        lambda rows=2, channels=3, width=4: {
            "x": (rows, channels, width),
            "scale": (channels,),
            "zero": (channels,),
        },
    ),
)

_REDUCTIONS = (
    # Factors near 1, so that a long product neither overflows nor vanishes.
    Growth(
        "ReduceProd/kept-axis",
        lambda axis0=2, axis1=3, axis2=4: {"x": _within(0.8, 1.22, axis0, axis1, axis2)},
    ),
    Growth(
        "CumProd/direction*", lambda axis0=2, axis1=4, axis2=3: {"x": _within(0.8, 1.22, axis0, axis1, axis2)}
    ),
    Growth(
        "TopK/pick-axis-2-largest1",
        lambda rows=2, length=4, columns=3: {"x": (rows, length, columns), "k": [length // 2 + 1]},
    ),
    # Its epsilon is outside the root, whose slope is infinite at a lone element.
    Growth("MeanVarianceNormalization/axes-middle", shortest={"axis1": 3}),
    Growth(
        "LayerNormalization/last-axis",
        lambda rows=3, width=4: {"x": (rows, width), "scale": (width,), "bias": (width,)},
        shrinks=_last_axis("LayerNormalization", "scale", "bias"),
        extra=({"rows": 65_537},),  # CUDA's grids end at 65,535 blocks along all axes but the first.
    ),
    Growth(
        "RMSNormalization/last-axis",
        lambda rows=3, width=4: {"x": (rows, width), "scale": (width,)},
        shrinks=_last_axis("RMSNormalization", "scale"),
    ),
    _BATCH_NORM,
    _variant("BatchNormalization/training", "training", _BATCH_NORM),
    _channelwise("InstanceNormalization/image", "scale", "bias"),
    Growth("GroupNormalization/groups", _groups, shrinks=partial(_groups, channels=5, width=4)),
    Growth("LRN/window-size3"),
    Growth(
        "NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss/weights-mean",
        lambda batch=3, classes=4, width=2: {
            "x": (batch, classes, width),
            "labels": _indices(classes, batch, width),
            "weights": (classes,),
        },
        vast=("classes",),
    ),
)

_PRODUCTS = (
    Growth(
        "MatMul/matrices",
        lambda rows=5, inner=4, columns=3: {"a": (rows, inner), "b": (inner, columns)},
        vast=("rows", "inner", "columns"),
    ),
    Growth(
        "MatMul/batch-matrix",
        lambda batch=2: {"a": (batch, 5, 7), "b": (7, 3)},
        label="shared",
    ),
    Growth(
        "MatMul/batched-square",
        lambda batch=2: {"a": (batch, 5, 7), "b": (batch, 7, 3)},
        label="batched",
    ),
    Growth("Einsum/matmul*", lambda rows=2, inner=3, columns=4: {"a": (rows, inner), "b": (inner, columns)}),
    Growth(
        "Gemm/square-transA0-transB1",
        lambda rows=5, inner=4, columns=3: {"x": (rows, inner), "w": (columns, inner), "c": (columns,)},
        vast=("columns",),
    ),
    Growth(
        "GroupedMatMul/plain",
        lambda tokens=3, experts=3, inner=4, columns=2: {
            "x": (tokens, inner),
            "w": (experts, inner, columns),
            "groups": _indices(experts, tokens, 2),
            "bias": (experts, columns),
        },
    ),
    # The determinant grows as a power of the order, and leaves float32 soon after this one.
    Growth(
        "Det/size-n3",
        lambda batch=2, order=3: {"x": Tensor((batch, order, order), domain="invertible")},
        longest={"order": _SHORT},
    ),
    _ATTENTION,
    _variant("Attention/causal-wide", "causal", _ATTENTION),
    Growth(
        "LinearAttention/default",
        lambda batch=1, steps=4, keys=2, values=3: {
            "q": (batch, steps, keys),
            "k": _weights(keys, batch, steps, keys),
            "v": (batch, steps, values),
            **dict.fromkeys(("decay", "beta"), (batch, steps, 1)),
        },
        longest={"steps": _MIDDLE},
    ),
    Growth(
        "RotaryEmbedding/positions",
        lambda batch=2, heads=1, tokens=3, pairs=2: {
            "x": (batch, heads, tokens, 2 * pairs),
            **dict.fromkeys(("cos", "sin"), (tokens + 1, pairs)),
            "positions": _indices(tokens + 1, batch, tokens),
        },
    ),
    _recurrent("RNN", 1, "h"),
    _recurrent("GRU", 3, "h"),
    _recurrent("LSTM", 4, "hc"),
    Growth(
        "DFT/full-inverse0-parts2",
        lambda batch=2, length=4: {"x": (batch, 1, length, 2)},
        longest={"length": _MIDDLE},
        extra=({"length": 256}, {"length": 2048}),  # Powers of two have an algorithm of their own.
    ),
    Growth(
        "STFT/overlap-onesided1",
        lambda batch=2, frames=3, window=4: {"x": (batch, 3 * frames + window - 2, 1), "window": (window,)},
        longest={"window": 16},
        extra=({"window": _SHORT}, {"window": 256}),
    ),
)

_WINDOWS = (
    _CONV,
    Growth(
        "Conv/stride-pads",
        lambda channels=2, height=5, width=5: {"x": (1, channels, height, width), "w": (3, channels, 3, 2)},
        label="strided",
        lengths=(_SHORT,),
    ),
    Growth(
        "Conv/depthwise",
        lambda channels=3, width=3: {
            "group": channels,
            "x": (1, channels, 5, width),
            "w": (channels, 1, 2, 2),
        },
        label="depthwise",
        shortest={"width": 2},
        lengths=(_SHORT,),
        extra=({"channels": 32, "width": 19},),
    ),
    Growth(
        "Conv/bias",
        lambda channels=2, filters=3, width=5: {
            "x": (1, channels, 3, width),
            "w": (filters, channels, 1, 1),
            "b": (filters,),
        },
        label="pointwise",
        lengths=(),
        extra=_ALIGNED,
    ),
    Growth(
        "ConvTranspose/bias",
        lambda batch=1, channels=3, filters=2, height=2, width=3: {
            "x": (batch, channels, height, width),
            "w": (channels, filters, 3, 2),
            "b": (filters,),
        },
        extra=_ALIGNED,
    ),
    Growth(
        "DeformConv/plain",
        lambda batch=1, channels=2, filters=3, height=3, width=4: {
            "x": (batch, channels, height, width),
            "w": (filters, channels, 2, 2),
            "offset": _within(0.1, 0.9, batch, 8, height - 1, width - 1),
        },
        shortest={"height": 2, "width": 2},
    ),
    Growth(
        "CausalConvWithState/plain",
        lambda batch=2, channels=2, length=4: {
            "x": (batch, channels, length),
            "w": (channels, 1, 3),
            "bias": (channels,),
        },
    ),
    Growth(
        "Col2Im/overlap",
        lambda channels=2, height=3, width=4: {
            "x": (1, 6 * channels, (height - 1) * (width - 2)),
            "image": [height, width],
        },
        shortest={"height": 2, "width": 3},
    ),
    Growth(
        "AveragePool LpPool MaxPool/overlap",
        lambda batch=1, channels=2, height=4, width=3: {"x": (batch, channels, height, width)},
        shortest=_WINDOW,
        extra=({"channels": 32, "width": 19},),
    ),
    Growth(
        "MaxUnpool/channels",
        lambda channels=2, height=1, width=2: {
            "x": (shape := (1, channels, height, width)),
            "indices": Tensor(shape, "int64", values=_distinct(4 * math.prod(shape), math.prod(shape))),
        },
    ),
    _RESIZE,
    _variant("Resize/sizes-nearest", "nearest", _RESIZE),
    _variant("Resize/sizes-cubic", "cubic", _RESIZE),
    Growth(
        "Upsample/input-nearest",
        lambda channels=2, height=2, width=4: {
            "x": (1, channels, height, width),
            "scales": [1.0, 1.0, 2.0, 2.0],
        },
    ),
    Growth(
        "AffineGrid/2d-align0",
        lambda batch=2, height=3, width=4: {
            "theta": (batch, 2, 3),
            "size": [batch, 1, height, width],
            OUTPUT: (batch, height, width, 2),
        },
    ),
    Growth(
        "GridSample/linear-zeros-align0",
        lambda batch=1, channels=2, height=3, width=4, points=5: {
            "x": (batch, channels, height, width),
            "grid": (batch, 2, points, 2),
        },
    ),
    Growth(
        "RoiAlign/boxes",
        lambda channels=2, height=4, width=5, boxes=2: {
            "x": (2, channels, height, width),
            "rois": _boxes(boxes, height, width),
            "owners": _indices(2, boxes),
        },
        longest={"boxes": _MIDDLE},
    ),
    Growth(
        "MaxRoiPool/boxes",
        lambda channels=2, height=5, width=6, boxes=3: {
            "x": (2, channels, height, width),
            "rois": [[float(k % 2), *box] for k, box in enumerate(_boxes(boxes, height, width))],
        },
        longest={"boxes": _MIDDLE},
    ),
)

_INDEXING = (
    Growth(
        "Gather/embedding*",
        lambda rows=5, width=3, picks=4: {"x": (rows, width), "indices": _indices(rows, picks)},
    ),
    Growth(
        "GatherElements/repeated-axis1",
        lambda rows=2, width=3, picks=4: {"x": (rows, width), "indices": _indices(width, rows, picks)},
    ),
    Growth(
        "GatherND/repeated-slices",
        lambda rows=3, width=2, picks=4: {"x": (rows, width), "indices": _indices(rows, picks, 1)},
    ),
    Growth(
        "Scatter ScatterElements/assign-axis0*",
        lambda picks=2, width=3: {
            "x": (picks + 1, width),
            "indices": Tensor(
                (picks, width),
                "int64",
                values=[(row + k) % (picks + 1) for row in _distinct(picks + 1, picks) for k in range(width)],
            ),
            "updates": (picks, width),
        },
    ),
    Growth(
        "ScatterElements/repeated-add",
        lambda rows=4, width=2, picks=3: {
            "x": (1, rows, width),
            "indices": _indices(rows, 1, picks, width),
            "updates": (1, picks, width),
        },
        label="add",
        lengths=(_LONG,),
    ),
    Growth(
        "ScatterND/assign*",
        lambda picks=2, width=3: {
            "x": (picks + 2, width),
            "indices": [[row] for row in _distinct(picks + 2, picks)],
            "updates": (picks, width),
        },
    ),
    Growth(
        "ScatterND/repeated-add",
        lambda rows=4, width=2, picks=3: {
            "x": (rows, width),
            "indices": _indices(rows, picks, 1),
            "updates": (picks, width),
        },
        label="add",
        lengths=(_LONG,),
    ),
    Growth(
        "TensorScatter/linear",
        lambda batch=2, tokens=2, width=3: {
            "cache": (batch, tokens + 3, width),
            "update": (batch, tokens, width),
            "starts": _indices(4, batch),
        },
    ),
    Growth(
        "Compress/axis-axis0",
        lambda rows=4, width=3: {"x": (rows, width), "condition": Tensor((rows,), "bool")},
        shrinks=lambda rows=4, width=3: {"x": (rows, width), "condition": [row != 1 for row in range(rows)]},
    ),
    Growth(
        "OneHot/values-axis-1",
        lambda picks=3, depth=4: {"indices": _indices(depth, picks), "depth": depth, OUTPUT: (picks, depth)},
    ),
    Growth(
        "ReverseSequence/time-major*",
        lambda steps=4, batch=3, width=2: {
            "x": (steps, batch, width),
            "lengths": Tensor((batch,), "int64", range=(steps // 2, steps)),
        },
    ),
    Growth(
        "NonMaxSuppression/selected-boxes-center_point_box0",
        lambda boxes=3: {
            "boxes": [_boxes(boxes, 40, 40)],
            "scores": Tensor((1, 2, boxes), domain="probability"),
            "most": [8],
        },
        large=False,
    ),
)

_SHAPES = (
    Growth(
        "Concat/uneven",
        lambda rows=2, length=3, width=2: {
            "a": (rows, 1, width),
            "b": (rows, length, width),
            "c": (rows, length + 1, width),
        },
    ),
    Growth(
        "Split/uneven",
        lambda rows=2, length=3, width=2: {
            "x": (rows, 2 * length + 2, width),
            "sizes": [1, length, length + 1],
        },
    ),
    Growth(
        "Expand/new-and-unit-axes",
        lambda copies=2, rows=3, width=4: {
            "x": (rows, 1),
            "shape": [copies, rows, width],
            OUTPUT: (copies, rows, width),
        },
    ),
    Growth(
        "Tile/square",
        lambda rows=2, width=3, copies=2: {
            "x": (rows, width),
            "repeats": [2, copies],
            OUTPUT: (2 * rows, copies * width),
        },
    ),
    Growth(
        "Slice/leading-axes*",
        lambda rows=3, length=3, width=2: {"x": (rows + 2, length + 2, width), "ends": [rows + 1, length]},
    ),
    Growth(
        "CenterCropPad/odd",
        lambda rows=5, width=2: {"x": (rows, width), "shape": [rows - 3, width + 3]},
        shortest={"rows": 4},
    ),
    Growth("Pad/asymmetric-reflect", label="reflect", lengths=(_SHORT,), shortest={"axis0": 3, "axis1": 4}),
    Growth("Reshape/copied-and-inferred*", lambda rows=2, length=3: {"x": (rows, length, 2)}),
    Growth(
        "DepthToSpace/mode-DCR", lambda channels=2, height=2, width=3: {"x": (1, 4 * channels, height, width)}
    ),
    Growth(
        "SpaceToDepth/blocks*",
        lambda channels=3, height=2, width=1: {"x": (1, channels, 2 * height, 2 * width)},
    ),
)

_CONTROL = (
    Growth("Function/attributes"),
    Growth(
        "Loop/scan-outputs*",
        lambda trips=4, width=3: {
            "x": (2, width),
            "w": _within(0.97, 1.0, 2, width),
            "trips": trips,
            OUTPUT: (trips, 2, width),
        },
        longest={"trips": _MIDDLE},
    ),
    Growth(
        "Scan/recurrence",
        lambda steps=4, width=3: {"x": (steps, width), "h0": (width,), "w": _weights(width, width, width)},
        longest={"steps": _MIDDLE, "width": _MIDDLE},
        large=False,
    ),
    Growth(
        "ConcatFromSequence/uneven-axis1",
        lambda rows=2, length=3, width=4: {"x": (rows, 1, width), "w": (rows, length, width)},
    ),
    Growth("SequenceAt SequenceErase SequenceInsert/*", lambda length=2: {"x": (length,)}),
    Growth("SequenceConstruct/repeated", lambda rows=2, width=3: {"x": (rows, width), "w": (4, width)}),
    Growth(
        "SequenceMap/additional-inputs",
        lambda items=3, width=2: {"x": (items, width), "v": (items, width), "w": (width,)},
        longest={"items": _MIDDLE},
        shortest={"items": 2},
    ),
    Growth(
        "SplitToSequence/rejoined", lambda rows=3, items=3: {"x": (rows, items)}, longest={"items": _MIDDLE}
    ),
)


def _fused_normalization(source: str, *vectors: str) -> Growth:
    return _small(
        source,
        lambda batch=2, tokens=3, width=4: {
            **dict.fromkeys(("x", "skip"), (batch, tokens, width)),
            **dict.fromkeys(vectors, (width,)),
        },
    )


_SMALL = (
    _small(
        "Einsum/square",
        lambda batch=2, rows=3, columns=4, inner=5: {"a": (batch, rows, inner), "b": (batch, columns, inner)},
        label="batched",
    ),
    _small(
        "AveragePool LpPool MaxPool/equal-pads",
        lambda height=4, width=5: {"x": (2, 3, height, width)},
        label="padded",
    ),
    _small("ai.onnx.ml.ArrayFeatureExtractor ai.onnx.ml.Normalizer/*", lambda rows=2: {"x": (rows, 4)}),
    _small(
        "ai.onnx.ml.Imputer ai.onnx.ml.LinearRegressor ai.onnx.ml.Scaler/*", lambda rows=2: {"x": (rows, 3)}
    ),
    _small(
        "ai.onnx.ml.LinearClassifier ai.onnx.ml.SVMClassifier ai.onnx.ml.SVMRegressor/*",
        lambda rows=2: {"x": (rows, 2)},
    ),
    _small(
        "com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu/*",
        lambda length=8: {"x": (length,)},
    ),
    _small("com.microsoft.BiasGelu/plain", lambda rows=2, width=4: {"x": (rows, width), "bias": (width,)}),
    _small(
        "com.microsoft.FusedConv/residual",
        lambda channels=2, filters=3, height=3, width=3: {
            "x": (1, channels, height, width + 1),
            "w": (filters, channels, 3, 2),
            "b": (filters,),
            "z": (1, filters, height, width),
        },
    ),
    _small(
        "com.microsoft.FusedGemm/leaky",
        lambda rows=3, inner=4, columns=2: {"x": (rows, inner), "w": (columns, inner), "c": (columns,)},
    ),
    _small(
        "com.microsoft.FusedMatMul/transposed",
        lambda batch=2, rows=3, inner=4, columns=5: {"a": (batch, inner, rows), "b": (columns, inner)},
    ),
    _small("com.microsoft.MatMulNBits/short-block", lambda batch=2, rows=2: {"x": (batch, rows, 20)}),
    _small(
        "com.microsoft.Attention/mask-lengths",
        lambda batch=2, tokens=3: {"x": (batch, tokens, 4), "mask": [tokens] * batch},
    ),
    _small(
        "com.microsoft.MultiHeadAttention/cross",
        lambda batch=2, queries=2, keys=3: {
            "q": (batch, queries, 4),
            "k": (batch, keys, 4),
            "v": (batch, keys, 6),
            "mask": [keys] * batch,
        },
    ),
    _small(
        "com.microsoft.GroupQueryAttention/prompt",
        lambda batch=2, tokens=3: {
            "q": (batch, tokens, 16),
            **dict.fromkeys("kv", (batch, tokens, 8)),
            "last": [tokens - 1] * batch,
            "total": tokens,
        },
    ),
    _small("com.microsoft.RotaryEmbedding/offset", lambda batch=2, tokens=3: {"x": (batch, tokens, 8)}),
    _small(
        "com.microsoft.EmbedLayerNormalization/bert",
        lambda batch=2, tokens=3: dict.fromkeys(("ids", "kinds", "mask"), (batch, tokens)),
    ),
    _small(
        "com.microsoft.SimplifiedLayerNormalization/last*",
        _last_axis("SimplifiedLayerNormalization", "scale"),
    ),
    _fused_normalization("com.microsoft.SkipLayerNormalization/sum", "gamma", "beta", "bias"),
    _fused_normalization("com.microsoft.SkipSimplifiedLayerNormalization/sum", "gamma", "bias"),
)

GROWTHS = (*_SMALL, *_REDUCTIONS, *_PRODUCTS, *_WINDOWS, *_INDEXING, *_SHAPES, *_CONTROL, *_ELEMENTWISE)
