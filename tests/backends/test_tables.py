"""An engine that is described by a table. It is MLX, right or with a fault planted."""

import numpy as np
import pytest

from gradcheck import InputError, OperatorTable, gradcheck
from gradcheck.backends import open_backend
from gradcheck.catalog import STATIC, bundled_cases
from gradcheck.suite import check_for

mx = pytest.importorskip("mlx.core")
CASES = {f"{case.op}/{case.name}": case for case in bundled_cases()}


def table(rows, **more):
    return OperatorTable(rows, **{"array": mx.array, "vjp": mx.vjp, "jvp": mx.jvp} | more)


def model(body, opset=21, inputs="float[2, 3] x", outputs="float[N, M] y"):
    return f'<ir_version: 10, opset_import: ["": {opset}]> g ({inputs}) => ({outputs}) {{ {body} }}'


def check(backend, text, inputs=None, **options):
    return gradcheck(text, inputs, backend=backend, raise_exception=False, **options)


def recorded(op, text, **options):
    """What the row of an operator gets."""
    calls = []

    def row(x, *inputs, **attributes):
        calls.append((inputs, attributes))
        raise NotImplementedError

    check(table({op: row}), text, **options)
    return calls[0]


@mx.custom_function
def flat_sin(x):
    return mx.sin(x)


@flat_sin.vjp
def _(x, cotangent, y):
    return cotangent * mx.stop_gradient(mx.cos(x))


@pytest.mark.parametrize("mode", ["native", "forward"])
def test_a_right_row_passes_and_a_wrong_one_fails(mode):
    def doubled(x):
        return 2 * mx.sin(x) - mx.stop_gradient(mx.sin(x))

    assert check(table({"Sin": mx.sin}), model("y = Sin(x)"), mode=mode)
    assert check(table({"Sin": doubled}), model("y = Sin(x)"), mode=mode).reason == "wrong-value"


def test_the_engines_own_second_derivative_is_judged():
    def verdict(backend):
        return check_for(CASES["Sin/second-order"], "float32", 0).examine(STATIC, open_backend(backend))

    right, wrong = verdict(table({"Sin": mx.sin})), verdict(table({"Sin": flat_sin}))
    assert right and right.nested and not right.message
    assert (wrong.status, wrong.order, wrong.nested) == ("fail", 2, True)


def test_an_engine_that_does_not_nest_says_what_was_tested_in_its_place():
    rows = {"Sin": mx.sin, "Cos": mx.cos, "Mul": mx.multiply}
    result = check(table(rows, nests=False), model("y = Sin(x)"), order=2)
    assert result and not result.nested and "own second derivative was not tested" in result.message


def test_another_valid_subgradient_is_no_fault_at_second_order():
    def relu(x):
        return mx.where(x >= 0, x, 0)

    at_a_kink = {"x": np.float32([[0, 1, -1], [2, 0, 3]])}
    assert check(table({"Relu": relu}), model("y = Relu(x)"), at_a_kink)
    assert check(table({"Relu": relu}), model("y = Relu(x)"), at_a_kink, order=2).status == "inconclusive"


def test_a_row_gets_the_newest_form_with_its_defaults():
    old = model("y = ReduceMean<axes = [1]>(x)", opset=11)
    assert recorded("ReduceMean", old) == (([1],), {"keepdims": 1, "noop_with_empty_axes": 0})
    assert recorded("Transpose", model("y = Transpose(x)")) == ((), {"perm": [1, 0]})
    scatter = model(
        "i = Constant<value = int64[1, 3] {0, 1, 0}>() y = Scatter(x, i, u)",
        9,
        "float[2, 3] x, float[1, 3] u",
    )
    assert recorded("ScatterElements", scatter)[1] == {"axis": 0, "reduction": "none"}
    conv = model("y = Conv(x, w)", 11, "float[1, 1, 5] x, float[1, 1, 2] w", "float[1, 1, 4] y")
    geometry = {"dilations": [1], "kernel_shape": [2], "pads": [0, 0], "strides": [1]}
    assert recorded("Conv", conv)[1] == {"auto_pad": "NOTSET", "group": 1, **geometry}


def test_a_single_setting_is_a_number():
    assert recorded("CumSum", model("a = Constant<value = int64 {1}>() y = CumSum(x, a)"))[0] == (1,)


def test_an_attribute_that_a_row_does_not_name_is_unsupported_off_its_default():
    backend = table({"Softmax": lambda x: mx.softmax(x, -1), "Max": mx.maximum})
    assert check(backend, model("y = Softmax<axis = -1>(x)"))
    result = check(backend, model("y = Softmax<axis = 0>(x)"))
    assert result.status == "unsupported" and "the attribute axis" in result.message
    assert check(backend, model("y = Max(x, x, x)")).status == "unsupported"


def test_what_no_gradient_flows_through_needs_no_row():
    body = "s = Shape(x) z = ConstantOfShape(s) p = Greater(x, z) e = Exp(z) y = Where(p, x, e)"
    assert check(table({"Where": mx.where}), model(body))
    assert check(table({"Sin": mx.sin}), model(body)).message == "it has no row for Where"


def test_a_mistake_in_a_row_is_an_error_and_a_refusal_is_not():
    def refusing(x):
        raise ValueError("no")

    result = check(table({"Sin": lambda x: mx.sine(x)}), model("y = Sin(x)"))
    assert result.status == "error" and "Sin: the forward pass raises this" in result.message
    assert check(table({"Sin": refusing}, refuses=ValueError), model("y = Sin(x)")).status == "unsupported"


def test_a_row_of_another_shape_fails_in_its_forward():
    assert check(table({"Sin": lambda x: mx.sin(x).T}), model("y = Sin(x)")).reason == "forward"


@pytest.mark.parametrize("more", [{}, {"dtypes": [mx.float32]}])
def test_a_type_that_the_engine_narrows_is_not_judged(more):
    text = model("y = Sin(x)", inputs="double[2] x", outputs="double[2] y")
    assert check(table({"Sin": mx.sin}, **more), text).status == "unsupported"


@pytest.mark.parametrize(
    ("rows", "more", "words"),
    [
        ({"sin": mx.sin}, {}, "Did you mean 'Sin'"),
        ({"Sin": 3}, {}, "must be a function"),
        ({"ReduceSum": lambda x, *, axes: x}, {}, "It is an input, and comes by position"),
        ({"Softmax": lambda x, *, axes: x}, {}, "Did you mean 'axis'"),
        ({"Sin": mx.sin}, {"dtypes": ["int32"]}, "must be some of float32"),
        ({"Sin": mx.sin}, {"vjp": None, "jvp": None}, "needs the engine's vjp"),
        ({}, {}, "needs rows"),
    ],
)
def test_a_mistake_in_a_table_is_named_at_once(rows, more, words):
    with pytest.raises(InputError, match=words):
        table(rows, **more)


def test_the_version_is_the_engines():
    assert table({"Sin": mx.sin}).version == mx.__version__


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_function_of_mlx_arrays_is_judged_to_second_order(dtype):
    x = mx.array(np.linspace(-1, 2, 6), getattr(mx, dtype))
    assert gradcheck(lambda p: mx.tanh(p["w"] * x), ({"w": x},), order=2, forward_ad=True)
    assert gradcheck(flat_sin, (x,))
    assert gradcheck(flat_sin, (x,), order=2, raise_exception=False).status == "fail"


def test_a_table_describes_its_engine_for_functions_too():
    x, backend = np.float32([0.5, 1.5]), table({"Sin": mx.sin})
    assert gradcheck(mx.exp, (x,), backend=backend, order=2)
    assert gradcheck(flat_sin, (x,), backend=backend, order=2, raise_exception=False).status == "fail"


def test_a_row_may_change_the_lists_that_it_gets():
    def row(x, axes, *, keepdims):
        return mx.sum(x, axes.pop(), keepdims=bool(keepdims))

    text = model("a = Constant<value = int64[1] {1}>() y = ReduceSum(x, a)")
    assert check(table({"ReduceSum": row}), text, mode="forward")


def test_a_row_that_returns_nothing_is_an_error():
    assert check(table({"Sin": lambda x: None}), model("y = Sin(x)")).status == "error"


def test_a_nan_tangent_is_laid_to_the_element_that_causes_it():
    def elu(x):
        return mx.where(x > 0, x, mx.exp(x) - 1) + 0 * mx.minimum(mx.exp(x), 1)

    result = check(
        table({"Elu": elu}),
        model("y = Elu(x)"),
        {"x": np.float32([[-8, 1, 2], [3, 100, -1]])},
        mode="forward",
    )
    assert result.reason == "nan" and result.mismatch.index == (1, 1) and "1 of 6" in result.message


def test_an_mlx_function_is_used_as_its_caller_uses_it():
    from mlx import nn

    def in_place(x, settings, factor):
        x += 1
        return mx.fast.rms_norm(x, None, settings["eps"]) * float(factor)

    x, norm = mx.array([[1.0, 2], [3, 5], [0, -1.5]]), nn.BatchNorm(2)
    assert gradcheck(in_place, (x, {"eps": 0.1}, 0.5))
    assert gradcheck(lambda x: norm(x), (x,))
    assert norm.running_mean.dtype == mx.float32 and not norm.running_mean.any()


def test_the_chain_rule_is_not_accused_at_a_kink_out_of_sight():
    def identity(x):
        return mx.maximum(x, 0) - mx.maximum(-x, 0)

    assert gradcheck(identity, (mx.array([0.0, 1]),), raise_exception=False).status == "inconclusive"
