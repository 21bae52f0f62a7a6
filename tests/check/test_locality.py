"""Doubt reaches only the values that it can affect, at any depth, and for a user's operators too."""

import numpy as np
import pytest

from gradcheck import InputError, gradcheck

HEAD = '<ir_version: 9, opset_import: ["": 20, "my": 1]> '
PLACES = ["top", "if", "function", "loop", "scan", "nested"]


def quietly(*args, **options):
    return gradcheck(*args, raise_exception=False, **options)


def placed(place, body, dtype="float", size=2):
    """A model in which `body` computes `a` from `v`, both vectors, somewhere between x and y."""
    t, functions = f"{dtype}[{size}]", ""
    branch = f"If(yes) <then_branch = t () => ({t} a) {{ {body} }}, "
    branch += f"else_branch = e () => ({t} o) {{ o = Identity(v) }}>"
    yes = "yes = Constant<value = bool {1}>()"
    nodes = {
        "top": f"v = Identity(x) {body} y = Identity(a)",
        "if": f"v = Identity(x) {yes} y = {branch}",
        "function": "y = my.F(x)",
        "nested": "y = my.F(x)",
        "loop": f"once = Constant<value = int64 {{1}}>() {yes} y = Loop(once, yes, x) "
        f"<body = b (int64 trip, bool go, {t} v) => (bool on, {t} a) {{ on = Identity(go) {body} }}>",
        "scan": "first = Constant<value_ints = [0]>() rows = Unsqueeze(x, first) "
        f"ys = Scan(rows) <num_scan_inputs = 1, body = b ({t} v) => ({t} a) {{ {body} }}> "
        "y = Squeeze(ys, first)",
    }[place]
    if place in ("function", "nested"):
        inner = f"(a) {{ {body} }}" if place == "function" else f"(w) {{ {yes} w = {branch} }}"
        functions = f'<domain: "my", opset_import: ["": 20, "my": 1]> F (v) => {inner}'
    return f"{HEAD} g ({t} x) => ({t} y) {{ {nodes} }} {functions}"


@pytest.mark.parametrize("place", PLACES)
def test_a_coarse_type_loosens_only_the_gradients_that_flow_through_it(place, times):
    unused = placed(place, "u = Cast<to = 16>(v) a = Sin(v)", "double")
    assert quietly(unused, backend=times(1 + 1e-6, "precise")).reason == "imprecise"
    through = placed(place, "h = Cast<to = 10>(v) s = Sin(h) a = Cast<to = 11>(s)", "double")
    assert "judged at float16" in gradcheck(through, backend="precise").message
    assert quietly(through, backend=times(1.25, "precise")).status == "fail"


@pytest.mark.parametrize(
    ("outputs", "body", "factor"),
    [
        ("double[6] y, float16[6] h", "y = Sin(x)", 1 + 1e-6),
        ("double[6] y", "w = Cast<to = 11>(h) s = Sin(x) y = Add(s, w)", 1 + 1e-6),
        ("double[6] y", "w = Cast<to = 11>(h) y = Mul(x, w)", 1.03),
        ("double[6] y", "c = Cast<to = 10>(x) m = Greater(c, h) n = Neg(x) y = Where(m, x, n)", 1 + 1e-6),
    ],
)
def test_a_coarse_value_beside_a_gradient_is_allowed_only_what_it_moves(outputs, body, factor, times):
    text = f"g (double[6] x, double[6] z) => ({outputs}) {{ h = Cast<to = 10>(z) {body} }}"
    assert gradcheck(text, wrt="x", backend="precise")
    assert quietly(text, wrt="x", backend=times(factor, "precise")).status == "fail"
    assert gradcheck(text, backend="precise")


def test_each_output_has_its_own_precision(tampered):
    text = "g (double[6] x) => (double[6] y, float16[6] h) { y = Sin(x) h = Cast<to = 10>(x) }"
    assert (
        quietly(text, backend=tampered(lambda y, g: y.update(y=y["y"] * 1.001), "precise")).reason
        == "forward"
    )


@pytest.mark.parametrize("place", PLACES)
def test_zero_times_infinity_excuses_only_the_elements_that_meet_it(place, tampered):
    text, inputs = placed(place, "s = Mul(v, v) r = Sqrt(s) a = Mul(r, v)"), {"x": [0, 1]}
    result = quietly(text, inputs, backend=tampered(lambda y, g: g["x"].put(0, np.nan)))
    assert result.status == "inconclusive" and "Sqrt" in result.message
    assert quietly(text, inputs, backend=tampered(lambda y, g: g["x"].fill(np.nan))).reason == "nan"


@pytest.mark.parametrize("bad", [0, -1])
def test_a_singular_point_excuses_no_other_variable(bad, tampered):
    text = "g (float[2] x, float[2] w) => (float[2] y) { r = Sqrt(x) s = Sin(w) y = Add(r, s) }"
    spoilt = tampered(lambda y, g: "w" in g and g["w"].put(1, np.nan))
    assert quietly(text, {"x": [bad, 1], "w": [1, 2]}, backend=spoilt).reason == "nan"


@pytest.mark.parametrize("place", PLACES)
def test_nan_behind_a_where_is_not_judged(place, tampered):
    text = placed(
        place, "zero = Constant<value = float {0}>() c = Greater(v, zero) r = Sqrt(v) a = Where(c, r, v)"
    )
    assert gradcheck(text, {"x": [-1, 4]}, backend=tampered(lambda y, g: g["x"].put(0, np.nan))).unjudged == 1
    assert quietly(text, {"x": [-1, 4]}, backend=tampered(lambda y, g: g["x"].fill(np.nan))).reason == "nan"


@pytest.mark.parametrize("place", PLACES)
def test_a_kink_in_a_chain_excuses_only_the_elements_on_it(place, times):
    text = placed(place, "n = Neg(v) p = Relu(v) q = Relu(n) a = Sub(p, q)")
    assert quietly(text, {"x": [0, 1]}).status == "inconclusive"
    assert quietly(text, {"x": [0, 1]}, backend=times(2)).status == "fail"


def test_a_kink_that_stands_alone_gets_no_excuse_from_other_nodes(tampered):
    text = "g (float[2] x, float[2] w) => (float[2] y, float[2] z) { y = Relu(x) s = Sin(w) z = Cos(s) }"
    assert (
        quietly(text, {"x": [0, 1]}, backend=tampered(lambda y, g: "x" in g and g["x"].put(0, 7))).status
        == "fail"
    )


def test_a_masked_row_excuses_no_other_row(times):
    text = "g (float[2,3] x, float[2,3] mask) => (float[2,3] y) { a = Add(x, mask) y = Softmax(a) }"
    inputs = {"mask": [[0, 0, 0], [-1e9] * 3]}
    assert quietly(text, inputs, wrt="x").status == "inconclusive"
    assert quietly(text, inputs, wrt="x", backend=times(2)).status == "fail"


@pytest.mark.parametrize("place", PLACES)
def test_an_unused_draw_excuses_nothing(place, tampered):
    text = placed(place, "u = RandomUniformLike(v) a = Sin(v)")
    assert (
        quietly(text, backend=tampered(lambda y, g: "y" in y and y.update(y=y["y"] + 5))).reason == "forward"
    )


@pytest.mark.parametrize("scale", [0, 1])
@pytest.mark.parametrize("draw", ["RandomNormalLike(x)", "RandomUniform<shape = [4]>()", "Bernoulli(p)"])
def test_the_oracle_follows_the_draws_that_a_backend_shows(draw, scale, times):
    text = "g (float[4] x, float[4] s) => (float[4] y) <float[4] p = {0.7, 0.7, 0.7, 0.7}>"
    text += f"{{ r = {draw} n = Mul(r, s) t = Add(x, n) y = Sin(t) }}"
    assert gradcheck(text, {"s": [scale] * 4}).judged == 8
    assert quietly(text, {"s": [scale] * 4}, backend=times(1.01)).status == "fail"


@pytest.mark.parametrize("place", ["if", "function", "loop"])
def test_a_hidden_draw_is_no_fault(place):
    result = quietly(placed(place, "r = RandomNormalLike(v) a = Mul(r, v)"))
    assert result.status == "inconclusive" and "RandomNormalLike" in result.message


def test_a_hidden_draw_excuses_no_other_output(times):
    text = HEAD + "g (float[2] x, float[2] w) => (float[2] y, float[2] z) { y = Sin(x) z = my.F(w) }"
    text += '<domain: "my", opset_import: ["": 20]> F (v) => (a) { r = RandomNormalLike(v) a = Mul(r, v) }'
    assert "the output z was not judged" in gradcheck(text, wrt="x").message
    assert quietly(text, backend=times(1.01)).mismatch.name == "x"


def test_an_output_of_random_length_is_no_question():
    text = """g (float[1] x) => (float[N] y) <float[1] k = {5000}, float[1] b = {10}> {
        r = RandomUniformLike(x) s = Mul(r, k) t = Add(s, b) n = Cast<to = 7>(t) y = Expand(x, n) }"""
    result = quietly(text)
    assert result.status == "inconclusive" and "shape of an output is random" in result.message


@pytest.mark.parametrize("seed", range(3))
def test_an_open_order_is_the_backends_to_choose_but_not_the_items(seed, times, tampered):
    text = "g (float[2,9] x) => (float[2,4] y) <int64[1] k = {4}> { y, i = TopK<sorted = 0>(x, k) }"
    assert gradcheck(text, seed=seed).judged == 18
    assert quietly(text, seed=seed, backend=times(1.01)).status == "fail"
    x = np.random.default_rng(seed).normal(size=(2, 9)).astype(np.float32)
    smallest = tampered(lambda y, g: y.update(y=np.sort(x)[:, :4], i=np.argsort(x)[:, :4]))
    assert quietly(text, {"x": x}, backend=smallest).reason == "forward"


def test_an_assignment_to_one_place_twice_is_no_question(times):
    text = "g (float[5] x, int64[3] i, float[3] u) => (float[5] y) { y = ScatterElements(x, i, u) }"
    result = quietly(text, {"x": np.ones(5), "i": [1, 1, 2], "u": [2, 3, 4]})
    assert result.status == "inconclusive" and "order" in result.message
    assert quietly(text, {"i": [1, 0, 2]}, backend=times(2)).status == "fail"


@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("float[4] t, int64[20000] i", "r = Gather(t, i)"),
        ("float[4] t, int64[20000] i", "s = Sin(t) g = Gather(s, i) r = Exp(g)"),
        ("float[3000] t, int64[20000] i", "r = GatherElements(t, i)"),
    ],
)
def test_a_long_sum_of_one_sign_may_drift_but_hides_no_fault(signature, body, times):
    text = f"g ({signature}) => (float y) {{ {body} y = ReduceMean<keepdims = 0>(r) }}"
    inputs = {"i": np.arange(20000) % 2}
    assert gradcheck(text, inputs)
    assert quietly(text, inputs, backend=times(1.01)).status == "fail"


@pytest.mark.parametrize("pixel", [498, 256, 255, 3])
def test_a_position_that_rounds_onto_a_kink_is_no_fault(pixel, times):
    text = "g (float[1,1,1,512] x, float[1,1,1,2] p) => (float[1,1,1,1] y)"
    text += "{ y = GridSample<align_corners = 1>(x, p) }"
    for offset in (-2e-5, -5e-6, 5e-6, 2e-5):
        assert quietly(text, {"p": [[[[(pixel + offset) / 255.5 - 1, 0]]]]}).status != "fail"
    assert quietly(text, {"p": [[[[(pixel + 0.4) / 255.5 - 1, 0]]]]}, backend=times(1.01)).status == "fail"


def test_a_long_resize_may_round_its_positions(times):
    text = "g (float[1,1,1,700] x) => (float[1,1,1,911] y) <int64[4] s = {1, 1, 1, 911}>"
    text += '{ y = Resize<mode = "linear">(x, "", "", s) }'
    assert gradcheck(text)
    assert quietly(text, backend=times(1.01)).status == "fail"


@pytest.fixture
def ramp(register):
    def define(slope=1, **traits):
        rule, forward = register
        rule("Ramp")(lambda b, op: b.Where(op.inputs[0] > 0, slope * op.cotangent, 0))
        forward("Ramp", **traits)(lambda x: np.maximum(x, 0))

    return define


@pytest.mark.parametrize("traits", [{}, {"branches": lambda x: x > 0}])
@pytest.mark.parametrize("place", ["top", "if", "function"])
def test_a_users_kink_gets_nobody_blamed(place, traits, ramp):
    ramp(**traits)
    text = placed(place, "n = Neg(v) p = my.Ramp(v) q = my.Ramp(n) a = Sub(p, q)")
    result = quietly(text, {"x": [0, 1]}, backend="precise")
    assert (result.status, result.node) == ("inconclusive", None) and "my.Ramp" in result.message


@pytest.mark.parametrize("traits", [{}, {"branches": lambda x: x > 0}])
@pytest.mark.parametrize("place", PLACES)
def test_a_users_wrong_rule_is_named_at_any_depth(place, traits, ramp):
    ramp(2, **traits)
    result = quietly(placed(place, "n = Neg(v) p = my.Ramp(n) a = Sin(p)"), {"x": [0, -1]}, backend="precise")
    assert (result.status, result.node, result.blame.operator) == ("fail", "p", "my.Ramp")
    assert ("inside the" in result.message) == (place != "top")


def test_a_users_operator_is_named_when_it_stands_alone(ramp):
    ramp(2)
    result = quietly(
        HEAD + "g (float[2] x) => (float[2] y) { y = my.Ramp(x) }", {"x": [1, 2]}, backend="precise"
    )
    assert result.blame.operator == "my.Ramp" and "my.Ramp" in result.message


@pytest.mark.parametrize("traits", [{}, {"singular": lambda x: x == 0, "branches": lambda x: 0}])
def test_a_users_infinite_slope_is_no_fault(traits, register):
    rule, forward = register
    rule("Root")(lambda b, op: op.cotangent / (2 * b.Sqrt(op.inputs[0])))
    forward("Root", **traits)(np.sqrt)
    text = placed("top", "s = Mul(v, v) r = my.Root(s) a = Mul(r, v)")
    assert quietly(text, {"x": [0, 1]}, backend="precise").status == "inconclusive"


class Tripling:
    def vjp(self, model, inputs, cotangents, wrt):
        return {"y": 3 * inputs["x"]}, {"x": 3 * cotangents["y"]}


@pytest.mark.parametrize(
    ("function", "traits", "status"),
    [
        (lambda x: 2 * x, {}, "fail"),
        (lambda x: 2 * x, {"random": True}, "inconclusive"),
        (lambda x, rate=0: 2 * x, {"random": lambda x, rate=0: rate > 0}, "fail"),
        (lambda x: x * np.random.default_rng().random(2), {}, "inconclusive"),
    ],
)
def test_a_users_operator_is_random_by_what_it_does_and_not_by_its_name(function, traits, status, register):
    register[1]("RandomFeatures", **traits)(function)
    text = HEAD + "g (float[2] x) => (float[2] y) { y = my.RandomFeatures(x) }"
    assert quietly(text, backend=Tripling()).status == status


def test_a_trait_that_is_no_function_is_refused(register):
    with pytest.raises(InputError, match="`branches` must be a function"):
        register[1]("Ramp", branches=True)
