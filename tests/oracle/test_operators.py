"""What float32 witnesses cannot show: tails, infinities, empty tensors, and forms that they do not run."""

import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gradcheck import differentiate
from gradcheck.errors import InputError
from gradcheck.graph import load_model
from gradcheck.oracle import Evaluator, special

INF = np.inf


@pytest.fixture
def run(parse):
    """The output `y` of some nodes."""

    def evaluate(nodes, opset=24, **feeds):
        inputs = ", ".join(feeds)
        model = parse(f"g({inputs}) => (y) {{ {nodes} }}", opset)
        return Evaluator(model).run({name: np.asarray(x) for name, x in feeds.items()})["y"]

    return evaluate


@pytest.mark.parametrize("name", ["erf", "erfc"])
def test_the_error_function_is_within_a_few_ulps_of_the_c_library(name):
    x = np.concatenate(
        [
            np.random.default_rng(0).uniform(-26, 26, 20_000),
            np.geomspace(1e-300, 1, 999),
            [INF, -INF, np.nan, 0],
        ]
    )
    assert_allclose(getattr(special, name)(x), [getattr(math, name)(value) for value in x], rtol=1e-15)


def tanh(x):
    return 1 - 2 / ((2 * x).exp() + 1)


@pytest.mark.parametrize(
    ("nodes", "exact"),
    [
        ("y = Sigmoid(x)", lambda x: 1 / (1 + (-x).exp())),
        ("y = Softplus(x)", lambda x: (1 + x.exp()).ln()),
        ("y = Mish(x)", lambda x: x * tanh((1 + x.exp()).ln())),
        ("y = Swish(x)", lambda x: x / (1 + (-x).exp())),
        ("y = Elu(x)", lambda x: x if x > 0 else x.exp() - 1),
        ("y = Celu<alpha = 2.0>(x)", lambda x: x if x > 0 else 2 * ((x / 2).exp() - 1)),
        ("y = HardSwish(x)", lambda x: x * max(0, min(1, x / 6 + Decimal("0.5")))),
        ("y = Gelu(x)", lambda x: x / 2 * Decimal(math.erfc(-x / Decimal(2).sqrt()))),
        (
            'y = Gelu<approximate = "tanh">(x)',
            lambda x: x / 2 * (1 + tanh((2 / Decimal(math.pi)).sqrt() * (x + Decimal("0.044715") * x**3))),
        ),
    ],
)
def test_activations_keep_their_relative_accuracy_in_the_tails(run, nodes, exact):
    x = [-800.0, -90.0, -9.0, -0.7, -1e-12, 1e-12, 0.7, 9.0, 800.0]
    with localcontext(prec=400, Emax=10**9):
        expected = [float(exact(Decimal(value))) for value in x]
    assert_allclose(run(nodes, x=x), expected, rtol=5e-14)


@pytest.mark.parametrize(
    ("nodes", "x", "y"),
    [
        ("y = LogSoftmax(x)", [0, -100, -INF], [-math.exp(-100), -100, -INF]),
        ("y = Softmax(x)", [1e4, 1e4, -INF], [0.5, 0.5, 0]),
        ("y = ReduceLogSumExp(x)", [-INF, -INF], [-INF]),
        ("y = ReduceLogSumExp(x)", [1e3, 1e3], [1e3 + math.log(2)]),
        ("y = ReduceL2(x)", [3e200, 4e200], [5e200]),
        ("y = ReduceL2(x)", [3e-200, 4e-200], [5e-200]),
        ("y = LpNormalization(x)", [0, 0], [0, 0]),
        ("y = Relu(x)", [np.nan, -INF, INF], [np.nan, 0, INF]),
        ("n = Neg(x) y = Max(x, n)", [np.nan, -INF], [np.nan, INF]),
        ("y = Det(x)", [[1, 2], [2, 4]], 0),
        ("y = Det(x)", [[0, 1e150], [3e150, 0]], -3e300),
        ("y = MaxPool<kernel_shape = [2], pads = [1, 1]>(x)", [[[-INF, -2]]], [[[-INF, -2, -2]]]),
        ('y = Einsum<equation = "bA">(x)', [[1, 2]], [[1], [2]]),
        ("y = MeanVarianceNormalization<axes = [0]>(x)", [1e12 - 1, 1e12 + 1], [-1 + 1e-9, 1 - 1e-9]),
    ],
)
def test_extreme_inputs_give_the_exact_answer(run, nodes, x, y):
    assert_allclose(run(nodes, x=np.array(x, float)), y, rtol=1e-15)


@pytest.mark.parametrize(
    ("nodes", "shape", "y"),
    [
        ("y = ReduceSum(x)", (0, 2), [[0]]),
        ("y = ReduceProd(x)", (0, 2), [[1]]),
        ("y = ReduceMax(x)", (0, 2), [[-INF]]),
        ("y = ReduceL2(x)", (0, 2), [[0]]),
        ("y = ReduceLogSumExp(x)", (0, 2), [[-INF]]),
        ("y = Softmax(x)", (2, 0), np.zeros((2, 0))),
        ("y = Flatten(x)", (0, 2, 3), np.zeros((0, 6))),
        ("y = Gemm<transB = 1>(x, x)", (2, 0), np.zeros((2, 2))),
        ("y = Det(x)", (0, 0), 1),
        ("y = MaxPool<kernel_shape = [2]>(x)", (0, 1, 3), np.zeros((0, 1, 2))),
        ("w = Constant<value = float[1,1,2] {1, 2}>() y = Conv(x, w)", (0, 1, 3), np.zeros((0, 1, 2))),
        (
            "w = Constant<value = float[1,1,2] {1, 2}>() y = ConvTranspose(x, w)",
            (0, 1, 3),
            np.zeros((0, 1, 4)),
        ),
    ],
)
def test_empty_tensors_give_the_identity_or_nothing(run, nodes, shape, y):
    assert_array_equal(run(nodes, x=np.zeros(shape)), np.array(y, float), strict=True)


def test_a_fully_masked_query_gives_zeros(run):
    x = np.arange(4.0).reshape(1, 1, 2, 2)
    y = run("y = Attention(x, x, x, mask)", x=x, mask=[[-INF, -INF], [-INF, 0]])
    assert_array_equal(y[0, 0], [[0, 0], [2, 3]])


@pytest.mark.parametrize("mask", [[[True]], [True]])
@pytest.mark.parametrize(("opset", "y"), [(23, 0.5), (24, 1.0)])
def test_a_mask_for_one_key_is_broadcast_in_opset_23_and_padded_after(run, mask, opset, y):
    v = np.array([1.0, 0.0]).reshape(1, 1, 2, 1)
    assert run("y = Attention(q, v, v, mask)", opset, q=np.zeros((1, 1, 1, 1)), v=v, mask=mask).item() == y


@pytest.mark.parametrize(
    ("source", "to", "y"),
    [("float", 1, 1 + 1e-12), ("float16", 10, 1 + 1e-12), ("float16", 16, 2**-7), ("float", 6, 0x3F800000)],
)
def test_a_bit_cast_rounds_only_when_it_changes_the_type(parse, source, to, y):
    model = parse(f"g({source} x) => (y) {{ y = BitCast<to = {to}>(x) }}", 26)
    assert Evaluator(model).run({"x": np.array(1 + 1e-12)})["y"] == y


def test_col2im_places_dilated_blocks_in_three_dimensions(run):
    nodes = "y = Col2Im<dilations = [1, 1, 2]>(x, image, block)"
    y = run(nodes, x=[[[1.0, 2.0], [3.0, 4.0]]], image=[1, 1, 4], block=[1, 1, 2])
    assert y.ravel().tolist() == [1, 2, 3, 4]


def test_group_normalization_18_scales_by_group(run):
    x = np.random.default_rng(0).standard_normal((2, 4, 3))
    nodes = "y = GroupNormalization<num_groups = 2>(x, s, b)"
    new = run(nodes, 21, x=x, s=[2.0, 2.0, 3.0, 3.0], b=[0.0, 0.0, 1.0, 1.0])
    assert_array_equal(run(nodes, 18, x=x, s=[2.0, 3.0], b=[0.0, 1.0]), new)


def test_scan_8_runs_each_sample_to_its_length(run):
    nodes = (
        "last, y = Scan<num_scan_inputs = 1, body = b(s, item) => (t, t) { t = Add(s, item) }>(n, start, x)"
    )
    assert_array_equal(
        run(nodes, 8, n=[3, 2], start=[0.0, 10.0], x=np.ones((2, 3))), [[1, 2, 3], [11, 12, 0]]
    )


@pytest.mark.parametrize(
    ("nodes", "y"),
    [
        ("y = SequenceAt(s, i)", [3, 4]),
        ("t = SequenceErase(s, i) y = ConcatFromSequence<axis = 0>(t)", [1, 2, 1, 2]),
        ("t = SequenceErase(s) y = ConcatFromSequence<axis = -1, new_axis = 1>(t)", [[1, 3], [2, 4]]),
        ("o = Optional(b) y = OptionalGetElement(o)", [3, 4]),
        ("o = Optional<type = float[2]>() y = OptionalHasElement(o)", False),
    ],
)
def test_sequences_and_optionals_hold_their_tensors(run, nodes, y):
    assert_array_equal(run(f"s = SequenceConstruct(a, b, a) {nodes}", a=[1.0, 2.0], b=[3.0, 4.0], i=-2), y)


def test_resize_takes_the_floor_of_the_exact_size(run):
    assert run("y = Resize(x, , s)", x=np.ones(10), s=np.float32([0.7])).shape == (6,)


def test_a_batch_first_layout_is_the_transposed_one(run):
    x, w, r, h = map(np.random.default_rng(0).standard_normal, [(4, 3, 5), (2, 6, 5), (2, 6, 2), (2, 3, 2)])
    nodes = 'y = GRU<direction = "bidirectional", layout = {}>(x, w, r, , , h)'
    first = run(nodes.format(1), x=x.swapaxes(0, 1), w=w, r=r, h=h.swapaxes(0, 1))
    assert_allclose(first, run(nodes.format(0), x=x, w=w, r=r, h=h).transpose(2, 0, 1, 3), rtol=1e-13)


@pytest.mark.parametrize(
    ("nodes", "mean", "deviation"),
    [
        ("y = RandomNormal<shape = [4000], mean = 2.0, scale = 3.0>()", 2, 3),
        ("y = RandomNormalLike<seed = 1.0>(x)", 0, 1),
        ("y = RandomUniform<shape = [4000], low = 1.0, high = 4.0>()", 2.5, math.sqrt(0.75)),
        ("y = RandomUniformLike(x)", 0.5, math.sqrt(1 / 12)),
        ("y = Bernoulli(x)", 0.2, 0.4),
        ("y = Multinomial<sample_size = 4000>(logits)", 0.2, 0.4),
    ],
)
def test_random_operators_repeat_and_follow_their_distribution(run, nodes, mean, deviation):
    feeds = {"x": np.full(4000, 0.2), "logits": np.log([[4.0, 1.0]])}
    y = run(nodes, **feeds)
    assert_array_equal(y, run(nodes, **feeds))
    assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.06 * deviation)  # four standard errors


def test_more_valid_keys_than_keys_are_refused():
    model = load_model(
        """<ir_version: 10, opset_import: ["" : 24]> g (double[1, 1, 2, 2] x) => (double[1, 1, 2, 2] y)
        <int64[1] n = {3}> { y = Attention(x, x, x, "", "", "", n) }"""
    )
    with pytest.raises(InputError, match="counts 3 keys, but there are 2"):
        Evaluator(model).run({"x": np.ones((1, 1, 2, 2))})


def test_half_a_cache_is_refused():
    model = load_model(
        """<ir_version: 10, opset_import: ["" : 23]> g (double[1, 1, 2, 2] x) => (double[1, 1, 2, 2] y) {
            y = Attention(x, x, x, "", x) }"""
    )
    with pytest.raises(InputError, match="must be given together"):
        Evaluator(model).run({"x": np.ones((1, 1, 2, 2))})
    with pytest.raises(InputError, match="cannot differentiate the Attention"):
        differentiate(model)
