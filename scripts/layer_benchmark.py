"""What a layer's forward and backward pass cost on onnxruntime, in float32 on one thread.

Usage: python scripts/layer_benchmark.py [WORD]...
It prints a row for each layer whose label has one of the words, or for all, against the layer's own forward
pass and against both passes in PyTorch. A layer is within its budget at 6 forward passes or twice PyTorch's
time, whichever is more. Each gradient is compared with PyTorch's, so that only right ones are timed.
DeformConv and RoiAlign have a peer only if torchvision is installed.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from speed_benchmark import spelt, timed
from torch.nn import functional as F

from gradcheck import differentiate
from gradcheck.protos import declaration

PASSES, TIMES_PYTORCH = 6, 2
RNG = np.random.default_rng(0)


@dataclass
class Layer:
    label: str
    graph: str
    """The inputs are named `x`, `a`, `b` and so on, and the constants `k` and `m`."""
    inputs: list
    """Shapes, or arrays. All floats get a gradient."""
    peer: Callable | None
    constants: tuple = ()
    opset: int = 20

    def model(self, feeds: dict) -> onnx.ModelProto:
        model = onnx.parser.parse_model(
            f'<ir_version: 10, opset_import: ["" : {self.opset}]> g () => (y) {{ {self.graph} }}'
        )
        model.graph.input.extend(declaration(*entry) for entry in feeds.items())
        model.graph.initializer.extend(map(numpy_helper.from_array, map(np.asarray, self.constants), "km"))
        return model


def uniform(low, high, *shape):
    return RNG.uniform(low, high, shape).astype(np.float32)


def conv(label, image, kernel, stride=1, dilation=1, groups=1):
    rank, pad = len(kernel) - 2, kernel[-1] // 2 * dilation
    attributes = f"pads = {[pad] * 2 * rank}, strides = {[stride] * rank}, group = {groups}"
    attributes += f", dilations = {[dilation] * rank}"
    peer = getattr(F, f"conv{rank}d")
    return Layer(
        label,
        f"y = Conv<{attributes}>(x, a, b)",
        [image, kernel, kernel[:1]],
        lambda *tensors: peer(*tensors, stride, pad, dilation, groups),
    )


def recurrent(op, gates, order):
    """PyTorch has the gates in another order."""
    module = getattr(torch.nn, op)(128, 256)

    def peer(x, w, r):
        w, r = (weight[0].view(gates, 256, -1)[order].flatten(0, 1) for weight in (w, r))
        weights = {
            "weight_ih_l0": w,
            "weight_hh_l0": r,
            "bias_ih_l0": torch.zeros(len(w)),
            "bias_hh_l0": torch.zeros(len(w)),
        }
        return torch.func.functional_call(module, weights, x)[0].unsqueeze(1)

    inputs = [(64, 32, 128), *(uniform(-0.06, 0.06, 1, gates * 256, size) for size in (128, 256))]
    return Layer(
        op, f"y = {op}<hidden_size = 256{', linear_before_reset = 1' * (op == 'GRU')}>(x, a, b)", inputs, peer
    )


def scatter(reduction, name):
    rows = RNG.integers(0, 4096, 4096)
    index = torch.from_numpy(rows)[:, None].expand(-1, 256)
    inputs = [uniform(0.5, 1.5, 4096, 256), uniform(0.5, 1.5, 4096, 256)]
    graph = f'y = ScatterND<reduction = "{reduction}">(x, k, a)'
    return Layer(
        f"ScatterND, {reduction}",
        graph,
        inputs,
        lambda x, a: x.scatter_reduce(0, index, a, name),
        [rows[:, None]],
    )


def rotated(x, cos, sin):
    (first, second), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    return torch.cat([cos * first - sin * second, sin * first + cos * second], -1)


def layers() -> list[Layer]:
    image, tokens, wide, channels = (8, 64, 56, 56), (4096, 768), (1024, 3072), [(64,), (64,)]
    double, classes = np.float32([1, 1, 2, 2]), RNG.integers(0, 3072, 1024)
    activations = {
        "Relu": F.relu, "LeakyRelu": F.leaky_relu, "Elu": F.elu, "Selu": F.selu, "Celu": F.celu,
        "Sigmoid": torch.sigmoid, "Tanh": torch.tanh, "HardSwish": F.hardswish, "Softplus": F.softplus,
        "Softsign": F.softsign, "Mish": F.mish, "Gelu": F.gelu,
        "Softmax": lambda x: x.softmax(-1), "LogSoftmax": lambda x: x.log_softmax(-1),
    }  # fmt: skip
    boxes = np.sort(uniform(0, 55, 128, 2, 2), 1).reshape(128, 4)
    owners = RNG.integers(0, 8, 128)
    owned = torch.from_numpy(np.c_[owners, boxes].astype(np.float32))
    vision = import_module("torchvision.ops") if find_spec("torchvision") else None
    angles = uniform(-1, 1, 2, 8, 256, 32)
    return [
        conv("Conv, 3×3", image, (64, 64, 3, 3)),
        conv("Conv, 1×1", image, (128, 64, 1, 1)),
        conv("Conv, 3×3 with stride 2", image, (128, 64, 3, 3), stride=2),
        conv("Conv, 7×7 with stride 2", (8, 3, 224, 224), (64, 3, 7, 7), stride=2),
        conv("Conv, 3×3 with dilation 2", image, (64, 64, 3, 3), dilation=2),
        conv("Conv, 3×3 in 8 groups", image, (64, 8, 3, 3), groups=8),
        conv("Conv, depthwise 3×3", (8, 96, 56, 56), (96, 1, 3, 3), groups=96),
        conv("Conv, depthwise 3×3 with stride 2", (8, 96, 56, 56), (96, 1, 3, 3), stride=2, groups=96),
        conv("Conv, depthwise 7×7", (8, 96, 56, 56), (96, 1, 7, 7), groups=96),
        conv("Conv, 1-D", (8, 128, 1024), (128, 128, 5)),
        conv("Conv, 3-D", (2, 16, 16, 32, 32), (16, 16, 3, 3, 3)),
        Layer(
            "ConvTranspose, 4×4 with stride 2",
            "y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, a)",
            [(8, 64, 28, 28), (64, 64, 4, 4)],
            lambda x, a: F.conv_transpose2d(x, a, None, 2, 1),
        ),
        Layer(
            "DeformConv",
            "y = DeformConv<pads = [1, 1, 1, 1]>(x, a, b)",
            [(4, 64, 28, 28), (64, 64, 3, 3), (4, 18, 28, 28)],
            vision and (lambda x, a, b: vision.deform_conv2d(x, b, a, padding=1)),
        ),
        Layer("Gemm", "y = Gemm<transB = 1>(x, a, b)", [(1024, 768), (768, 768), (768,)], F.linear),
        Layer("MatMul, batched", "y = MatMul(x, a)", [(96, 128, 64), (96, 64, 128)], torch.matmul),
        Layer(
            "Einsum",
            'y = Einsum<equation = "bik,bjk->bij">(x, a)',
            [(96, 128, 64)] * 2,
            lambda x, a: x @ a.mT,
        ),
        Layer(
            "Gather, an embedding",
            "y = Gather(x, a)",
            [(8192, 768), RNG.integers(0, 8192, 4096)],
            lambda x, a: F.embedding(a, x),
        ),
        Layer(
            "MaxPool, 2×2",
            "y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)",
            [image],
            lambda x: F.max_pool2d(x, 2),
        ),
        Layer(
            "MaxPool, 3×3 with stride 2",
            "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(x)",
            [image],
            lambda x: F.max_pool2d(x, 3, 2, 1),
        ),
        Layer(
            "AveragePool, 2×2",
            "y = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(x)",
            [image],
            lambda x: F.avg_pool2d(x, 2),
        ),
        Layer(
            "AveragePool, 3×3",
            "y = AveragePool<kernel_shape = [3, 3]>(x)",
            [image],
            lambda x: F.avg_pool2d(x, 3, 1),
        ),
        Layer(
            "LpPool",
            "y = LpPool<kernel_shape = [2, 2], strides = [2, 2]>(x)",
            [image],
            lambda x: F.lp_pool2d(x, 2, 2),
        ),
        Layer(
            "GlobalAveragePool", "y = GlobalAveragePool(x)", [image], lambda x: F.adaptive_avg_pool2d(x, 1)
        ),
        Layer("GlobalMaxPool", "y = GlobalMaxPool(x)", [image], lambda x: x.amax((2, 3), True)),
        Layer(
            "BatchNormalization",
            "y = BatchNormalization(x, a, b, k, m)",
            [image, *channels],
            lambda x, a, b: F.batch_norm(x, torch.zeros(64), torch.ones(64), a, b),
            [np.zeros(64, "f"), np.ones(64, "f")],
        ),
        Layer(
            "BatchNormalization, in training",
            "y, u, v = BatchNormalization<training_mode = 1>(x, a, b, k, m)",
            [image, *channels],
            lambda x, a, b: F.batch_norm(x, None, None, a, b, True),
            [np.zeros(64, "f"), np.ones(64, "f")],
        ),
        Layer(
            "InstanceNormalization",
            "y = InstanceNormalization(x, a, b)",
            [image, *channels],
            lambda x, a, b: F.instance_norm(x, None, None, a, b),
        ),
        Layer(
            "GroupNormalization",
            "y = GroupNormalization<num_groups = 8>(x, a, b)",
            [image, *channels],
            lambda x, a, b: F.group_norm(x, 8, a, b),
            opset=21,
        ),
        Layer(
            "LayerNormalization",
            "y = LayerNormalization(x, a, b)",
            [tokens, (768,), (768,)],
            lambda x, a, b: F.layer_norm(x, [768], a, b),
        ),
        Layer(
            "RMSNormalization",
            "y = RMSNormalization(x, a)",
            [tokens, (768,)],
            lambda x, a: F.rms_norm(x, [768], a, 1e-5),
            opset=23,
        ),
        Layer("LpNormalization", "y = LpNormalization(x)", [tokens], F.normalize),
        Layer("LRN", "y = LRN<size = 5>(x)", [image], lambda x: F.local_response_norm(x, 5)),
        *(Layer(op, f"y = {op}(x)", [wide], peer) for op, peer in activations.items()),
        Layer(
            "Gelu, tanh", 'y = Gelu<approximate = "tanh">(x)', [wide], lambda x: F.gelu(x, approximate="tanh")
        ),
        Layer("Swish", "y = Swish(x)", [wide], F.silu, opset=24),
        Layer("HardSigmoid", "y = HardSigmoid<alpha = 0.16666667>(x)", [wide], F.hardsigmoid),
        Layer("Clip", "y = Clip(x, k, m)", [wide], F.relu6, [np.float32(0), np.float32(6)]),
        Layer("PRelu", "y = PRelu(x, a)", [image, (64, 1, 1)], lambda x, a: F.prelu(x, a.view(64))),
        Layer("Dropout", "y = Dropout(x, k, m)", [wide], None, [np.float32(0.1), True]),
        Layer(
            "SoftmaxCrossEntropyLoss", "y = SoftmaxCrossEntropyLoss(x, a)", [wide, classes], F.cross_entropy
        ),
        Layer(
            "Attention, causal",
            "y = Attention<is_causal = 1>(x, a, b)",
            [(8, 12, 128, 64)] * 3,
            lambda *tensors: F.scaled_dot_product_attention(*tensors, is_causal=True),
            opset=23,
        ),
        Layer(
            "RotaryEmbedding",
            "y = RotaryEmbedding(x, k, m)",
            [(8, 12, 256, 64)],
            lambda x: rotated(x, *torch.from_numpy(angles)),
            angles,
            23,
        ),
        recurrent("RNN", 1, [0]),
        recurrent("GRU", 3, [1, 0, 2]),
        recurrent("LSTM", 4, [0, 2, 3, 1]),
        Layer(
            "Resize, nearest by 2",
            'y = Resize(x, "", k)',
            [image],
            lambda x: F.interpolate(x, None, 2),
            [double],
        ),
        Layer(
            "Resize, linear by 2",
            'y = Resize<mode = "linear">(x, "", k)',
            [image],
            lambda x: F.interpolate(x, None, 2, "bilinear"),
            [double],
        ),
        Layer(
            "Resize, cubic by 2",
            'y = Resize<mode = "cubic">(x, "", k)',
            [image],
            lambda x: F.interpolate(x, None, 2, "bicubic"),
            [double],
        ),
        Layer(
            "GridSample",
            "y = GridSample(x, a)",
            [(4, 32, 64, 64), uniform(-1, 1, 4, 64, 64, 2)],
            lambda x, a: F.grid_sample(x, a, align_corners=False),
        ),
        Layer(
            "RoiAlign",
            "y = RoiAlign<output_height = 7, output_width = 7, sampling_ratio = 2>(x, k, m)",
            [image],
            vision and (lambda x: vision.roi_align(x, owned, 7, 1, 2, True)),
            [boxes, owners],
        ),
        Layer(
            "DepthToSpace",
            'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)',
            [image],
            lambda x: F.pixel_shuffle(x, 2),
        ),
        Layer(
            "Pad, reflect",
            'y = Pad<mode = "reflect">(x, k)',
            [image],
            lambda x: F.pad(x, [1] * 4, "reflect"),
            [[0, 0, 1, 1] * 2],
        ),
        Layer(
            "Det", "y = Det(x)", [np.eye(32, dtype="f") + uniform(-0.1, 0.1, 64, 32, 32)], torch.linalg.det
        ),
        scatter("mul", "prod"),
        scatter("max", "amax"),
    ]


def session(model: onnx.ModelProto):
    import onnxruntime  # Only now that its telemetry is off.

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def row(layer: Layer) -> str:
    arrays = [
        RNG.standard_normal(given, np.float32) if isinstance(given, tuple) else given
        for given in layer.inputs
    ]
    feeds = dict(zip("xabc", arrays, strict=False))
    forward, both = session(model := layer.model(feeds)), session(differentiate(model))
    seed = RNG.standard_normal(forward.run(None, feeds)[0].shape, np.float32)
    tensors = [torch.from_numpy(array).requires_grad_(array.dtype.kind == "f") for array in arrays]

    def ours():
        return both.run(None, feeds | {"y_grad": seed})[1:]

    def theirs():
        return torch.autograd.grad(
            layer.peer(*tensors),
            [tensor for tensor in tensors if tensor.requires_grad],
            torch.from_numpy(seed),
        )

    if layer.peer:
        for mine, other in zip(ours(), theirs(), strict=True):
            assert np.linalg.norm(mine - other.numpy()) < 1e-2 * np.linalg.norm(mine), layer.label
    backwards = [ours, theirs] if layer.peer else [ours]
    alone, whole, *peer = timed(lambda: forward.run(None, feeds), *backwards, repeats=15)
    within = whole <= max([PASSES * alone, *(TIMES_PYTORCH * seconds for seconds in peer)])
    cells = [layer.label, "×".join(map(str, arrays[0].shape)), spelt(whole), f"{whole / alone:.1f}"]
    return (
        f"| {' | '.join(cells)} | {f'{whole / peer[0]:.1f}' if peer else ''} | {'' if within else 'over'} |"
    )


def main() -> None:
    torch.set_num_threads(1)
    print("| Layer | Input | Both passes | Forward passes | Times PyTorch's | Budget |")
    print("|---|---|--:|--:|--:|---|")
    for layer in layers():
        if any(word in layer.label for word in sys.argv[1:] or [""]):
            print(row(layer), flush=True)


if __name__ == "__main__":
    main()
