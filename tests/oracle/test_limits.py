"""Tiny models that ask for too much are refused before the memory or the time is spent."""

import tracemalloc

import numpy as np
import pytest

from gradcheck.oracle import Evaluator, LimitError, program, values
from gradcheck.oracle.ops import control

# The two thin tensors hold 20,000 elements each, and their outer product 400 million.
PRELUDE = """
    huge = Constant<value_ints = [1000000000, 2]>()
    tall = Constant<value_ints = [20000, 1]>()  column = ConstantOfShape(tall)  row = Transpose(column)
    rows = Cast<to = 7>(column)  yes = Constant<value = bool {1}>()  zero = Constant<value_float = 0.0>()
"""
SINE = "<body = b(int64 j, bool go, v) => (on, w) { on = Identity(go) w = Sin(v) }>"


@pytest.fixture
def evaluate(parse):
    def run(nodes):
        return Evaluator(parse(f"g(float[2] x) => (y) {{ {PRELUDE} {nodes} }}")).run({"x": np.ones(2)})

    return run


@pytest.mark.parametrize(
    "nodes",
    [
        "y = ConstantOfShape(huge)",
        "y = Expand(x, huge)",
        "y = Tile(column, huge)",
        "y = Pad(x, huge)",
        'y = Resize(column, "", "", huge)',
        "y = RandomNormal<shape = [1000000000]>()",
        "end = Constant<value_float = 2e9>() one = Cos(zero) y = Range(zero, end, one)",
        "n = Constant<value_int = 20000>() y = OneHot(rows, n, x)",
        "y = Add(column, row)",
        "y = Max(column, row)",
        "y = Where(yes, column, row)",
        "y = MatMul(column, row)",
        "y = Gemm(column, row)",
        'y = Einsum<equation = "ik,kj->ij">(column, row)',
        "y = Gather(row, rows)",
        "y = GatherND(row, rows)",
        "s = Constant<value_ints = [100000000, 2]>() z = Expand(x, s) y = Concat<axis = 0>(z, z)",
        "s = Constant<value_ints = [1, 1, 2]>() z = Reshape(x, s) y = Conv<pads = [1000000000, 0]>(z, z)",
        "s = Constant<value_ints = [-1, 1, 1]>() w = Reshape(row, s) z = Transpose(w) y = Conv(z, w)",
        "s = Constant<value_ints = [-1, 1, 1]>() z = Reshape(row, s) w = Transpose<perm = [1, 0, 2]>(z)"
        " y = ConvTranspose(z, w)",
        f'n = Constant<value_int = 1000000000>() y = Loop(n, "", x) {SINE}',
        "z = Constant<value_ints = [1000000]>() tape = ConstantOfShape(z)"
        " y = Scan(tape) <num_scan_inputs = 1, body = b(v) => (w) { w = Sin(v) }>",
    ],
)
def test_too_much_is_refused_before_it_is_allocated(evaluate, nodes):
    tracemalloc.start()
    try:
        with pytest.raises(LimitError, match=r"cannot evaluate \w+ for 'y'.* beyond the limit"):
            evaluate(nodes)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_a_long_inner_axis_is_no_large_result(evaluate):
    assert evaluate("y = MatMul(row, column)")["y"].shape == (1, 1)


def test_nested_loops_share_one_limit_and_consecutive_loops_do_not(evaluate, monkeypatch):
    monkeypatch.setattr(control, "MAX_TRIPS", 50)
    trips = "n = Constant<value_int = 40>()"
    assert evaluate(f'{trips} z = Loop(n, "", x) {SINE} y = Loop(n, "", z) {SINE}')["y"].shape == (2,)
    inner = f'again = Identity(c) q = Loop(n, "", p) {SINE}'
    with pytest.raises(LimitError, match="limit of 50 trips"):
        evaluate(f'{trips} y = Loop(n, "", x) <body = a(int64 i, bool c, p) => (again, q) {{ {inner} }}>')


@pytest.mark.parametrize(
    "loop",
    [
        'y = Loop("", yes, x) <body = b(int64 i, bool c, v) => (c, w) { w = Concat<axis = 0>(v, v) }>',
        'y = Loop("", yes) <body = b(int64 i, bool c) => (c, w) { w = Sin(x) }>',
    ],
)
def test_a_loop_whose_results_keep_growing_is_stopped(evaluate, monkeypatch, loop):
    for module in (values, program, control):
        monkeypatch.setattr(module, "MAX_ELEMENTS", 1000)
    with pytest.raises(LimitError, match="limit of 1,000 elements"):
        evaluate(loop)
