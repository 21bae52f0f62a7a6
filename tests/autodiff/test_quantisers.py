"""What onnxruntime's quantisers write keeps its outputs, and has an estimate of the float gradient."""

import warnings
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from gradcheck import CutGradientWarning, differentiate, gradcheck

pytestmark = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32), reason="an older onnxruntime"
)

# Each network has no path around an operator, so a gradient that one of them loses is missed in the result.
IMAGES = """g (float[N,2,6,6] x) => (float[N,4] y, int64[N,1] best)
    <float low = {-1}, float high = {2}, int64[8] pads = {0,0,1,0,0,0,0,1}, float[4] twice = {1,1,2,2},
     int64[2] halves = {2,2}, int64[1] last = {3}, int64[3] rows = {0,4,1}, int64[4] order = {2,0,3,1},
     bool[4] pick = {1,0,0,1}> {
    a = Conv<pads = [1,1,1,1]>(x, kernel)  b = LeakyRelu<alpha = 0.3>(a)  c = Pad(b, pads)
    d = MaxPool<kernel_shape = [2,2]>(c)  e = Resize(d, "", twice)
    f = AveragePool<kernel_shape = [3,3], strides = [2,2], ceil_mode = 1, count_include_pad = 1>(e)
    g, h = Split<axis = 1>(f, halves)  i = Sigmoid(g)  j = Mul(i, h)  k = Add(g, h)  l = Relu(k)
    m = Concat<axis = 1>(j, l)  n = GlobalAveragePool(m)  o = Squeeze(n, last)
    p = Transpose<perm = [0,2,1]>(o)
    q = Reshape(p, rows)  r = Unsqueeze(q, last)  s = Flatten(r)  t = Gemm<transB = 1>(s, dense, shift)
    u = MatMul(s, square)  v = Clip(u, low, high)  w = Where(pick, t, v)  z = Gather<axis = 1>(w, order)
    y = Softmax<axis = 1>(z)  best = ArgMax<axis = 1>(z)
}"""
TEXT = """g (float[N,5,32] x, int32[N,5] ids) => (float[5,2,N,4] y) <float[5,N,24] steps> {
    words, lengths = com.microsoft.EmbedLayerNormalization(ids, "", table, positions, "", gamma, beta)
    more = Gather(second_table, ids)  both = Add(words, more)  gated = Mul(x, both)
    seen = com.microsoft.Attention<num_heads = 2>(gated, qkv, qkv_bias)
    mixed = MatMul(seen, wide)  steps = Transpose<perm = [1,0,2]>(mixed)
    y = LSTM<hidden_size = 4, direction = "bidirectional">(steps, gates, recurrence, gate_bias)
}"""
LAYERS = (
    """g (float[N,5,32] x) => (float[N,5,24] y) { a = MatMul(x, square)  b = Tanh(a)  y = MatMul(b, wide) }"""
)
WEIGHTS = {
    LAYERS: {"square": (32, 32), "wide": (32, 24)},
    IMAGES: {"kernel": (4, 2, 3, 3), "dense": (4, 4), "shift": (4,), "square": (4, 4)},
    TEXT: {
        "table": (9, 32),
        "positions": (5, 32),
        "gamma": (32,),
        "beta": (32,),
        "second_table": (9, 32),
        "qkv": (32, 96),
        "qkv_bias": (96,),
        "wide": (32, 24),
        "gates": (2, 16, 24),
        "recurrence": (2, 16, 4),
        "gate_bias": (2, 32),
    },
}


def network(text, opset):
    """The model with random weights, and a batch for it."""
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]> {text}'
    )
    for node in model.graph.node:
        node.name = node.output[0]
    for name, shape in WEIGHTS[text].items():
        model.graph.initializer.append(
            numpy_helper.from_array(random.normal(0, 0.35, shape).astype("f"), name)
        )
    if text == IMAGES:
        return model, {"x": random.standard_normal((8, 2, 6, 6), np.float32)}
    ids = {"ids": random.integers(0, 9, (3, 5), np.int32)} if text == TEXT else {}
    return model, {"x": random.standard_normal((3, 5, 32), np.float32), **ids}


def run(model, feeds):
    """Without optimisations, which would put other kernels in the place of those that the file names."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def dynamic(model, feeds, path, weights="QUInt8", **settings):
    from onnxruntime.quantization import QuantType, quantize_dynamic

    options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(model, path, weight_type=QuantType[weights], extra_options=options, **settings)
    return onnx.load(path)


def static(model, feeds, path, form="QOperator", types=("QUInt8", "QUInt8"), per_channel=False, **options):
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

    class Reader(CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    activations, weights = (QuantType[name] for name in types)
    quantize_static(
        *(model, path, Reader(), QuantFormat[form]),
        per_channel=per_channel,
        activation_type=activations,
        weight_type=weights,
        extra_options={"ForceQuantizeNoInputCheck": True, **options},
    )
    return onnx.load(path)


def n_bits(model, feeds, path, algorithm="Default", **settings):
    from onnxruntime.quantization import QuantFormat, matmul_nbits_quantizer

    if "quant_format" in settings:
        settings["quant_format"] = QuantFormat[settings["quant_format"]]
    config = getattr(matmul_nbits_quantizer, f"{algorithm}WeightOnlyQuantConfig")(**settings)
    quantiser = matmul_nbits_quantizer.MatMulNBitsQuantizer(model, block_size=16, algo_config=config)
    quantiser.process()
    return getattr(quantiser.model, "model", quantiser.model)


def bnb4(model, feeds, path, kind):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantiser = MatMulBnb4Quantizer(model, kind, 16)
    quantiser.process()
    return quantiser.model.model


QLINEAR = {
    *("QGemm", "QLinearAdd", "QLinearAveragePool", "QLinearConcat", "QLinearGlobalAveragePool"),
    *("QLinearLeakyRelu", "QLinearMul", "QLinearSigmoid", "QLinearSoftmax", "QLinearWhere"),
}
INTEGER = {"QAttention", "QEmbedLayerNormalization", "DynamicQuantizeLSTM"}
PAIR = {"QuantizeLinear", "DequantizeLinear"}
qdq = partial(static, form="QDQ", UseQDQContribOps=True)
both = partial(n_bits, block_size=16, op_types_to_quantize=("MatMul", "Gather"))

# The network and its opset, the quantiser, and the operators of onnxruntime that the file must then have.
ROUNDING = {
    "dynamic": (TEXT, 17, dynamic, INTEGER),
    "dynamic, per channel": (
        TEXT,
        17,
        partial(dynamic, weights="QInt8", per_channel=True, reduce_range=True),
        INTEGER,
    ),
    "dynamic convolution": (IMAGES, 13, dynamic, set()),
    "QOperator": (IMAGES, 13, static, QLINEAR),
    "QOperator, signed, per channel": (
        IMAGES,
        19,
        partial(static, types=("QInt8", "QInt8"), per_channel=True),
        QLINEAR,
    ),
    "QDQ": (IMAGES, 13, qdq, PAIR),
    "QDQ, 16 bits": (IMAGES, 13, partial(qdq, types=("QUInt16", "QInt16"), per_channel=True), PAIR),
    "QDQ, 4 bits throughout": (LAYERS, 18, partial(qdq, types=("QUInt4", "QInt4")), PAIR),
    "QDQ, 4-bit weights": (IMAGES, 18, partial(qdq, types=("QUInt8", "QInt4")), PAIR),
}
WEIGHTS_ONLY = {
    "4 bits": (TEXT, 17, both, {"MatMulNBits", "GatherBlockQuantized"}),
    "4 bits, symmetric": (
        TEXT,
        21,
        partial(both, is_symmetric=True),
        {"MatMulNBits", "GatherBlockQuantized"},
    ),
    "4 bits, QDQ": (TEXT, 17, partial(n_bits, block_size=16, quant_format="QDQ"), set()),
    "2 bits": (TEXT, 17, partial(n_bits, block_size=16, bits=2), {"MatMulNBits"}),
    "8 bits": (TEXT, 17, partial(n_bits, block_size=16, bits=8), {"MatMulNBits"}),
    "HQQ": (TEXT, 17, partial(n_bits, algorithm="HQQ", block_size=16), {"MatMulNBits"}),
    "RTN": (LAYERS, 17, partial(n_bits, algorithm="RTN"), {"MatMulNBits"}),
    "k-quant": (LAYERS, 17, partial(n_bits, algorithm="KQuant"), {"MatMulNBits"}),
    "FP4": (TEXT, 17, partial(bnb4, kind=0), {"MatMulBnb4"}),
    "NF4": (TEXT, 17, partial(bnb4, kind=1), {"MatMulBnb4"}),
}


def quantised(recipe, folder):
    text, opset, quantiser, operators = recipe
    model = quantiser(*network(text, opset), str(folder / "quantised.onnx"))
    assert operators <= {node.op_type for node in model.graph.node if node.domain}
    return model, *network(text, opset)


def gradient(model, feeds, **settings):
    """By x. On the way it sees that the model's own outputs are those of onnxruntime's kernels."""
    theirs = run(model, feeds)
    seed = np.random.default_rng(1).standard_normal(theirs[0].shape, np.float32)
    derivative = differentiate(model, "x", **settings)
    assert not any(node.domain for node in derivative.graph.node)
    *ours, found = run(derivative, feeds | {"y_grad": seed})
    for mine, kernel in zip(ours, theirs, strict=True):
        # A tie that float32 decides may move a value by a level, and then those that follow from it.
        assert np.mean(np.abs(mine - kernel) > 1e-4) < 0.2
        np.testing.assert_allclose(mine, kernel, atol=0.02)
    return found


def test_the_networks_have_every_operator_that_a_quantiser_replaces():
    from onnxruntime.quantization import registry

    used = {node.op_type for text in WEIGHTS for node in network(text, 18)[0].graph.node}
    assert {*registry.IntegerOpsRegistry, *registry.QLinearOpsRegistry} <= used


@pytest.mark.parametrize("name", ROUNDING)
def test_the_estimate_points_where_the_float_gradient_does(name, tmp_path):
    model, plain, feeds = quantised(ROUNDING[name], tmp_path)
    with pytest.warns(CutGradientWarning, match="QuantizeLinear.*straight_through=True"):
        gradient(model, feeds)
    with warnings.catch_warnings(action="error", category=CutGradientWarning):
        estimate, exact = gradient(model, feeds, straight_through=True), gradient(plain, feeds)
    assert np.vdot(exact, estimate) > 0.9 * np.linalg.norm(exact) * np.linalg.norm(estimate)
    assert np.linalg.norm(estimate) == pytest.approx(np.linalg.norm(exact), rel=0.15)


@pytest.mark.parametrize("name", WEIGHTS_ONLY)
def test_quantised_weights_leave_a_true_gradient(name, tmp_path):
    if name == "HQQ":
        pytest.importorskip("torch")
    model, _, feeds = quantised(WEIGHTS_ONLY[name], tmp_path)
    with warnings.catch_warnings(action="error", category=CutGradientWarning):
        assert gradient(model, feeds).all()
    if name in ("4 bits", "NF4"):
        assert gradcheck(model, {name: x[:1] for name, x in feeds.items()})
