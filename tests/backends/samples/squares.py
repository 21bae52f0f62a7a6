"""Backends of every shape that the contract allows, for y = x * x."""

from types import SimpleNamespace


class Native:
    version = "1.2"

    def vjp(self, model, inputs, cotangents, wrt):
        x, dy = inputs["x"], cotangents["y"]
        dy *= 2 * x
        return {"y": x * x}, {"x": dy}


class Both(Native):
    def prepare(self, model):
        return SimpleNamespace(run=lambda inputs: [inputs[0] * inputs[0]])


class Broken:
    def __init__(self):
        raise OSError("no device")


nested = SimpleNamespace(instance=Native())
