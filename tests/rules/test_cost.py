"""The formulas for large tensors give the gradients that the plain ones do, and loops stay linear."""

import numpy as np
import onnxruntime
import pytest

from gradcheck import differentiate, gradcheck, jvp
from gradcheck.backends import open_backend
from gradcheck.catalog import bundled_cases, installed_opset
from gradcheck.catalog.case import SIZED
from gradcheck.oracle import Evaluator, Observer
from gradcheck.rules import cost
from gradcheck.suite.checks import CaseCheck

OPERATORS = (
    *(
        "Clip",
        "Conv",
        "ConvTranspose",
        "DeformConv",
        "Gather",
        "GridSample",
        "AveragePool",
        "Gelu",
        "HardSigmoid",
        "LayerNormalization",
    ),
    *(
        "LeakyRelu",
        "MaxPool",
        "Pad",
        "Relu",
        "Resize",
        "RoiAlign",
        "ScatterND",
        "ThresholdedRelu",
        "Upsample",
    ),
)


def count_everything_as_large(monkeypatch):
    for threshold in ("LARGE", "MANY_ELEMENTS", "WORTH_A_BRANCH"):
        monkeypatch.setattr(cost, threshold, 0)
    monkeypatch.setattr(cost, "LONG_ROW", 1)


def cases_of(op):
    usable = (case for case in bundled_cases() if case.opset <= installed_opset() and not case.min_onnx)
    return [case for case in usable if case.op == op]


@pytest.mark.parametrize("op", OPERATORS)
def test_the_bundled_cases_pass_when_every_tensor_counts_as_large(op, monkeypatch):
    count_everything_as_large(monkeypatch)
    engine, wrong = open_backend("precise"), []
    for case in cases_of(op):
        check = CaseCheck(case, case.dtypes[0], 0)
        for pose in {"static", "symbolic"} & set(case.poses()):
            if not (result := check.examine(pose, engine)):
                wrong.append(f"{case.name}/{pose}: {result}")
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("op", OPERATORS)
def test_size_changes_no_result_for_cotangents_that_are_not_finite(op, monkeypatch):
    rng, questions = np.random.default_rng(0), []
    for case in (case for case in cases_of(op) if SIZED not in case.tags):
        problem = CaseCheck(case, case.dtypes[0], 0).problem
        cotangents = {name: np.array(cotangent) for name, cotangent in problem.cotangents.items()}
        for cotangent in filter(np.size, cotangents.values()):
            cotangent.flat[rng.integers(cotangent.size)] = rng.choice([np.inf, -np.inf, np.nan])
        questions.append((case.name, (problem.model, problem.inputs, cotangents, problem.wrt)))
    engine = open_backend("precise")
    plain = [engine.vjp(*question)[1] for _, question in questions]
    count_everything_as_large(monkeypatch)
    for (name, question), expected in zip(questions, plain, strict=True):
        for variable, gradient in engine.vjp(*question)[1].items():
            wanted = expected[variable].astype(float)
            allowed = 1e-4 * np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
            np.testing.assert_allclose(gradient.astype(float), wanted, 0, allowed, err_msg=name)


def run(text, **feeds):
    return onnxruntime.InferenceSession(differentiate(text).SerializeToString()).run(None, feeds)[-1]


def test_an_infinite_slope_behind_a_large_relu_stays_masked():
    x = np.float32(np.resize([-1, 4], (400, 400)))
    text = "g (float[400,400] x) => (float[400,400] y) { r = Relu(x)  y = Sqrt(r) }"
    assert np.array_equal(run(text, x=x, y_grad=np.ones_like(x)), np.where(x > 0, 0.25, 0))


@pytest.mark.parametrize("size", [4, cost.LARGE, cost.WORTH_A_BRANCH])
@pytest.mark.parametrize("seeds", [[np.inf, np.nan, 2, np.inf], [1, 2, 3, 4]])
def test_a_relu_masks_any_cotangent_or_tangent_at_any_size(size, seeds):
    text = f"g (float[{size}] x) => (float[{size}] y) {{ y = Relu(x) }}"
    x, seed = np.float32(np.resize([-1, -1, 1, 1], size)), np.float32(np.resize(seeds, size))
    twice = differentiate(differentiate(text), "y_grad", "x_grad", suffix="_again")
    for model, feeds in (
        (differentiate(text), {"y_grad": seed}),
        (jvp(text), {"x_tangent": seed}),
        (twice, {"y_grad": np.ones_like(x), "x_grad_again": seed}),
    ):
        found = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x} | feeds)[-1]
        assert np.array_equal(found, np.where(x > 0, seed, 0))


def test_a_cotangent_that_overflows_inside_the_graph_stays_masked():
    size = cost.WORTH_A_BRANCH
    text = f"""g (float[{size}] x) => (float[{size}] y) <float huge = {{1e30}}> {{
        r = Relu(x)  s = Mul(r, huge)  y = Mul(s, huge) }}"""
    session = onnxruntime.InferenceSession(differentiate(text, loss="y").SerializeToString())
    assert not session.run(None, {"x": np.full(size, -1, np.float32)})[-1].any()


@pytest.mark.parametrize("distinct", [1, 7, 5000])
def test_many_rows_with_one_index_all_arrive_on_several_threads(distinct):
    rng = np.random.default_rng(0)
    ids, g = rng.integers(-distinct, distinct, 4096), np.float32(rng.integers(-8, 9, (4096, 128)))
    expected = np.zeros((5000, 128), np.float32)
    np.add.at(expected, ids, g)
    text = "g (float[5000,128] x, int64[4096] ids) => (float[4096,128] y) { y = Gather(x, ids) }"
    assert np.array_equal(run(text, x=expected, ids=ids, y_grad=g), expected)


class Work(Observer):
    """Counts the elements of the tensors that nodes make, and the nodes."""

    total = 0

    def see(self, frame, step, results):
        self.total += 1 + sum(y.size for y in results if isinstance(y, np.ndarray))
        return results


LOOPS = {
    "Slice": "next = Add(at, one)  part = Slice(x, at, next)",
    "uneven Slice": "two = Add(one, one)  odd = Mod(at, two)  next = Add(at, odd)  part = Slice(x, at, next)",
    "GatherND": "part = GatherND(x, at)",
    "GatherElements": """wide = Constant<value = int64[2] {1, 4}>()  all = Expand(at, wide)
        part = GatherElements(x, all)""",
    "Slice beside Shape": """size = Shape<end = 1>(x)  last = Sub(size, at)  first = Sub(last, one)
        part = Slice(x, first, last)""",
}
HISTORY = """g (double[N,4] x) => (double[] y) {
    zero = Constant<value = int64 {0}>()
    n = Shape<end = 1>(x)
    trips = Squeeze(n)
    first = Gather(x, zero)
    start = SequenceConstruct(first)
    all = Loop(trips, "", start) <
    body = b (int64 i, bool go, seq(double[4]) old) => (bool on, seq(double[4]) new) {
        on = Identity(go)
        last = SequenceAt(old, i)
        row = Gather(x, i)
        sum = Add(last, row)
        next = Sin(sum)
        grown = SequenceInsert(old, next)
        oldest = SequenceAt(old, zero)
        product = Mul(oldest, next)
        new = SequenceInsert(grown, product)
    }>
    y = SequenceAt(all, trips)
}"""


def reading(read):
    return f"""g (double[N,4] x) => (double y) {{
        n = Shape<end = 1>(x)
        trips = Squeeze(n)
        start = Constant<value = double {{0.5}}>()
        y = Loop(trips, "", start) <body = b (int64 i, bool go, double old) => (bool on, double new) {{
            on = Identity(go)
            one = Constant<value = int64[1] {{1}}>()
            at = Reshape(i, one)
            {read}
            total = ReduceSum<keepdims = 0>(part)
            sum = Add(old, total)
            new = Sin(sum)
        }}>
    }}"""


@pytest.mark.parametrize("text", [*map(reading, LOOPS.values()), HISTORY], ids=[*LOOPS, "carried sequence"])
def test_the_work_of_a_loop_grows_as_its_trips_do(text):
    assert gradcheck(text, dims={"N": 5}, order=2)
    evaluator, totals = Evaluator(differentiate(text, loss="y")), []
    for trips in (20, 80):
        evaluator.run({"x": np.ones((trips, 4))}, observer=(work := Work()))
        totals.append(work.total)
    assert totals[1] < 4.2 * totals[0]


SPELT_OUT = """<opset_import: ["" : 11]>
g (float[4,64,64] x, float[64] scale, float[64] bias) => (float[4,64,64] y) {
    two = Constant<value = float {2}>()  small = Constant<value = float {0.01}>()
    one = Constant<value = float {1}>()
    root = Constant<value = float {1.4142135}>()  half = Constant<value = float {0.5}>()
    mean = ReduceMean<axes = [-1]>(x)  centred = Sub(x, mean)  squares = Pow(centred, two)
    variance = ReduceMean<axes = [-1]>(squares)  sum = Add(variance, small)  deviation = Sqrt(sum)
    normal = Div(centred, deviation)  scaled = Mul(normal, scale)  h = Add(scaled, bias)
    t = Div(h, root)  e = Erf(t)  p = Add(e, one)  twice = Mul(h, p)  y = Mul(twice, half)
}"""


@pytest.mark.parametrize(
    ("text", "wrt", "inner"),
    [
        (SPELT_OUT, ["x", "scale", "bias"], set()),
        (SPELT_OUT, ["x", "normal"], {"deviation"}),
        (SPELT_OUT.replace("y = Mul(twice, half)", "z = Mul(twice, half)  y = Add(z, e)"), ["x"], {"p"}),
        (
            SPELT_OUT.replace("{1.4142135}", "{1.5}").replace("[-1]>(squares", "[1]>(squares"),
            ["x"],
            {"p", "deviation"},
        ),
    ],
    ids=["whole", "an inner value is wanted", "an inner value is read", "other layers"],
)
def test_a_layer_that_is_spelt_out_is_differentiated_whole_only_if_it_is_one(text, wrt, inner):
    assert gradcheck(text, wrt=wrt)
    nodes = list(differentiate(text, wrt).graph.node)
    backward = nodes[[node.output[0] for node in nodes].index("y") + 1 :]
    assert {"p", "deviation"}.intersection(name for node in backward for name in node.input) == inner
