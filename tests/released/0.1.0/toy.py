"""An engine that earns each kind of result."""

import numpy as np


class Engine:
    version = "1.0"

    def vjp(self, model, inputs, cotangents, wrt):
        op, x = model.graph.node[0].op_type, inputs["x"]
        if op == "Cos":
            raise NotImplementedError("no Cos")
        if op == "Tan":
            raise RuntimeError("no kernel for Tan")
        slopes = {"Exp": np.exp(x), "Sin": -np.cos(x), "Sinh": x * np.nan}
        return {"y": getattr(np, op.lower())(x)}, {"x": cotangents["y"] * slopes[op]}
