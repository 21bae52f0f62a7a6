import numpy as np
import onnx
import onnx_ir
import pytest

from gradcheck import GradcheckError, gradcheck
from gradcheck.check import Problem

DENSE = """
<ir_version: 9, opset_import: ["" : 18]>
dense (float[N, 4] x) => (float[N, 3] y)
<float[3, 4] w = {1, -2, 3, 4, -1, 2, 1, 0, 1, 1, -2, 3}, float s = {0.1}> {
  h = Gemm<transB = 1>(x, w)
  scaled = Mul(h, s)
  y = Tanh(scaled)
}
"""
X = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)


def model(signature, body, opset=18):
    return f'<ir_version: 9, opset_import: ["" : {opset}]> g {signature} {{ {body} }}'


def quietly(*args, **options):
    return gradcheck(*args, raise_exception=False, **options)


def test_a_model_may_come_in_any_form_and_is_not_modified(tmp_path):
    proto = onnx.parser.parse_model(DENSE)
    before = proto.SerializeToString()
    onnx.save(proto, tmp_path / "a model.onnx")
    (tmp_path / "a.onnxtxt").write_text(DENSE)
    forms = DENSE, proto, onnx_ir.from_proto(proto), tmp_path / "a model.onnx", str(tmp_path / "a.onnxtxt")
    assert [gradcheck(form, {"x": X}).judged for form in forms] == [8] * 5
    assert proto.SerializeToString() == before


@pytest.mark.parametrize(
    ("options", "judged"),
    [({}, 8), ({"weights": True}, 21), ({"wrt": "w"}, 12), ({"wrt": ["x", "h"]}, 14), ({"order": 2}, 22)],
)
def test_the_options_choose_what_is_judged(options, judged):
    assert gradcheck(DENSE, {"x": X}, **options).judged == judged


def test_a_failure_raises_with_its_result(skewed):
    with pytest.raises(GradcheckError, match=r"gradient of x\[") as caught:
        gradcheck(DENSE, backend=skewed("h", 2))
    assert isinstance(caught.value, AssertionError)
    assert (bool(caught.value.result), caught.value.result.reason) == (False, "wrong-value")


def test_a_wrong_second_derivative_fails_only_at_order_two(tampered):
    def change(outputs, gradients):
        if "y_grad" in gradients:
            gradients["x"] *= 1.01

    assert gradcheck(DENSE, backend=tampered(change))
    assert quietly(DENSE, backend=tampered(change), order=2).message.startswith("second order: gradient of x")


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("change", "status", "reason"),
    [
        (lambda y, g: g.update(x=g["x"] * 2), "fail", "wrong-value"),
        (lambda y, g: g.update(x=g["x"].astype(np.float16).astype(np.float32)), "fail", "imprecise"),
        (lambda y, g: g["x"].put(3, np.nan), "fail", "nan"),
        (lambda y, g: g.update(x=g["x"].T), "fail", "shape"),
        (lambda y, g: g.update(x=g["x"].astype(np.float64)), "fail", "dtype"),
        (lambda y, g: g.clear(), "fail", "missing"),
        (lambda y, g: y.update(y=y["y"] + 0.01), "fail", "forward"),
        (lambda y, g: y.clear(), "fail", "forward"),
        (lambda y, g: fail(RuntimeError("broken")), "error", "exception"),
        (lambda y, g: fail(NotImplementedError("not yet")), "unsupported", None),
    ],
)
def test_each_way_of_going_wrong_has_its_reason(tampered, change, status, reason):
    result = quietly(DENSE, {"x": X}, backend=tampered(change))
    assert (result.status, result.reason) == (status, reason)


def test_a_mismatch_at_an_interior_kink_is_inconclusive(skewed):
    identity = model("(float[2] x) => (float[2] y)", "n = Neg(x) a = Relu(x) b = Relu(n) y = Sub(a, b)")
    result = quietly(identity, {"x": [0.0, 1.0]})
    assert result.status == "inconclusive" and "kink inside the graph" in result.message
    assert quietly(identity, {"x": [0.0, 1.0]}, backend=skewed("a", 2)).status == "fail"
    assert gradcheck(identity)


def test_nan_from_a_branch_that_is_not_finite_is_no_failure(tampered):
    body = "zero = Constant<value = float {0}>() c = Greater(x, zero) r = Sqrt(x) y = Where(c, r, x)"
    text, inputs = model("(float[2] x) => (float[2] y)", body), {"x": [-1.0, 4.0]}
    assert gradcheck(text, inputs, backend=tampered(lambda y, g: g["x"].put(0, np.nan))).unjudged == 1
    assert (
        quietly(text, inputs, backend=tampered(lambda y, g: g["x"].put([0, 1], [np.nan, 7]))).status == "fail"
    )


def test_an_overflow_that_no_backend_could_avoid_is_inconclusive():
    result = quietly(model("(float[1] x) => (float[1] y)", "e = Exp(x) y = Log(e)"), {"x": [100.0]})
    assert result.status == "inconclusive" and "overflows" in result.message


def test_a_slope_that_an_output_absorbs_is_no_false_alarm():
    text = model("(float[2] x) => (float[2] y) <float[2] mask = {0, -3e38}>", "y = Add(x, mask)")
    assert quietly(text).status == "inconclusive"


def test_dropout_is_judged_through_the_backends_own_mask(skewed):
    text = model(
        "(float[40] x) => (float[40] y) <float r = {0.5}, bool t = {1}>", "d = Dropout(x, r, t) y = Sin(d)"
    )
    assert gradcheck(text).judged == 40
    assert quietly(text, backend=skewed("y", 2)).status == "fail"


def test_a_float32_step_inside_a_float64_model_sets_the_precision(skewed):
    text = model("(double[6] x) => (double[6] y)", "n = Cast<to = 1>(x) s = Sin(n) y = Cast<to = 11>(s)")
    assert gradcheck(text)
    assert quietly(text, backend=skewed("s", 1.001)).status == "fail"


def test_sequences_are_judged_item_by_item(tampered):
    body = "i = Constant<value = int64 {1}>() a = SequenceAt(s, i) b = Sin(a) y = SequenceInsert(s, b)"
    text = model("(seq(float[2]) s) => (seq(float[2]) y)", body)
    assert gradcheck(text).judged == 4
    result = quietly(text, backend=tampered(lambda y, g: g["s"].reverse()))
    assert result.status == "fail" and result.mismatch.name.startswith("s#")


def test_an_operator_unknown_to_the_oracle_is_not_blamed_on_the_backend():
    text = (
        '<ir_version: 9, opset_import: ["" : 18, "my" : 1]> g (float[2] x) => (float[2] y) { y = my.Op(x) }'
    )
    result = quietly(text)
    assert result.status == "inconclusive" and "my.Op" in result.message


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"wrt": "scald"}, "Did you mean 'scaled'"),
        ({"wrt": []}, "nothing to differentiate"),
        ({"order": 3}, "order"),
        ({"seed": -1}, "seed"),
        ({"backend": "onnxruntim"}, "onnxruntime"),
        ({"mode": "fast"}, "mode"),
        ({"vjp": print}, "goes with a function"),
        ({"dims": {"M": 2}}, "no dimension 'M'"),
    ],
)
def test_a_bad_argument_names_its_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        gradcheck(DENSE, **options)


def test_expected_values_are_exact_where_curvature_jumps():
    celu = onnx.parser.parse_model(model("(double[1] x) => (double[1] y)", "y = Elu(x)"))
    problem = Problem(celu, {"x": np.zeros(1)}, ["x"])
    assert problem.expected().gradients["x"] == pytest.approx(problem.cotangents["y"], rel=1e-12)
