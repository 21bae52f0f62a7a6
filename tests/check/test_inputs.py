import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from gradcheck import InputError, gradcheck
from gradcheck.check.inputs import complete_inputs
from gradcheck.graph import load_model
from gradcheck.inputs import draws, meter, search
from gradcheck.inputs.draws import DrawRunner
from gradcheck.oracle import Evaluator, LimitError, Step, near_kink, tensors_of
from gradcheck.progress import listening

_, *BLOCKS = Path(__file__).with_name("demanding_models.txt").read_text().split("\n\n# ")
DEMANDING = dict(block.split("\n", 1) for block in BLOCKS)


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
        ({"xx": X}, "Did you mean 'x'"),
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


def generated(text, seed=0, given=None, **dims):
    return complete_inputs(load_model(text), given or {}, dims, seed)


@pytest.fixture
def runs(monkeypatch):
    """The runs of a draw on the oracle."""
    calls, run = [], DrawRunner.run
    monkeypatch.setattr(DrawRunner, "run", lambda *args: calls.append(1) or run(*args))
    return calls


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", DEMANDING)
def test_generated_inputs_fit_the_model(name, seed):
    assert gradcheck(DEMANDING[name], seed=seed).judged
    loaded = load_model(DEMANDING[name])
    outputs = Evaluator(loaded).run(generated(loaded, seed))
    for info in loaded.graph.output:
        y, dims = outputs[info.name], info.type.tensor_type.shape.dim
        assert y.size and np.isfinite(y).all()
        assert all(dim.dim_value in (0, size) for dim, size in zip(dims, y.shape, strict=True))


@pytest.mark.parametrize("name", ["scatter in a function", "slice", "chain of products"])
def test_a_wrong_gradient_fails_at_generated_inputs(name, tampered):
    backend = tampered(lambda _, gradients: gradients.update({x: -g for x, g in gradients.items()}))
    assert gradcheck(DEMANDING[name], backend=backend, raise_exception=False).status == "fail"


@pytest.mark.parametrize(
    ("signature", "body", "cause"),
    [
        ("(float[2] x, int64[3] i, float[3] u) => (float[2] y)", "y = ScatterElements(x, i, u)", "repeat"),
        ("(float[2] x, int64[3, 1] i, float[3] u) => (float[2] y)", "y = ScatterND(x, i, u)", "repeat"),
        ("(float[2, 3] x, int64[3] a) => (float[?, ?] y)", "y = ReduceSum(x, a)", "axes"),
        ("(float[2, 3] x, int64[1] a) => (float[2, 2] y)", "y = ReduceSum(x, a)", "declared with 2"),
        ("(float[7] x, int64[2] s) => (float[2, 3] y)", "y = Reshape(x, s)", "size 7"),
        ("(float[N, N] a) => (float[2, 3] y)", "y = Sin(a)", "set their dimensions"),
    ],
)
def test_a_model_that_nothing_fits_is_refused_with_the_cause(signature, body, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        gradcheck(model(signature, body), raise_exception=False)
    assert "pass them as inputs" in str(refusal.value)


def test_generated_inputs_fit_the_given_ones():
    text = model("(float[N] x, int64[K] i, float[M] u) => (float[N] y)", "y = ScatterElements(x, i, u)")
    inputs = generated(text, given={"u": np.ones(40, np.float32)})
    assert len(set(inputs["i"])) == 40 <= len(inputs["x"])


def test_dims_are_kept_however_large_or_empty():
    text = model("(float[4] t, int64[N] i) => (float[N] y)", "y = Gather(t, i)")
    assert np.bincount(generated(text, N=20_000)["i"]).min() > 4000
    assert generated(text, N=0)["i"].shape == (0,)
    assert generated(SINE, N=0)["x"].shape == (0, 2)


def test_a_declared_size_that_no_input_can_change_is_ignored():
    text = model("(float[N, M] x) => (float[1, 3] y)", "y = Sin(x)")
    assert generated(text, N=5)["x"].shape == (5, 3)


def test_a_size_that_is_wrongly_named_keeps_the_inputs_small():
    text = model("(float[1, 1, T] x, float[1, 1, 3] w) => (float[1, 1, T] y)", "y = Conv(x, w)")
    assert generated(text)["x"].shape == (1, 1, 3)


@pytest.mark.parametrize("seed", range(8))
def test_draws_that_have_a_gradient_are_preferred(seed):
    assert generated(model("(float x) => (float y)", "y = Relu(x)"), seed)["x"] > 0
    masked = model("(float x, bool c) => (float y) <float zero = {0}>", "y = Where(c, x, zero)")
    assert generated(masked, seed)["c"]


@pytest.mark.parametrize("seed", range(4))
def test_small_draws_keep_clear_of_kinks_in_the_type_that_they_are_cast_to(seed):
    text = model("(float[150] x) => (float16[150] y)", "h = Cast<to = 10>(x) f = Floor(h) y = Mul(h, f)")
    assert not near_kink(load_model(text), generated(text, seed), 4 * 2.0**-10)


def test_inputs_that_fit_at_once_cost_few_runs(runs):
    generated(model("(float[N, 5000] x) => (float[N, 5000] y)", "y = Relu(x)"))
    assert len(runs) == 1
    generated(SINE)
    assert len(runs) == 1 + 2


@pytest.fixture
def computed(monkeypatch):
    """The size of each result on the oracle, with the search's limits at a 256th."""
    for module, names in [
        (meter, ["MOST_ADDED", "_MOST_TENSOR", "_LARGE"]),
        (draws, ["MOST_ADDED", "_MODEST"]),
        (search, ["_MOST_WORK"]),
    ]:
        for name in names:
            monkeypatch.setattr(module, name, getattr(module, name) // 256)
    sizes, run = [], Step.run

    def recording(*args):
        results = run(*args)
        sizes.extend(y.size for y in tensors_of(results))
        return results

    monkeypatch.setattr(Step, "run", recording)
    return sizes


def stretching(length, rest="y = Mul(wave, x)"):
    """A model whose float input decides the `length` of a tensor, as a speech model's scales do."""
    return model(
        "(float x) => (float[?] y)",
        f"{length} zero = Constant<value_float = 0.0>() one = Cos(zero) wave = Range(zero, n, one) {rest}",
    )


def about(size):
    return f"c = Constant<value_float = {size}.0>() s = Sin(x) n = Add(c, s)"


SINES = " ".join(f"w{i} = Sin(wave)" for i in range(8))
CHAIN = "w0 = Sin(wave) " + " ".join(f"w{i + 1} = Neg(w{i})" for i in range(200))
ENDLESS = """yes = Constant<value = bool {1}>()
    y = Loop("", yes, x) <body = b(int64 i, bool c, v) => (on, w) {
    w = Sin(v) two = Constant<value_float = 2.0>() on = Less(w, two) }>"""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (stretching(about(10**6)), "Range for 'wave'.* beyond the limit"),
        (stretching(about(10**12)), "Range for 'wave'.* beyond the limit"),
        (stretching(about(10**5), f"{SINES} y = Sum(w0, w1, w2, w3, w4, w5, w6, w7)"), "too much memory"),
        (stretching(about(10**4), f"{CHAIN} y = Mul(w200, x)"), "too much work"),
        (model("(float x) => (float y)", ENDLESS), "too much work"),
    ],
    ids=["large", "beyond the oracle", "many at once", "many in turn", "endless"],
)
def test_values_that_always_blow_up_the_model_end_in_a_request_for_inputs(text, cause, computed):
    with pytest.raises(InputError, match=f"no generated values for x fit .*{cause}.*pass them as inputs"):
        generated(text)
    assert sum(computed) < 2**23 and len(computed) < 1000


@pytest.mark.parametrize("seed", range(6))
def test_a_draw_that_blows_up_a_size_is_dropped_before_it_is_allocated(seed):
    text = stretching(
        "c = Constant<value_float = 2e8>() m = Neg(x) r = Relu(m) g = Sign(r) k = Mul(g, c) n = Add(k, x)"
    )
    tracemalloc.start()
    try:
        x = generated(text, seed)["x"]
        assert x > 0 and tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_a_guessed_size_cannot_blow_up_the_model(computed):
    body = "t = Transpose(x) p = Mul(x, t) s = Constant<value_ints = [1000, 1000]>() y = Reshape(p, s)"
    with pytest.raises(InputError, match="set their dimensions"):
        generated(model("(float[N, 1] x) => (float[?, ?] y)", body))
    assert max(computed) <= 2**17


def test_a_cost_that_no_draw_changes_is_left_to_the_oracle(computed):
    body = "e = Gather(x, i) s = Constant<value_ints = [200000, 2]>() y = Expand(e, s)"
    text = model("(float[3] x, int64[2] i) => (float[?, 2] y)", body)
    assert generated(text).keys() == {"x", "i"}
    with pytest.raises(LimitError, match="limit of 268,435,456"):
        generated(
            model(
                "(float[2] x) => (float[?, 2] y)",
                "s = Constant<value_ints = [1000000000, 2]>() y = Expand(x, s)",
            )
        )


def test_given_values_may_ask_for_more_than_generated_ones(computed):
    text = model("(float x, int64[1] n) => (float[?] y)", "y = Expand(x, n)")
    assert generated(text, given={"n": np.array([400_000])})["n"] == 400_000


def test_large_dims_leave_room_for_generated_shapes(computed):
    text = model("(float[N] x, int64[1] s) => (float[N] y)", "y = Reshape(x, s)")
    assert generated(text, N=400_000)["s"] in (400_000, -1, 0)


@pytest.mark.parametrize("last", ["m = Neg(e) y = Log(m)", "f = Floor(z) y = Add(f, e)"], ids=["NaN", "kink"])
def test_a_costly_model_with_few_floats_gets_few_draws(last, computed):
    body = "s = Constant<value_ints = [400000]>() w = Expand(x, s) e = Exp(w) z = Div(x, x)"
    generated(model("(float x) => (float[?] y)", f"{body} {last}"))
    assert sum(computed) < 20 * 4 * 400_000


def test_the_search_counts_its_draws():
    with listening((said := []).append):
        generated(model("(float[9] x) => (float[9] y)", "y = Log(x)"))
    assert said == ["choosing inputs, draw 1", "choosing inputs, draw 2"]
