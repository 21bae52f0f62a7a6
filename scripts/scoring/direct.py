"""Call an engine in this plain process, with no worker and no judge: `direct.py BACKEND JOB...`.

A job is a folder. This runs in the engine's own interpreter, so it needs only numpy and onnx.
It stops at a crash, and the job that has `started` but no answer is the one that crashed.
"""

import json
import signal
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx

sys.path[0] = str(Path(__file__).parents[2])

from gradcheck.backends.builtin import BUILTINS  # noqa: E402
from gradcheck.protos import output_names  # noqa: E402


def call(backend: object, job: Path) -> dict[str, np.ndarray]:
    model, request = onnx.load(job / "model.onnx"), json.loads((job / "request.json").read_text())
    arrays = np.load(job / "arrays.npz")
    inputs = {name: arrays[f"input:{name}"] for name in request["inputs"]}
    signal.alarm(request["timeout"])
    if "wrt" not in request:
        results = backend.prepare(model).run(list(inputs.values()))
        return {f"value:{y}": value for y, value in zip(output_names(model), results, strict=False)}
    cotangents = {name: arrays[f"cotangent:{name}"] for name in request["of"]}
    found = {}
    names = {"value": output_names(model), "gradient": request["wrt"]}
    for kind, values in zip(names, backend.vjp(model, inputs, cotangents, request["wrt"]), strict=True):
        pairs = values.items() if isinstance(values, dict) else zip(names[kind], values, strict=False)
        found |= {f"{kind}:{name}": value for name, value in pairs}
    return found


def main(name: str, *jobs: str) -> None:
    module, _, attribute = BUILTINS[name].adapter.partition(":")
    backend = getattr(import_module(f"gradcheck.backends.adapters.{module}"), attribute)()
    for job in map(Path, jobs):
        (job / "started").touch()
        try:
            results = call(backend, job)
        except Exception as error:
            (job / "raised").write_text(repr(error))
        else:
            tensors = {key: x for key, x in results.items() if isinstance(x, np.ndarray | np.generic)}
            np.savez(job / "answer.npz", **tensors)
        signal.alarm(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
