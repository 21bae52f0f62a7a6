from functools import partial

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from gradcheck import forward, rule
from gradcheck.backends import open_backend
from gradcheck.oracle.registry import KERNELS
from gradcheck.rules import registry


class Skewed:
    """A native backend whose gradient through the node that computes `target` is off by a factor."""

    def __init__(self, target, factor, *, shows_interior=True, min_nodes=0):
        self.target, self.factor, self.shows_interior, self.min_nodes = (
            target,
            factor,
            shows_interior,
            min_nodes,
        )
        self.engine = open_backend("onnxruntime")

    def vjp(self, model, inputs, cotangents, wrt):
        computed = {name for node in model.graph.node for name in node.output}
        if not self.shows_interior and computed.intersection(wrt):
            raise NotImplementedError("no gradients of intermediate values")
        if self.target in computed and len(model.graph.node) >= self.min_nodes:
            model = self._skew(model, inputs)
        outputs, gradients = self.engine.vjp(model, inputs, cotangents, wrt)
        return (outputs if self.shows_interior else {y: outputs[y] for y in cotangents}), gradients

    def _skew(self, model, inputs):
        """y + (y - frozen y) * (factor - 1) has the value of y, and `factor` times its slope."""
        skewed = onnx.ModelProto()
        skewed.CopyFrom(model)
        skewed.graph.output.add(name=self.target)
        frozen = self.engine.run(skewed, inputs)[self.target]
        del skewed.graph.output[-1]
        position = next(i for i, node in enumerate(skewed.graph.node) if self.target in node.output)
        skewed.graph.node[position].output[0] = "plain"
        excess = numpy_helper.from_array(frozen.dtype.type(self.factor - 1).reshape(()))
        for node in (
            helper.make_node("Add", ["plain", "fault"], [self.target]),
            helper.make_node("Mul", ["change", "excess"], ["fault"]),
            helper.make_node("Sub", ["plain", "frozen"], ["change"]),
            helper.make_node("Constant", [], ["frozen"], value=numpy_helper.from_array(frozen)),
            helper.make_node("Constant", [], ["excess"], value=excess),
        ):
            skewed.graph.node.insert(position + 1, node)
        return skewed


class Tampered:
    """A native backend that hands our gradients on onnxruntime to `change(outputs, gradients)` first."""

    def __init__(self, change, backend="onnxruntime"):
        self.change, self.engine = change, open_backend(backend)

    def vjp(self, model, inputs, cotangents, wrt):
        outputs, gradients = self.engine.vjp(model, inputs, cotangents, wrt)
        self.change(outputs, gradients)
        return outputs, gradients


@pytest.fixture
def times():
    """Makes a backend whose gradients are all off by a factor."""

    def scale(factor, outputs, gradients):
        gradients.update({x: np.asarray(g * factor).astype(g.dtype) for x, g in gradients.items()})

    return lambda factor, backend="onnxruntime": Tampered(partial(scale, factor), backend)


@pytest.fixture
def register():
    """`rule` and `forward` for the domain `my`, undone after the test."""
    before = dict(KERNELS), dict(registry._RULES)
    yield partial(rule, domain="my"), partial(forward, domain="my")
    for table, entries in zip((KERNELS, registry._RULES), before, strict=True):
        table.clear()
        table.update(entries)


@pytest.fixture
def skewed():
    return Skewed


@pytest.fixture
def tampered():
    return Tampered
