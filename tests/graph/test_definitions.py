"""Each definition in standard operators computes what onnxruntime's own kernel does."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from gradcheck import InputError, differentiate, gradcheck
from gradcheck.catalog import bundled_cases, instantiate
from gradcheck.errors import MissingRuleError
from gradcheck.graph.opened import expanded
from gradcheck.protos import all_nodes, declaration

MS, ML = "com.microsoft", "ai.onnx.ml"
RNG = np.random.default_rng(0)
# The definitions follow this release. Older ones lack inputs, and count a window in another way.
pytestmark = pytest.mark.skipif(
    tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32), reason="an older onnxruntime"
)


def floats(*shape):
    return RNG.standard_normal(shape).astype(np.float32)


def ints(values):
    return np.array(values, np.int32)


def octets(*shape):
    return RNG.integers(0, 256, shape).astype(np.uint8)


def run(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def assert_agrees(model, feeds, atol=2e-5, pose=None):
    standard = expanded(pose or model, lambda *_: False)
    assert all(not node.domain and onnx.defs.has(node.op_type) for node in all_nodes(standard.graph))
    for ours, theirs in zip(run(standard, feeds), run(model, feeds), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype == object:
            assert ours.tolist() == theirs.tolist()
        else:
            np.testing.assert_allclose(ours, theirs, 2e-5, atol)


def single(op, inputs, outputs=1, domain=MS, opset=18, symbolic=False, **attributes):
    names = ["" if x is None else f"x{index}" for index, x in enumerate(inputs)]
    feeds = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    results = [f"y{index}" for index in range(outputs)]
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    infos = [declaration(*entry) for entry in feeds.items()]
    for info in infos if symbolic else ():
        for axis, size in enumerate(info.type.tensor_type.shape.dim):
            size.dim_param = f"{info.name}_{axis}"
    graph = helper.make_graph([node], op, infos, [onnx.ValueInfoProto(name=y) for y in results])
    imports = [helper.make_opsetid(*entry) for entry in {domain: 1, "": opset}.items()]
    return helper.make_model(graph, opset_imports=imports, ir_version=9), feeds


def agrees(op, inputs, outputs=1, atol=2e-5, **settings):
    for symbolic in (False, True):
        assert_agrees(*single(op, inputs, outputs, symbolic=symbolic, **settings), atol)


FOREIGN = [case for case in bundled_cases() if case.op.startswith((MS, ML))]


@pytest.mark.parametrize("case", FOREIGN, ids=lambda case: f"{case.op}/{case.name}")
def test_bundled_case(case):
    instance = instantiate(case, "float32")
    for pose in {"static", "symbolic"} & set(case.poses()):
        assert_agrees(instance.model, instance.inputs, pose=instance.posed(pose))


@pytest.mark.parametrize("flags", list(itertools.product((0, 1), repeat=4)))
def test_fused_matmul_transposes(flags):
    names = ("transA", "transB", "transBatchA", "transBatchB")
    agrees("FusedMatMul", [floats(3, 3, 3, 3), floats(3, 3, 3, 3)], **dict(zip(names, flags, strict=True)))


def test_fused_matmul_of_a_vector_ignores_its_transpose():
    agrees("FusedMatMul", [floats(3), floats(2, 3)], transA=1, transB=1, alpha=2.0)


def masks(batch, queries, keys):
    ends = RNG.integers(1, keys + 1, batch)
    yield None
    yield ints(ends)
    yield ints(RNG.integers(0, 2, (batch, keys)) | np.eye(1, keys, dtype=int))
    yield ints(RNG.integers(0, 2, (batch, queries, keys)) | np.eye(1, keys, dtype=int))


@pytest.mark.parametrize(("queries", "cached", "causal"), list(itertools.product((1, 3), (0, 2), (0, 1))))
def test_attention_masks_biases_and_caches(queries, cached, causal):
    keys = queries + cached
    for mask, shift in itertools.product(masks(2, queries, keys), (None, floats(2, 1, queries, keys))):
        settings = {"num_heads": 2, "unidirectional": causal, "mask_filter_value": -3.0}
        past = floats(2, 2, 2, cached, 3) if cached else None
        projected = [floats(2, queries, 4), floats(4, 18), floats(18)]
        agrees("Attention", [*projected, mask, past, None if cached else shift], 2, **settings)
        qkv, pasts = floats(3, 2, queries, 6), past if cached else (None, None)
        agrees("MultiHeadAttention", [*qkv, floats(18), mask, shift, *pasts], 3, **settings)


def test_attention_with_left_padding():
    inputs = [floats(2, 4, 4), floats(4, 12), floats(12), ints([4, 3, 2, 1])]
    agrees("Attention", inputs, num_heads=2)
    agrees("Attention", inputs, num_heads=2, unidirectional=1, mask_filter_value=-2.0)


def test_causal_cross_attention_and_its_scores():
    inputs = [floats(2, 2, 4), floats(2, 3, 4), floats(2, 3, 4)]
    agrees("MultiHeadAttention", inputs, num_heads=2, unidirectional=1)
    model, feeds = single(
        "MultiHeadAttention",
        [*inputs, None, ints([3, 2]), floats(1, 2, 2, 3)],
        4,
        num_heads=2,
        mask_filter_value=-2.0,
    )
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    assert_agrees(model, feeds)


# The new tokens, the cache's rows, and each sample's length afterwards.
STEPS = {
    "prompt": (3, 0, [3, 3]),
    "padded-prompt": (3, 0, [3, 2]),
    "prompt-into-a-buffer": (3, 5, [3, 3]),
    "token": (1, 3, [4, 2]),
    "token-into-a-buffer": (1, 6, [4, 3]),
    "second-prompt": (2, 3, [5]),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "option",
    ["plain", "window", "rotary", "interleaved", "positions", "softcap", "smooth", "sink", "bias", "two-way"],
)
def test_group_query_attention(step, option):
    new, rows, lengths = STEPS[step]
    batch, total = len(lengths), max(lengths)
    inputs = [floats(batch, new, 128), floats(batch, new, 64), floats(batch, new, 64), *[None] * 13]
    inputs[3:7] = *(floats(2, batch, 2, rows, 32) if rows else (None, None)), ints(lengths) - 1, ints(total)
    tables = {7: floats(9, 8), 8: floats(9, 8)}
    more, attributes = {
        "plain": ({}, {"scale": 0.1}),
        "window": ({}, {"local_window_size": 2}),
        "rotary": (tables, {"do_rotary": 1}),
        "interleaved": (tables, {"do_rotary": 1, "rotary_interleaved": 1}),
        "positions": (tables | {9: RNG.integers(1, 5, (batch, new))}, {"do_rotary": 1}),
        "softcap": ({10: floats(1, 4, new, total)}, {"softcap": 1.5}),
        "smooth": ({}, {"smooth_softmax": 1}),
        "sink": ({11: floats(4)}, {}),
        "bias": ({10: floats(batch, 1, new, total)}, {}),
        "two-way": ({}, {"causal": 0}),
    }[option]
    inputs = [more.get(index, x) for index, x in enumerate(inputs)]
    agrees("GroupQueryAttention", inputs, 3, num_heads=4, kv_num_heads=2, **attributes)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(interleaved):
    for shape, at in itertools.product(
        [(2, 3, 8), (2, 2, 3, 4)], [np.array([2]), RNG.integers(0, 6, (2, 3))]
    ):
        agrees("RotaryEmbedding", [floats(*shape), at, floats(6, 2), floats(6, 2)], interleaved=interleaved)
    partial = {"num_heads": 2, "rotary_embedding_dim": 2, "interleaved": interleaved}
    agrees("RotaryEmbedding", [floats(2, 3, 12), np.array([1]), floats(6, 1), floats(6, 1)], **partial)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_matmul_n_bits(bits):
    inputs = [floats(2, 40), octets(3, 3, 2 * bits), floats(9) / 2**bits]
    settings = {"K": 40, "N": 3, "bits": bits, "block_size": 16}
    agrees("MatMulNBits", inputs, **settings)
    agrees("MatMulNBits", [*inputs, octets(3, -(-3 * bits // 8))], **settings)
    if bits == 4:
        agrees("MatMulNBits", [*inputs, floats(9)], **settings)
        agrees("MatMulNBits", [*inputs, None, ints(RNG.integers(0, 3, 40))], **settings)


def test_the_quantisers_own_operators():
    scale, zero, x = np.float32(0.02), np.uint8(120), octets(2, 3, 4, 4)
    agrees("DynamicQuantizeMatMul", [floats(2, 4), octets(4, 3), floats(3), octets(3), floats(3)], atol=1e-3)
    agrees("MatMulIntegerToFloat", [octets(2, 4), octets(4, 3), scale, floats(3), zero, zero], atol=1e-3)
    gemm = [octets(2, 4), scale, zero, octets(3, 4), scale, zero, ints([5, -900, 70])]
    agrees("QGemm", gemm, transB=1, alpha=0.5)
    agrees("QGemm", [*gemm, 4 * scale, zero], transB=1, atol=1)
    for op in ("QLinearAdd", "QLinearMul"):
        agrees(op, [x, scale, zero, octets(4), scale, zero, 3 * scale, zero], atol=1)
    unary = {
        "LeakyRelu": {"alpha": 0.2},
        "Sigmoid": {},
        "GlobalAveragePool": {},
        "AveragePool": {"kernel_shape": [2, 2]},
    }
    for op, attributes in unary.items():
        agrees(f"QLinear{op}", [x, scale, zero, scale, zero], atol=1, **attributes)
    agrees("QuantizeLinear", [floats(2, 3), scale, zero])
    agrees("DequantizeLinear", [x, scale, zero])


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_post_transforms(transform, count):
    x, weights = RNG.uniform(0.1, 0.4, (5, 2)).astype(np.float32), RNG.uniform(0.2, 1, 2 * count).tolist()
    settings = {"domain": ML, "post_transform": transform, "coefficients": weights, "atol": 2e-4}
    agrees("LinearRegressor", [x], intercepts=[0.1] * count, targets=count, **settings)
    machine = settings | {"rho": [0.1], "kernel_params": [0.0] * 3}
    if count == 1:
        agrees("SVMRegressor", [x], **machine)
    if count > 1 or transform != "PROBIT":
        labels = ["a", "b", "c"][: max(count, 2)]
        agrees("LinearClassifier", [x], 2, intercepts=[0.1] * count, classlabels_strings=labels, **settings)
    if count > 1:
        agrees("SVMClassifier", [x], 2, classlabels_ints=[4, 5, 6][:count], **machine)
    if count == 1 and transform != "PROBIT":
        vectors = {"support_vectors": [1.0, -2.0, -0.5, 1.5], "vectors_per_class": [1, 1]}
        agrees("SVMClassifier", [x - 0.3], 2, classlabels_ints=[4, 5], **vectors, **machine)


def test_classical_operators_on_vectors_integers_zeros_and_gaps():
    agrees("Scaler", [np.arange(3)], domain=ML, offset=[1.0], scale=[0.5])
    agrees("LinearRegressor", [floats(3)], domain=ML, coefficients=[1.0, 2.0, 3.0])
    agrees("ArrayFeatureExtractor", [np.arange(5), np.array([[1], [3]])], domain=ML)
    agrees(
        "Imputer",
        [np.float32([[np.nan, 1], [2, np.nan]])],
        domain=ML,
        imputed_value_floats=[7.0, 8.0],
        replaced_value_float=np.nan,
    )
    for norm in ("MAX", "L1", "L2"):
        agrees("Normalizer", [np.float32([[0, 0], [-3, -1], [-4, 2]])], domain=ML, norm=norm)


@pytest.mark.parametrize("op", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_normalisations_in_the_default_domain_of_an_old_opset(op):
    model, feeds = single(op, [floats(2, 3, 4), floats(4)], domain="", opset=11, epsilon=0.1)
    assert_agrees(model, feeds)
    assert gradcheck(model, feeds)


def test_a_file_may_omit_the_import():
    model, feeds = single("BiasGelu", [floats(2, 4), floats(4)])
    del model.opset_import[0]
    assert gradcheck(model, feeds)
    assert [entry.domain for entry in differentiate(model).opset_import] == [""]
    assert len(model.opset_import) == 1


def test_definitions_inside_a_loop_whose_state_grows():
    assert gradcheck("""<opset_import: ["" : 13]>
    g (float[1,1,4] x, float[4,12] w, float[12] c) => (float[1,?,4] y) {
        n = Constant<value = int64 {2}>()
        y = Loop(n, "", x) <body = b (int64 i, bool go, float[1,?,4] old) => (bool on, float[1,?,4] new) {
            on = Identity(go)
            seen = com.microsoft.Attention<num_heads = 2>(old, w, c)
            new = Concat<axis = 1>(old, seen)
        }>
    }""")


@pytest.mark.parametrize("call", [differentiate, gradcheck])
def test_an_operator_tied_to_a_layout_is_refused(call):
    model, _ = single("Conv", [floats(1, 8, 4, 4), floats(8, 8, 1, 1)], domain="com.microsoft.nchwc")
    with pytest.raises(InputError, match=r"nchwc\.Conv .* use the unoptimised file"):
        call(model)


def test_a_form_that_a_definition_lacks_is_named_and_never_guessed():
    model, feeds = single("QuickGelu", [floats(3)], beta=2.0)
    with pytest.raises(MissingRuleError, match=r"QuickGelu .*'beta'"):
        differentiate(model)
    result = gradcheck(model, feeds, raise_exception=False)
    assert result.status == "inconclusive" and "'beta'" in result.message
