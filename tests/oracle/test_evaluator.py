"""The evaluator's interface: graphs, types, many points, jitter, branches and pins."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

from gradcheck.errors import InputError, UnsupportedError
from gradcheck.oracle import Evaluator, Jitter, compiler, evaluator, forward, near_kink
from gradcheck.oracle.ops import control
from gradcheck.oracle.registry import KERNELS

X = np.array([-1.5, 0.25, 2.0])


@pytest.fixture
def register():
    """`forward`, undone after the test."""
    before = dict(KERNELS)
    yield forward
    KERNELS.clear()
    KERNELS.update(before)


def test_a_cast_between_floats_keeps_float64_unless_rounded(parse):
    model = parse("g(double[3] x) => (y) { h = Cast<to = 10>(x) y = Cast<to = 11>(h) }")
    assert_array_equal(Evaluator(model).run({"x": X / 7})["y"], X / 7)
    assert_array_equal(Evaluator(model, rounded=True).run({"x": X / 7})["y"], (X / 7).astype(np.float16))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("g(float[3] x) => (y) <double c = {2}> { y = Mul(x, c) }", r"Mul.*tensor\(double\)"),
        ("g(float[3] x) => (y) <double[1] c = {2}> { y = Concat<axis = 0>(x, c) }", r"tensor\(double\)"),
        ("g(float[3] x) => (y) { y = Not(x) }", "may not be"),
        ("g(float[3] x) => (double[3] y) { y = Neg(x) }", "declared"),
    ],
)
def test_rounded_evaluation_refuses_invalid_types(parse, graph, message):
    with pytest.raises(InputError, match=message):
        Evaluator(parse(graph), rounded=True).run({"x": X.astype(np.float32)})


def test_float_attributes_are_float32_values(parse):
    y = Evaluator(parse("g(double[3] x) => (y) { y = LeakyRelu(x) }")).run({"x": X})["y"]
    assert y[0] == -1.5 * float(np.float32(0.01))


def test_feeds_override_initializers_and_any_value_may_be_asked_for(parse):
    model = parse("g(float[3] x) => (y) <float w = {2}> { y = Neg(h) h = Mul(x, w) }")
    assert_array_equal(Evaluator(model).run({"x": X})["y"], -2 * X)
    values = Evaluator(model).run({"x": X, "w": np.float32(3)}, ["h", "w"])
    assert_array_equal(values["h"], 3 * X)
    assert values["w"] == 3


def test_writing_to_a_result_does_not_change_the_model(parse):
    run = Evaluator(
        parse("g() => (y, z) <double[1] w = {2}> { y = Identity(w) z = Constant<value_floats = [1.0]>() }")
    ).run
    for y in run({}).values():
        y += 1
    assert [y.item() for y in run({}).values()] == [2, 1]


@pytest.mark.parametrize(
    ("nodes", "feeds", "message"),
    [
        ("y = Neg(h) h = Add(x, y)", {"x": X}, "cycle"),
        ("y = Add(x, ghost)", {"x": X}, "nothing defines.*ghost"),
        ("y = Neg(x)", {}, "input 'x'"),
        ("y = Neg(x)", {"x": X, "z": X}, "no value named 'z'"),
        ("y = Softmax<axis = 1>(x)", {"x": X}, "Softmax for 'y': axis 1 is out of range"),
        ("s = Constant<value_ints = [99999, 99999, 3]>() y = Expand(x, s)", {"x": X}, "limit"),
    ],
)
def test_a_bad_model_or_feed_is_named(parse, nodes, feeds, message):
    with pytest.raises(InputError, match=message):
        Evaluator(parse(f"g(float[3] x) => (y) {{ {nodes} }}")).run(feeds)


def test_all_operators_without_a_forward_are_named(parse):
    text = """g(bool c) => (y) {
        h = my.A(c)
        y = If(h) <then_branch = t() => (z) { z = my.B(c) }, else_branch = e() => (c) {}>
    }"""
    with pytest.raises(UnsupportedError, match=r"my\.A, my\.B"):
        Evaluator(parse(text))


def test_a_long_chain_in_reverse_order_needs_no_recursion(parse):
    model = parse("g(float[3] v0) => (v5001) {}")
    model.graph.node.extend(helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in range(5000, -1, -1))
    assert_array_equal(Evaluator(model).run({"v0": X})["v5001"], -X)


def test_functions_pass_attributes_down_and_apply_defaults(parse):
    header = '<domain: "my", opset_import: ["" : 18, "my" : 1]>'
    model = parse(f"""
        g(float[3] x) => (y, z) {{ y = my.Outer<slope = 0.5>(x) z = my.Outer(x) }}
        {header} Outer<slope>(a) => (b) {{ b = my.Inner<s: float = @slope>(a) }}
        {header} Inner<s: float = 0.25>(a, top) => (b) {{
            h = LeakyRelu<alpha: float = @s>(a) b = Clip(h, , top)
        }}
    """)
    assert [y[0] for y in Evaluator(model).run({"x": X}).values()] == [-0.75, -0.375]


def test_a_function_that_calls_itself_is_refused(parse):
    model = parse(
        'g(float x) => (y) { y = my.F(x) } <domain: "my", opset_import: ["my" : 1]> '
        "F(a) => (b) { b = my.F(a) }"
    )
    with pytest.raises(InputError, match="nested"):
        Evaluator(model)


def test_functions_that_expand_exponentially_are_refused(parse, monkeypatch):
    monkeypatch.setattr(compiler, "MAX_CALLS", 100)
    header = '<domain: "my", opset_import: ["my" : 1]>'
    functions = [f"{header} F{i}(a) => (c) {{ b = my.F{i + 1}(a) c = my.F{i + 1}(b) }}" for i in range(40)]
    with pytest.raises(InputError, match="more than 100 calls"):
        Evaluator(parse("g(float x) => (y) { y = my.F0(x) } " + " ".join(functions)))


DOUBLING = """g(float x) => (y, steps) <float limit = {10}> {
    go = Less(x, limit)
    y, steps = Loop(, go, x) <body = b(int64 i, bool c, float v) => (more, w, float v) {
        w = Add(v, v) more = Less(w, limit)
    }>
}"""


def test_points_take_their_own_number_of_trips(parse):
    function = Evaluator(parse(DOUBLING)).bind({"x": np.array(3.0)}, ["x"], ["y", "steps"])
    y, steps = function([np.array([3.0, 1.0, 4.0, 11.0])])
    assert_array_equal(y, [12, 16, 16, 11])
    assert_array_equal(steps, [[3, 6], [np.nan] * 2, [4, 8], [np.nan] * 2])


def test_an_endless_loop_is_stopped(parse, monkeypatch):
    monkeypatch.setattr(control, "MAX_TRIPS", 50)
    with pytest.raises(InputError, match="limit of 50 trips"):
        Evaluator(parse(DOUBLING)).run({"x": np.array(0.0)})


def test_a_point_that_fails_gives_nan_and_spares_the_others(parse):
    model = parse("g(float x) => (y) <float[2] t = {5, 7}> { i = Cast<to = 7>(x) y = Gather(t, i) }")
    (y,) = Evaluator(model).bind({"x": np.array(0.5)}, ["x"], ["y"])([np.array([0.5, 9.0, 1.5])])
    assert_array_equal(y, [5, np.nan, 7])


def test_an_input_is_replaced_and_an_intermediate_value_is_offset(parse):
    model = parse("g(float[3] x) => (y, c) <float w = {2}> { h = Mul(x, w) y = Mul(h, h) c = Neg(w) }")
    function = Evaluator(model).bind({"x": X}, ["w", "h"], ["y", "c"])
    y, c = function([None, np.ones((2, 3))])
    assert_array_equal(y, [(2 * X + 1) ** 2] * 2)
    assert_array_equal(c, [-2, -2])
    y, c = function([np.array([3.0, 4.0]), np.ones((2, 3))])
    assert_array_equal(y, [(3 * X + 1) ** 2, (4 * X + 1) ** 2])


@pytest.mark.parametrize(("budget", "calls"), [(2**20, 1), (0, 3)])
def test_what_does_not_vary_is_computed_once_within_the_budget(parse, register, monkeypatch, budget, calls):
    seen = []

    @register("Cube", domain="my")
    def cube(x, scale=1.0):
        seen.append(x.shape)
        return scale * x**3

    monkeypatch.setattr(evaluator, "REUSE_BYTES", budget)
    model = parse("g(float[3] x, float[3] w) => (y) { h = my.Cube<scale = 2.0>(w) y = Mul(x, h) }")
    function = Evaluator(model).bind({"x": X, "w": X}, ["x", "w"], ["y"])
    for _ in range(2):
        assert_array_equal(function([np.ones((4, 3)), None])[0], [2 * X**3] * 4)
    assert seen == [(3,)] * calls
    assert_array_equal(function([None, np.array([X, -X])])[0], [2 * X**4, -2 * X**4])
    assert (
        Evaluator(model, rounded=True).run({"x": np.float32(X), "w": np.float32(X)})["y"].dtype == np.float32
    )


def test_points_are_split_into_groups_without_changing_the_result(parse, monkeypatch):
    monkeypatch.setattr(evaluator, "GROUP_ELEMENTS", 7)
    points = np.arange(15.0).reshape(5, 3)
    (y,) = Evaluator(parse("g(float[3] x) => (y) { y = Log(x) }")).bind({"x": X}, ["x"], ["y"])([points])
    assert y[0, 0] == -np.inf
    assert_array_equal(y[1:], np.log(points[1:]))


def test_jitter_is_seeded_bounded_and_its_own_for_each_use(parse):
    model = Evaluator(parse("g(float[99] x) => (y, z) { y = Neg(x) z = Sub(x, x) }"))

    def jittered(seed):
        return model.bind({"x": np.ones(99)}, ["x"], ["y", "z"], jitter=Jitter(seed, 1e-3))(
            [np.ones((2, 99))]
        )

    y, z = jittered(0)
    assert ((np.abs(y + 1) >= 0.5e-3) & (np.abs(y + 1) <= 1e-3)).all()
    assert y.min() < -1 < y.max()
    assert z.all()
    assert_array_equal(y, [y[0], jittered(0)[0][0]])
    assert (y != jittered(1)[0]).all()


def test_jitter_leaves_structure_and_exact_arithmetic_alone(parse):
    model = parse("""g(float[3] x, int64[3] mask) => (y)
        <float one = {1}, float two = {2}, float big = {1e30}> {
        m = Cast<to = 1>(mask) off = Sub(one, m) bias = Mul(off, big)
        s = Shape(x) f = Cast<to = 1>(s) d = Mul(f, two) n = Cast<to = 7>(d)
        p = Pow(x, two) h = Add(p, bias) y = Resize(h, , , n)
    }""")
    feeds = {"x": X, "mask": np.ones(3, np.int64)}
    for seed in range(6):
        (y,) = Evaluator(model).bind(feeds, ["x"], ["y"], jitter=Jitter(seed, 1e-7))([X[None]])
        assert_allclose(y[0], np.repeat(X**2, 2), rtol=1e-6)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Relu(x)",
        "y = LeakyRelu(x)",
        "y = Abs(x)",
        "y = Floor(x)",
        "y = HardSigmoid<alpha = 1.0>(x)",
        "y = Shrink(x)",
        "y = Clip(x, low, high)",
        "y = Max(x, low, high)",
        "y = Mod<fmod = 1>(x, high)",
        "y = ReduceMin(x)",
        "y = ReduceL1(x)",
        "y, i = TopK(x, k)",
        "y = MaxPool<kernel_shape = [2]>(x)",
        "c = Less(x, high) y = Where(c, x, low)",
        'y = ScatterElements<axis = 2, reduction = "max">(x, at, x)',
        "t = Transpose<perm = [0, 2, 1]>(x) y = GridSample(image, t)",
        "y = If(yes) <then_branch = t() => (z) { z = Relu(x) }, else_branch = e() => (x) {}>",
    ],
)
def test_a_pinned_piecewise_linear_node_is_linear_everywhere(parse, nodes):
    constants = "float low = {-0.5}, float high = {0.7}, bool yes = {1}, "
    constants += "int64[1] k = {2}, int64[1,1,3] at = {1, 0, 0}"
    text = f"g(float[1,1,3] x) => (y) <{constants}, float[1,1,3] image = {{1, 5, 2}}> {{ {nodes} }}"
    model, feeds = Evaluator(parse(text, opset=20)), {"x": X.reshape(1, 1, 3) / 2}
    line = feeds["x"] * np.linspace(1, -3, 9).reshape(-1, 1, 1, 1)
    (free,) = model.bind(feeds, ["x"], ["y"])([line])
    (pinned,) = model.bind(feeds, ["x"], ["y"], pins=model.branches(feeds))([line])
    assert_allclose(pinned[0], free[0], rtol=1e-15)
    assert np.abs(np.diff(pinned, 2, axis=0)).max() < 1e-14 < np.abs(np.diff(free, 2, axis=0)).max()


def test_branches_follow_offsets(parse):
    model = Evaluator(parse("g(float[3] x) => (y) { h = Neg(x) y = Relu(h) }"))
    assert model.branches({"x": X})["y"].tolist() == [True, False, False]
    assert model.branches({"x": X}, offsets={"h": np.ones(3)})["y"].tolist() == [True, True, False]
    assert model.branches({"x": X}, offsets={"x": -X})["y"].tolist() == [False, True, True]


def test_each_trip_has_its_own_branches(parse):
    assert len(Evaluator(parse(DOUBLING)).branches({"x": np.array(1.0)})) == 1 + 4


def test_a_dropout_mask_is_repeatable_and_can_be_pinned(parse):
    model = parse("g(float[99] x) => (y, m) <float r = {0.75}, bool t = {1}> { y, m = Dropout(x, r, t) }")
    feeds = {"x": np.ones(99)}
    y, mask = Evaluator(model).run(feeds).values()
    assert 10 < mask.sum() < 40
    assert_array_equal(y, 4 * mask)
    assert_array_equal(Evaluator(model).branches(feeds)["y"], mask)
    (pinned,) = Evaluator(model).bind(feeds, ["x"], ["y"], pins={"y": ~mask})([np.ones((1, 99))])
    assert_array_equal(pinned[0], 4 * ~mask)


def test_near_kink_depends_on_the_size_of_rounding(parse):
    model = parse("g(double a, double b) => (y) { d = Sub(a, b) y = Relu(d) }")
    feeds = {"a": np.array(1 + 1e-9), "b": np.array(1.0)}
    assert near_kink(model, feeds, 1e-7)
    assert not near_kink(model, feeds, 1e-12)


def test_a_sparse_initializer_is_made_dense(parse):
    model = parse("g(float[3] x) => (y) { y = Add(x, w) }")
    values, indices = (
        onnx.numpy_helper.from_array(np.float32([4]), "w"),
        onnx.numpy_helper.from_array(np.array([1])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    assert_array_equal(Evaluator(model).run({"x": X})["y"], [-1.5, 4.25, 2])
