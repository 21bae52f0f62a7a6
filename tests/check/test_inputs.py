import numpy as np
import pytest

from gradcheck import gradcheck


def model(signature, body):
    return f'<ir_version: 9, opset_import: ["" : 18]> g {signature} {{ {body} }}'


SINE = model("(float[N, 2] x) => (float[N, 2] y)", "y = Sin(x)")
X = np.array([[0.5, 1.0], [2.0, -1.0]], np.float32)


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


FORMS = {
    "list": lambda: X.tolist(),
    "integers": lambda: [[1, 2], [3, 4]],
    "float64": lambda: X.astype(np.float64),
    "big-endian": lambda: X.astype(">f4"),
    "read-only": lambda: read_only(X),
    "non-contiguous": lambda: np.repeat(X, 2, axis=0)[::2].T,
    "torch": lambda: pytest.importorskip("torch").tensor(X, requires_grad=True),
    "jax": lambda: pytest.importorskip("jax.numpy").asarray(X),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_input_may_come_in_any_form(form):
    assert gradcheck(SINE, {"x": FORMS[form]()}).judged == 4


def test_inputs_may_be_scalars_and_positional():
    text = model("(float a, float b) => (float y)", "y = Mul(a, b)")
    assert gradcheck(text, {"a": 2, "b": 0.5}).judged == gradcheck(text, (2.0, 0.5)).judged == 2
    assert gradcheck(SINE, X).judged == 4


def test_symbolic_sizes_come_from_dims_and_from_given_inputs():
    text = model("(float[N] a, float[N] b) => (float[N] y)", "y = Mul(a, b)")
    assert gradcheck(text, dims={"N": 7}).judged == 14
    assert gradcheck(text, {"a": np.ones(5)}).judged == 10


@pytest.mark.parametrize("op", ["Log", "Sqrt", "Asin", "Acosh"])
def test_generated_inputs_stay_in_the_domain(op):
    result = gradcheck(model("(float[9] x) => (float[9] y)", f"y = {op}(x)"))
    assert (result.judged, result.unjudged) == (9, 0)


def test_generated_sizes_fit_each_other():
    assert gradcheck(model("(float[N] a, float[M] b) => (float[N] y)", "y = Add(a, b)"))


def test_generated_integers_index_their_table():
    text = model("(int64[6] ids) => (float[6] y) <float[3] table = {1, 2, 3}>", "y = Gather(table, ids)")
    assert gradcheck(text, weights=True).judged == 3
    with pytest.raises(ValueError, match="no float input; try the weights"):
        gradcheck(text)


def test_an_initializer_may_be_overridden_and_listed_as_an_input():
    text = model("(float[1] x, float[1] w) => (float[1] y) <float[1] w = {-1}>", "r = Sqrt(w) y = Mul(x, r)")
    assert gradcheck(text, {"w": [4.0]}, weights=True).judged == 2


def test_an_unknown_rank_and_odd_names_work():
    text = model('(float[] "in put:0") => (float[] "ü/y")', '"ü/y" = Sin("in put:0")')
    assert gradcheck(text, {"in put:0": X}).judged == 4
    assert gradcheck(text)


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({"xx": X}, "did you mean 'x'"),
        ({"x": X[0]}, r"shape \[2\], but the model takes \[N, 2\]"),
        ({"x": [[1.0, np.nan]]}, r"NaN at \[0, 1\]"),
        ({"x": [[1.0, 1e300]]}, "does not fit its type float32"),
        ({"x": [[1.0], [1.0, 2.0]]}, "not an array"),
        ({"x": [["a", "b"]]}, "not an array|holds"),
        ({"x": None}, "not an array"),
        ({"x": X * 1j}, "complex"),
    ],
)
def test_a_bad_input_names_its_cause(inputs, cause):
    with pytest.raises(ValueError, match=cause):
        gradcheck(SINE, inputs)


def test_a_huge_input_is_refused_before_it_is_made():
    with pytest.raises(ValueError, match="more than 134,217,728 elements"):
        gradcheck(SINE, dims={"N": 10**12})
