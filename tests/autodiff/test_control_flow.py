"""What the bundled cases cannot pose: random draws, optional and sequence inputs, and cost."""

import numpy as np
import onnxruntime
import pytest

from gradcheck import differentiate, gradcheck
from gradcheck.errors import InputError
from gradcheck.graph import all_graphs

TRAINING = "<float ratio = {0.5}, bool on = {1}, int64 n = {3}>"
DROP = """y = Loop(n, "", x) <body = b (int64 i, bool c, h) => (d, k) {
    d = Identity(c)  k = Dropout(h, ratio, on) }>"""


def run(model, **feeds):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


@pytest.mark.parametrize(
    "body",
    [
        DROP,
        "y = If(on) <then_branch = a () => (p) { p = Dropout(x, ratio, on) },"
        " else_branch = b () => (q) { q = Neg(x) }>",
        "y = Scan(x) <num_scan_inputs = 1, body = b (h) => (k) { r = RandomUniformLike(h)  k = Mul(h, r) }>",
        f"y = If(on) <then_branch = a () => (p) {{ {DROP.replace('y = ', 'p = ', 1)} }},"
        " else_branch = e () => (q) { q = Neg(x) }>",
    ],
    ids=["Loop", "If", "Scan", "Loop-in-If"],
)
def test_the_way_back_uses_the_random_draws_of_the_way_forward(body):
    ones = np.ones((4, 50), np.float32)
    model = differentiate(f"g (float[4,50] x) => (float[4,50] y) {TRAINING} {{ {body} }}")
    found = run(model, x=ones, y_grad=ones)
    assert len(np.unique(found["y"])) > 1
    np.testing.assert_array_equal(found["x_grad"], found["y"])


def test_draws_that_cannot_be_kept_are_refused():
    body = f"z = If(on) <then_branch = a () => (y) {{ {DROP} }}, else_branch = e () => (q) {{ q = Neg(x) }}>"
    with pytest.raises(InputError, match="random operator"):
        differentiate(f"g (float[4] x) => (float[4] s) {TRAINING} {{ {body} s = Sin(z) }}")


def test_a_body_that_declares_a_fixed_shape_for_a_growing_value_is_not_believed():
    assert gradcheck(
        """g (double[2] x) => (double[] y) <int64 n = {3}> {
        y = Loop(n, "", x) <body = b (int64 i, bool c, double[N] h) => (bool d, double[] k) {
            d = Identity(c)  s = Sin(h)  k = Concat<axis = 0>(s, h) }> }""",
        backend="precise",
    )


def test_only_the_values_that_the_way_back_reads_are_recorded():
    model = differentiate("""g (float[3] x, float[5,3] rows) => (float[3] y) {
        y = Scan(x, rows) <num_scan_inputs = 1, body = b (h, row) => (k) { k = Add(h, row) }> }""")
    assert model.graph.node[0].output == ["y"]


def test_rows_gathered_in_a_loop_are_scattered_once_after_it():
    model = differentiate("""g (float[1000,3] x, int64 n) => (float[] y) {
        y = Loop(n, "") <body = b (int64 i, bool c) => (d, k) {
            d = Identity(c)  r = Gather(x, i)  k = Sin(r) }> }""")
    holders = [
        graph for graph in all_graphs(model.graph) for node in graph.node if node.op_type == "ScatterElements"
    ]
    assert holders == [model.graph]


@pytest.mark.parametrize("start", [None, np.array([3.0], np.float32)])
def test_a_loop_may_carry_an_optional(start):
    model = differentiate("""g (optional(float[1]) first, float[1] w) => (float[1] y) <int64 n = {2}> {
        last = Loop(n, "", first) <
            body = b (int64 i, bool c, optional(float[1]) h) => (bool d, optional(float[1]) k) {
            d = Identity(c)  has = OptionalHasElement(h)
            v = If(has) <then_branch = t () => (float[1] p) { p = OptionalGetElement(h) },
                         else_branch = e () => (float[1] q) { q = Identity(w) }>
            product = Mul(v, w)  k = Optional(product) }>
        y = OptionalGetElement(last) }""")
    found = run(model, first=start, w=np.array([2.0], np.float32), y_grad=np.ones(1, np.float32))
    assert found["w_grad"] == 12  # Both w^3 and 3 w^2 have this slope at 2.
    assert found["first_grad"] == (None if start is None else 4)
