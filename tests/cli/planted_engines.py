"""Engines that are right but for faults planted at known triggers."""

import os

import numpy as np
from onnx import helper

from gradcheck.backends import open_backend
from gradcheck.oracle import Evaluator
from gradcheck.protos import all_nodes, copy_of, output_names, required_inputs

PRECISE = open_backend("precise")


def attributes(node):
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class Five:
    version = "2.1"

    def vjp(self, model, inputs, cotangents, wrt):
        outputs, gradients = PRECISE.vjp(model, inputs, cotangents, wrt)
        wrong = False
        for node in all_nodes(model.graph):
            op, given = node.op_type, attributes(node)
            if op in ("Softmax", "Concat") and given.get("axis", 0) < 0:
                raise IndexError(f"{op} '{node.output[0]}': axis {given['axis']} is out of range")
            if op == "Pad" and given.get("mode") == b"reflect":
                os._exit(3)
            wrong |= op in ("Conv", "AveragePool") and max(given.get("strides", [1])) > 1
            wrong |= op == "Gemm" and bool(given.get("transB"))
            wrong |= op in ("Exp", "Tanh", "Sin") and max(np.size(x) for x in outputs.values()) > 64
        return outputs, {
            x: gradient * gradient.dtype.type(1.5) if wrong else gradient for x, gradient in gradients.items()
        }


class FedWeights:
    def vjp(self, model, inputs, cotangents, wrt):
        outputs, gradients = PRECISE.vjp(model, inputs, cotangents, wrt)
        if "w" in inputs and model.graph.node[0].op_type == "Conv":
            raise NotImplementedError("weights must be initializers")
        return outputs, {x: -gradient if "w" in inputs else gradient for x, gradient in gradients.items()}


class StoredWeights:
    def vjp(self, model, inputs, cotangents, wrt):
        outputs, gradients = PRECISE.vjp(model, inputs, cotangents, wrt)
        return outputs, {x: gradient if x in inputs else -gradient for x, gradient in gradients.items()}


class LongAxis:
    def vjp(self, model, inputs, cotangents, wrt):
        outputs, gradients = PRECISE.vjp(model, inputs, cotangents, wrt)
        return outputs, {
            x: -gradient if max(gradient.shape, default=0) > 20 else gradient
            for x, gradient in gradients.items()
        }


class Runtime:
    """It takes Cos, which is in the gradient graph of Sin, for Cosh."""

    def __init__(self, model=None):
        self.model = model

    def prepare(self, model):
        model = copy_of(model)
        for node in all_nodes(model.graph):
            node.op_type = "Cosh" if node.op_type == "Cos" else node.op_type
        return type(self)(model)

    def run(self, values):
        feeds = dict(zip(required_inputs(self.model), values, strict=True))
        results = Evaluator(self.model, rounded=True).run(feeds)
        return [results[name] for name in output_names(self.model)]
