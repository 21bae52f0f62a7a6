"""A command for Exp, Sin and Sinh in every mode, which shares no code with gradcheck.

Its argument says how it goes wrong on Sin.
"""

import base64
import json
import os
import sys
import time

import numpy as np
import onnx

FUNCTIONS = {"Exp": (np.exp, np.exp), "Sin": (np.sin, np.cos), "Sinh": (np.sinh, np.cosh)}
FAULT = sys.argv[1] if len(sys.argv) > 1 else ""


def array(tensor):
    return np.frombuffer(base64.b64decode(tensor["data"]), tensor["dtype"]).reshape(tensor["shape"])


def tensor(x):
    return {"dtype": x.dtype.name, "shape": list(x.shape), "data": base64.b64encode(x.tobytes()).decode()}


def misbehave(answer):
    y = answer["outputs"]["y"]
    print("working on Sin", file=sys.stderr, flush=True)
    match FAULT:
        case "crash":
            os.abort()
        case "hang":
            time.sleep(600)
        case "flood":
            while True:
                sys.stdout.write("x" * 10_000)
        case "endless-answer":
            while True:
                sys.stdout.write('{"outputs": "' + "x" * 10_000)
        case "noisy-log":
            sys.stderr.write("noise\n" * 1_000_000)
        case "stray":
            print("loading kernels...")
        case "half":
            sys.exit(print(json.dumps(answer)[:30], end=""))
        case "pretty":
            print(json.dumps(answer, indent=1))
        case "no-key":
            answer["grads"] = answer.pop("gradients")
        case "dtype":
            y["dtype"] = "float"
        case "short":
            y["shape"] = [4]
        case "numbers":
            y["data"] = [1, 2, 3]
        case "id":
            answer["id"] = 0
        case "long-error":
            return {"error": "x" * 10**7 + " and ends"}
        case "long-shape":
            y["shape"] = [1] * 10**6
        case "error" | "unsupported":
            return {FAULT: "no Sin today"}
    return answer


for line in sys.stdin:
    request = json.loads(line)
    if request["kind"] == "start":
        answer = {"name": "toy", "version": "1.0", "modes": ["native", "forward", "later"], "attached": [1]}
    else:
        if "model" in request:
            op = onnx.load_from_string(base64.b64decode(request["model"])).graph.node[0].op_type
        function, slope = FUNCTIONS[op]
        x = array(request["inputs"]["x"])
        scale = slope(x) * (-1 if (op, FAULT) == ("Sin", "sign") else 1)
        answer = {"outputs": {"y": tensor(function(x))}}
        if request["kind"] == "vjp":
            answer["gradients"] = {"x": tensor(array(request["cotangents"]["y"]) * scale)}
        else:
            answer["tangents"] = {"y": tensor(array(request["tangents"]["x"]) * scale)}
        answer = misbehave(answer) if op == "Sin" else answer
    print(json.dumps(answer), *[json.dumps(answer)] * (FAULT == "twice" and "outputs" in answer), sep="\n")
    sys.stdout.flush()
