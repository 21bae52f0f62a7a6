"""An engine that earns each kind of result, and a failure with a condition."""

import numpy as np


class Engine:
    version = "1.0"

    def vjp(self, model, inputs, cotangents, wrt):
        node, x = model.graph.node[0], inputs["x"]
        op = node.op_type
        if op == "Cos":
            raise NotImplementedError("no Cos")
        if op == "Tan":
            raise RuntimeError("no kernel for Tan")
        if op == "LeakyRelu":
            alpha = node.attribute[0].f if node.attribute else 0.01
            y = np.where(x < 0, x * alpha, x)
            return {"y": y}, {"x": np.where(x < 0, cotangents["y"] * 0.01, cotangents["y"])}
        slopes = {"Exp": np.exp(x), "Sin": -np.cos(x), "Sinh": x * np.nan}
        return {"y": getattr(np, op.lower())(x)}, {"x": cotangents["y"] * slopes[op]}
