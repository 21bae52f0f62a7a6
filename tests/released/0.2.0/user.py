"""A program that uses what this release's manual adds to the objects that it hands out."""

import numpy as np

import gradcheck
from gradcheck.backends.graphs import run_on_precise


def has(thing, names):
    assert [name for name in names.split() if name not in dir(thing)] == [], thing


@gradcheck.rule("Ramp", domain="com.example")
def wrong_ramp(b, op):
    return -op.cotangent


@gradcheck.forward(
    "Ramp",
    domain="com.example",
    branches=lambda x: x > 0,
    singular=lambda x: x == 99,
    disputed=lambda x: "some clip it" if (x > 9).any() else None,
    random=False,
    unordered=False,
    absolute=True,
    chained=False,
)
def ramp(x):
    return np.maximum(x, 0)


HEADER = '<opset_import: ["" : 18, "com.example" : 1]>'
model = HEADER + "g (double[2] x) => (double[2] y) { h = com.example.Ramp(x)  y = Sin(h) }"
result = gradcheck.gradcheck(model, {"x": [1.0, 2.0]}, backend="precise", raise_exception=False)
assert (result.status, result.tensor, result.in_output, result.order) == ("fail", "x", False, 1)
assert (result.blame.operator, result.blame.output, result.blame.emitted) == ("com.example.Ramp", "h", False)
has(result, "unjudged_tensors disputed")


class GraphBuilder:
    def vjp(self, model, inputs, cotangents, wrt):
        graph = gradcheck.differentiate(model, wrt, list(cotangents))
        feeds = inputs | {f"{y}_grad": cotangent for y, cotangent in cotangents.items()}
        found = run_on_precise(graph, feeds, source=model)
        return {y.name: found[y.name] for y in model.graph.output}, {x: found[f"{x}_grad"] for x in wrt}


assert gradcheck.gradcheck("g (float[2] x) => (float[2] y) { y = Sin(x) }", backend=GraphBuilder())

has(gradcheck.Trainer("training.onnx"), "weights")
