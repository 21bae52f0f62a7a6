"""A second witness: PyTorch's autograd shares no code with our rules and takes no differences."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest

from gradcheck.backends import open_backend

torch = pytest.importorskip("torch")
F = torch.nn.functional

OPSET = 26
# Both sides work in float64 on a few dozen elements. Float attributes below are exact in float32.
TOLERANCE = 1e-10


class Row(NamedTuple):
    """One node, its counterpart, and its inputs a, b, c, ...: each an array, or a shape to draw."""

    node: str
    counterpart: object
    inputs: tuple
    opset: int = OPSET


def row(node, counterpart, *inputs, opset=OPSET):
    return Row(node, counterpart, inputs, opset)


def ints(*values):
    return np.array(values, np.int64)


def between(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, shape or (2, 3))


def scatter_reduce(how):
    return lambda x, i, u: x.scatter_reduce(1, i, u, how)


def recurrent(kind, order):
    """A layer of torch.nn on ONNX's inputs, whose gates come in another order."""

    def run(x, w, r, bias):
        def gates(tensor):
            return torch.cat([tensor.chunk(len(order))[index] for index in order])

        names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"]
        weights = dict(zip(names, map(gates, [w[0], r[0], *bias[0].chunk(2)]), strict=True))
        return torch.func.functional_call(kind(3, 2, dtype=torch.float64), weights, x)[0].unsqueeze(1)

    return run


def stft(x, step, window):
    spectra = torch.stft(x[..., 0], len(window), int(step), window=window, center=False, return_complex=True)
    return torch.view_as_real(spectra.mT)


def repeated_sine(count, going, x):
    for _ in range(count):
        x = torch.sin(x) * x
    return x


M, CUBE, IMAGE = (2, 3), (2, 3, 4), (2, 4, 5, 6)
ANYWHERE = ["Abs", "Asinh", "Atan", "Cos", "Cosh", "Erf", "Exp", "Floor", "Neg", "Sign", "Sin", "Sinh", "Tan"]
ACTIVATIONS = ["Elu", "Gelu", "HardSwish", "Mish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"]
REPEATED = ints([0, 2, 0, 0], [1, 1, 2, 0])

ROWS = [
    *(row(name, getattr(torch, name.lower()), M) for name in ANYWHERE),
    *(row(name, getattr(F, name.lower()), between(-4, 4, 3, 4)) for name in ACTIVATIONS),
    *(row(name, getattr(torch, name.lower()), between(-0.9, 0.9)) for name in ("Acos", "Asin", "Atanh")),
    *(row(name, getattr(torch, name.lower()), between(1.2, 3)) for name in ("Acosh", "Log", "Sqrt")),
    *(row(name, getattr(torch, name.lower()), (2, 1, 4), (3, 1)) for name in ("Add", "Sub", "Mul", "Div")),
    row("Reciprocal", torch.reciprocal, M),
    row("Pow", torch.pow, between(0.5, 2), (3,)),
    row("Max", torch.maximum, M, (3,)),
    row("Min", torch.minimum, M, (2, 1)),
    row("Mod<fmod = 1>", torch.fmod, between(-9, 9), (3,)),
    row("Where", torch.where, np.array([True, False, True]), M, (2, 1)),
    row("Clip", torch.clamp, (3, 4), np.array(-0.5), np.array(0.25)),
    row("LeakyRelu<alpha = 0.25>", lambda x: F.leaky_relu(x, 0.25), M),
    row("Celu<alpha = 0.5>", lambda x: F.celu(x, 0.5), M, opset=28),
    row("PRelu", F.prelu, M, (3,)),
    row("Swish", F.silu, M),
    row("Shrink<lambd = 0.5, bias = 0.5>", F.softshrink, (3, 4)),
    row("Softmax<axis = 1>", lambda x: x.softmax(1), CUBE),
    row("LogSoftmax<axis = 0>", lambda x: x.log_softmax(0), CUBE),
    # Reductions and running reductions.
    *(
        row(f"Reduce{name}<keepdims = 0>", lambda x, _, f=f: f(x, dim=1), CUBE, ints(-2))
        for name, f in {
            "Sum": torch.sum,
            "Mean": torch.mean,
            "Max": torch.amax,
            "Min": torch.amin,
            "Prod": torch.prod,
            "LogSumExp": torch.logsumexp,
            "L2": torch.linalg.vector_norm,
        }.items()
    ),
    row("CumSum", lambda x, _: x.cumsum(1), CUBE, np.array(1)),
    row("CumProd", lambda x, _: x.cumprod(1), np.array([[2, 0, 3, -1], [0.5, -2, 4, 3]]), np.array(1)),
    row("LogCumSumExp<axis = 1>", lambda x: x.logcumsumexp(1), CUBE, opset=29),
    # Linear algebra and transforms.
    row("MatMul", torch.matmul, (2, 1, 3, 4), (3, 4, 2)),
    row("Gemm<transB = 1, alpha = 0.5>", lambda x, w, c: c.addmm(x, w.T, alpha=0.5), (5, 4), (3, 4), (3,)),
    row(
        'Einsum<equation = "...ii,ij->j...">', lambda *x: torch.einsum("...ii,ij->j...", x), (2, 3, 3), (3, 4)
    ),
    row("Det", torch.linalg.det, (2, 3, 3)),
    row("Det", torch.linalg.det, (2, 9, 9)),
    row("DFT<onesided = 1>", lambda x: torch.view_as_real(torch.fft.rfft(x[..., 0])), (2, 7, 1)),
    row(
        "DFT<onesided = 1, inverse = 1>",
        lambda x: torch.fft.irfft(torch.view_as_complex(x))[..., None],
        (2, 4, 2),
    ),
    row("STFT", stft, (2, 11, 1), np.array(2), (4,)),
    # Layout and indexing.
    row("Reshape", lambda x, _: x.reshape(4, 6), CUBE, ints(4, -1)),
    row("Transpose<perm = [1, 2, 0]>", lambda x: x.permute(1, 2, 0), CUBE),
    row("Concat<axis = 1>", lambda *x: torch.cat(x, 1), M, (2, 1)),
    row("Split<axis = 2>", lambda x, _: x.split([1, 3], 2), CUBE, ints(1, 3)),
    row("Slice", lambda x, *_: x[:, 1::2], (2, 6), ints(1), ints(6), ints(1), ints(2)),
    row("Expand", lambda x, _: x.expand(CUBE), (3, 1), ints(*CUBE)),
    row("Tile", lambda x, _: x.repeat(3, 2), M, ints(3, 2)),
    row("Trilu<upper = 0>", lambda x, _: x.tril(1), CUBE, np.array(1)),
    row('Pad<mode = "reflect">', lambda x, _: F.pad(x, (2, 1), "reflect"), CUBE, ints(0, 0, 2, 0, 0, 1)),
    row('Pad<mode = "wrap">', lambda x, _: F.pad(x, (2, 1), "circular"), CUBE, ints(0, 0, 2, 0, 0, 1)),
    row("Gather<axis = 1>", lambda x, i: x[:, i], CUBE, REPEATED),
    row("GatherElements<axis = 1>", lambda x, i: x.gather(1, i), M, REPEATED),
    row("GatherND", lambda x, i: x[*i.T], CUBE, ints([1, 2], [0, 0], [1, -1])),
    row('ScatterElements<axis = 1, reduction = "mul">', scatter_reduce("prod"), M, REPEATED, (2, 4)),
    row('ScatterElements<axis = 1, reduction = "max">', scatter_reduce("amax"), M, REPEATED, (2, 4)),
    row(
        'ScatterElements<axis = 1, reduction = "mean">', scatter_reduce("mean"), M, REPEATED, (2, 4), opset=29
    ),
    row("ScatterND", lambda x, i, u: x.index_put((*i.T,), u), CUBE, ints([1, 2], [0, 0]), (2, 4)),
    row("Compress<axis = 1>", lambda x, keep: x[:, keep], CUBE, np.array([True, False, True])),
    row("TopK<axis = 1>", lambda x, _: x.topk(2, 1), CUBE, ints(2)),
    row('DepthToSpace<blocksize = 2, mode = "CRD">', lambda x: F.pixel_shuffle(x, 2), (1, 8, 2, 3)),
    row(
        'SpaceToDepth<blocksize = 2, mode = "CRD">', lambda x: F.pixel_unshuffle(x, 2), (1, 2, 4, 6), opset=28
    ),
    # Windows and resampling.
    row(
        "Conv<strides = [2, 1], pads = [1, 0, 1, 0], dilations = [1, 2], group = 2>",
        lambda *x: F.conv2d(*x, (2, 1), (1, 0), (1, 2), 2),
        *(IMAGE, (6, 2, 2, 3), (6,)),
    ),
    row(
        "ConvTranspose<strides = [3], pads = [1, 1], output_padding = [2], group = 2>",
        lambda *x: F.conv_transpose1d(*x, 3, 1, 2, 2),
        *((2, 4, 5), (4, 3, 3), (6,)),
    ),
    row(
        "MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>",
        lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
        IMAGE,
    ),
    row(
        "AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>",
        lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        IMAGE,
    ),
    row("LpPool<kernel_shape = [2, 3]>", lambda x: F.lp_pool2d(x, 2, (2, 3), 1), IMAGE),
    row("GlobalAveragePool", lambda x: F.adaptive_avg_pool2d(x, 1), IMAGE),
    row("GlobalMaxPool", lambda x: F.adaptive_max_pool2d(x, 1), IMAGE),
    row("Col2Im", lambda x, *_: F.fold(x, (3, 4), (2, 2)), (2, 8, 6), ints(3, 4), ints(2, 2)),
    row(
        'Resize<mode = "linear">(a, "", "", b)',
        lambda x, _: F.interpolate(x, (8, 4), mode="bilinear"),
        *(IMAGE, ints(2, 4, 8, 4)),
    ),
    row(
        'Resize<mode = "cubic", coordinate_transformation_mode = "align_corners">(a, "", "", b)',
        lambda x, _: F.interpolate(x, (3, 9), mode="bicubic", align_corners=True),
        *(IMAGE, ints(2, 4, 3, 9)),
    ),
    row("GridSample", lambda x, grid: F.grid_sample(x, grid, align_corners=False), IMAGE, (2, 3, 2, 2)),
    row("AffineGrid", lambda theta, _: F.affine_grid(theta, IMAGE, False), (2, 2, 3), ints(*IMAGE)),
    # Layers and losses.
    row(
        "BatchNormalization<epsilon = 0.125>",
        lambda x, s, c, mean, var: F.batch_norm(x, mean, var, s, c, eps=0.125),
        *(CUBE, (3,), (3,), np.float32([0.5, -1, 0]), np.float32([1, 2, 0.25])),
    ),
    row(
        "InstanceNormalization<epsilon = 0.125>",
        lambda x, s, c: F.instance_norm(x, weight=s, bias=c, eps=0.125),
        *(CUBE, (3,), (3,)),
    ),
    row(
        "LayerNormalization<axis = 1, epsilon = 0.125>",
        lambda x, s, c: F.layer_norm(x, (3, 4), s, c, 0.125),
        *(CUBE, (3, 4), (3, 4)),
    ),
    row(
        "GroupNormalization<num_groups = 2, epsilon = 0.125>",
        lambda x, s, c: F.group_norm(x, 2, s, c, 0.125),
        *(IMAGE, (4,), (4,)),
    ),
    row("RMSNormalization<epsilon = 0.125>", lambda x, s: F.rms_norm(x, (4,), s, 0.125), CUBE, (4,)),
    row("LpNormalization<axis = 1>", F.normalize, CUBE),
    row("LRN<size = 3, alpha = 0.75>", lambda x: F.local_response_norm(x, 3, 0.75), IMAGE),
    row(
        "SoftmaxCrossEntropyLoss<ignore_index = 1>",
        lambda x, t: F.cross_entropy(x, t, ignore_index=1),
        CUBE,
        REPEATED,
    ),
    row(
        'NegativeLogLikelihoodLoss<reduction = "sum">',
        lambda x, t: F.nll_loss(x, t, reduction="sum"),
        CUBE,
        REPEATED,
    ),
    row("RNN<hidden_size = 2>", recurrent(torch.nn.RNN, [0]), (4, 2, 3), (1, 2, 3), (1, 2, 2), (1, 4)),
    row(
        "GRU<hidden_size = 2, linear_before_reset = 1>",
        recurrent(torch.nn.GRU, [1, 0, 2]),
        *((4, 2, 3), (1, 6, 3), (1, 6, 2), (1, 12)),
    ),
    row(
        "LSTM<hidden_size = 2>",
        recurrent(torch.nn.LSTM, [0, 2, 3, 1]),
        (4, 2, 3),
        (1, 8, 3),
        (1, 8, 2),
        (1, 16),
    ),
    row(
        "Attention<is_causal = 1>",
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
        *((2, 4, 3, 4), (2, 2, 3, 4), (2, 2, 3, 5)),
    ),
    row(
        "Loop<body = step (int64 i, bool on, double[2,3] x) => (bool still, double[2,3] y)"
        " { still = Identity(on)  s = Sin(x)  y = Mul(s, x) }>",
        repeated_sine,
        *(np.array(3), np.array(True), M),
    ),
]


def operator(row):
    return row.node.partition("<")[0]


def model_of(row, inputs, outputs):
    def declare(arrays):
        return [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    call = row.node if row.node.endswith(")") else f"{row.node}({', '.join(inputs)})"
    node = onnx.parser.parse_node(f"{', '.join(outputs)} = {call}")
    graph = onnx.helper.make_graph([node], "row", declare(inputs), declare(outputs))
    return onnx.helper.make_model_gen_version(graph, opset_imports=[onnx.helper.make_opsetid("", row.opset)])


def test_the_table_has_at_least_sixty_operators():
    assert len(set(map(operator, ROWS))) >= 60


@pytest.mark.parametrize("row", ROWS, ids=operator)
def test_gradients_agree_with_autograd(row):
    if row.opset > onnx.defs.onnx_opset_version():
        pytest.skip(f"the installed onnx has no opset {row.opset}")
    random = np.random.default_rng(0)
    arrays = [random.normal(size=x) if isinstance(x, tuple) else x for x in row.inputs]
    inputs = dict(zip("abcde", arrays, strict=False))
    # A float32 input is one that PyTorch cannot differentiate.
    tensors = {name: torch.tensor(x, requires_grad=x.dtype == np.float64) for name, x in inputs.items()}
    wrt = [name for name, x in tensors.items() if x.requires_grad]
    results = row.counterpart(*(x.double() if x.is_floating_point() else x for x in tensors.values()))
    results = {f"out{i}": y for i, y in enumerate(results if isinstance(results, tuple) else [results])}
    cotangents = {name: random.normal(size=y.shape) for name, y in results.items() if y.is_floating_point()}
    loss = sum((results[name] * torch.tensor(g)).sum() for name, g in cotangents.items())
    expected = torch.autograd.grad(loss, [tensors[name] for name in wrt])

    outputs = {name: y.detach().numpy() for name, y in results.items()}
    with open_backend("precise") as engine:
        forward, gradients = engine.vjp(model_of(row, inputs, outputs), inputs, cotangents, wrt)
    wanted = outputs | {name: g.numpy() for name, g in zip(wrt, expected, strict=True)}
    for name, value in wanted.items():
        np.testing.assert_allclose(
            (forward | gradients)[name],
            value,
            rtol=0,
            atol=TOLERANCE * abs(value).max(),
            err_msg=name,
            strict=True,
        )
