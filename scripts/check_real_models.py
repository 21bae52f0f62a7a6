"""`gradcheck(model, weights=True)` on real networks: as they are, and with a 1 % fault in one node.

Usage: python scripts/check_real_models.py [MODEL]...     (needs torch and huggingface_hub)
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import onnx
from onnx import helper
from real_models import MODELS

from gradcheck import gradcheck
from gradcheck.backends import open_backend


class Planted:
    """Our gradients on onnxruntime, but 1 % too large behind one node."""

    def __init__(self, name: str) -> None:
        self.target, self.engine = name, open_backend("onnxruntime")

    def vjp(self, model, inputs, cotangents, wrt):
        position = next((i for i, node in enumerate(model.graph.node) if self.target in node.output), None)
        if position is None:
            return self.engine.vjp(model, inputs, cotangents, wrt)
        # y + (y - y0) / 100 has the value of y and 1.01 times its slope, where y0 is a frozen copy of y.
        faulty = onnx.ModelProto()
        faulty.CopyFrom(model)
        faulty.graph.output.add(name=self.target)
        frozen = self.engine.run(faulty, inputs)[self.target]
        del faulty.graph.output[-1]
        faulty.graph.node[position].output[0] = "planted"
        constants = {"frozen": frozen, "percent": frozen.dtype.type(0.01).reshape(())}
        nodes = [
            *(
                helper.make_node("Constant", [], [k], value=onnx.numpy_helper.from_array(x))
                for k, x in constants.items()
            ),
            helper.make_node("Sub", ["planted", "frozen"], ["change"]),
            helper.make_node("Mul", ["change", "percent"], ["fault"]),
            helper.make_node("Add", ["planted", "fault"], [self.target]),
        ]
        for node in reversed(nodes):
            faulty.graph.node.insert(position + 1, node)
        return self.engine.vjp(faulty, inputs, cotangents, wrt)


def measure(name: str, planted: bool) -> tuple[str, bool]:
    model = MODELS[name]()
    dense = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul")]
    node = dense[len(dense) // 2]
    backend = Planted(node.output[0]) if planted else "onnxruntime"
    start = time.process_time()
    result = gradcheck(model, weights=True, backend=backend, raise_exception=False)
    seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(result, file=sys.stderr)
    label = node.name or node.output[0]
    good = (result.status, result.node) == (("fail", label) if planted else ("pass", None))
    verdict = f"{result.status}, at `{result.node}`" if result.node else result.status
    return (
        f"| {name} | {f'`{label}`' if planted else 'none'} | {verdict} | {seconds:.0f} | {peak:.1f} |",
        good,
    )


def main() -> int:
    print("| Model | Planted fault | Verdict | CPU seconds | Peak GB |\n|---|---|---|--:|--:|")
    everything = True
    for name in sys.argv[1:] or MODELS:
        for planted in (False, True):
            # A process for each, so that its peak memory is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                row, good = pool.submit(measure, name, planted).result()
            print(row, flush=True)
            everything &= good
    return int(not everything)


if __name__ == "__main__":
    raise SystemExit(main())
