"""An engine that speaks protocol 1. It appends each request and its answer to the file that it is given."""

import json
import sys
from base64 import b64decode, b64encode

import numpy as np
import onnx

# Sin's sign is wrong.
OPERATORS = {"Exp": (np.exp, np.exp), "Sin": (np.sin, lambda x: -np.cos(x))}


def array(tensor):
    return np.frombuffer(b64decode(tensor["data"]), tensor["dtype"]).reshape(tensor["shape"])


def tensor(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": b64encode(array.tobytes()).decode()}


def answer(request, op):
    if request["kind"] == "start":
        return {"name": "program", "version": "1.0", "modes": ["native", "forward"]}
    if op not in OPERATORS:
        return {"error": "no kernel for Tan"} if op == "Tan" else {"unsupported": f"no {op}"}
    y, slope = (function(array(request["inputs"]["x"])) for function in OPERATORS[op])
    if request["kind"] == "jvp":
        derivatives = {"tangents": {"y": tensor(slope * array(request["tangents"]["x"]))}}
    else:
        derivatives = {"gradients": {"x": tensor(slope * array(request["cotangents"]["y"]))}}
    return {"outputs": {"y": tensor(y)}, **derivatives}


op = None
for line in sys.stdin:
    request = json.loads(line)
    if "model" in request:
        op = onnx.load_from_string(b64decode(request["model"])).graph.node[0].op_type
    reply = {"id": request["id"], **answer(request, op)}
    with open(sys.argv[1], "a") as log:
        print(json.dumps({"request": request, "answer": reply}), file=log)
    print(json.dumps(reply), flush=True)
