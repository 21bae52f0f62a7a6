"""A program that uses the objects which this release's manual hands out without naming their classes."""

from pathlib import Path

import numpy as np
from hypothesis import find

import gradcheck
from gradcheck.backends import open_backend
from gradcheck.graph import load_model
from gradcheck.strategies import cases, instantiate


def has(thing, names):
    assert [name for name in names.split() if name not in dir(thing)] == [], thing


@gradcheck.rule("Cube", domain="com.example")
def cube(b, op):
    has(op, "inputs outputs output input cotangent cotangent_of attr attrs version")
    has(op, "wants require_output through")
    has(b, "multi dim dims size shape collapse_sum_like collapse_sum_to sum reshape reshape_like")
    has(b, "expand_like move_axis cast widen zeros_like branch loop scan")
    x = op.input(0)
    assert op.wants(0) and b.dim(x, 0) == b.size(x) == 2
    return b.collapse_sum_like(3 * b.Mul(op.cotangent_of(0), x**2), x)


@gradcheck.forward("Cube", domain="com.example")
def cube_forward(x):
    return x**3


HEADER = '<opset_import: ["" : 18, "com.example" : 1]>'
assert gradcheck.gradcheck(
    HEADER + "g (double[2] x) => (double[2] y) { y = com.example.Cube(x) }", backend="precise"
)

x, dy = np.ones((2, 2), np.float32)
result = gradcheck.gradcheck(np.sin, (x,), vjp=lambda g, x: -g * np.cos(x), raise_exception=False)
assert not result and (result.status, result.reason) == ("fail", "wrong-value")
has(result, "message judged unjudged node")
has(result.mismatch, "name index expected allowed actual pattern")

model = load_model("g (float[2] x) => (float[2] y) { y = Sin(x) }")
with open_backend("onnxruntime", "lowered") as engine:
    outputs, gradients = engine.vjp(model, {"x": x}, {"y": dy}, ["x"])
    assert np.allclose(gradients["x"], np.cos(x))
    for found in (outputs, engine.run(model, {"x": x}), engine.prepare(model).run({"x": x})):
        assert np.allclose(found["y"], np.sin(x))

has(gradcheck.Trainer(Path("training.onnx")), "inputs steps has_loss rank")

case = find(cases("Sin", dtypes=["float32"]), lambda case: True)
example = instantiate(case, case.dtypes[0])
assert case.wrt and example.inputs and example.model.graph.node and example.posed(case.poses()[0]).graph.node
