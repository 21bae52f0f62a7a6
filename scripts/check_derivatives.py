"""Judge `jvp`, `jacobian`, `hessian` and `loss=` over the bundled cases, on the ideal backend.

Usage: python scripts/check_derivatives.py [OP]...
Each case is taken in its symbolic pose, and in float64 where it has that type. All take 18 CPU-minutes.
"""

import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gradcheck import CutGradientWarning, Result, differentiate, hessian, jacobian, jvp
from gradcheck.backends import open_backend
from gradcheck.catalog import Case, bundled_cases, installed_opset, instantiate
from gradcheck.check import ModelSubject, Problem, examine
from gradcheck.protos import copy_of, output_names


class Derivatives:
    """Our derivatives as an engine's own, so that the judge can hold them against differences."""

    def __init__(self, runtime):
        self.runtime, self.last = runtime, (None, None)

    def jvp(self, model, inputs, tangents):
        if self.last[0] != model:
            self.last = model, self.runtime.prepare(jvp(model, list(tangents), suffix="'"))
        found = self.last[1].run(inputs | {f"{x}'": tangent for x, tangent in tangents.items()})
        outputs = output_names(model)
        return {y: found[y] for y in outputs}, {y: found[f"{y}'"] for y in outputs if f"{y}'" in found}

    def vjp(self, model, inputs, cotangents, wrt):
        found = self.runtime.run(jacobian(model, wrt, list(cotangents)), inputs)
        blocks = {x: [(g, found[f"{y}_jacobian_{x}"]) for y, g in cotangents.items()] for x in wrt}
        return {y: found[y] for y in output_names(model)}, {
            x: contracted(block) for x, block in blocks.items()
        }


def contracted(pairs):
    return np.asarray(
        sum(np.tensordot(g.astype(float), m.astype(float), g.ndim) for g, m in pairs), pairs[0][1].dtype
    )


class Hessians:
    """The second derivatives of a model's loss, as the gradients of its gradient graph."""

    def __init__(self, runtime, model):
        self.runtime, self.model = runtime, model

    def vjp(self, model, inputs, cotangents, wrt):
        found = self.runtime.run(hessian(self.model, wrt, "total_loss"), inputs)
        rows = {
            z: [(cotangents[f"{x}_grad"], found[f"total_loss_hessian_{x}_{z}"]) for x in wrt] for z in wrt
        }
        return self.runtime.run(model, inputs), {z: contracted(row) for z, row in rows.items()}


def with_loss(model, problem):
    """The model with one more output: the sines of its first, weighted by the problem's cotangent."""
    model, (y, weights) = copy_of(model), next(iter(problem.cotangents.items()))
    model.graph.initializer.append(numpy_helper.from_array(weights.astype(np.float64), "loss_weights"))
    # Sin takes no bfloat16 before opset 22.
    model.graph.node.append(helper.make_node("Cast", [y], ["widened"], to=TensorProto.DOUBLE))
    model.graph.node.append(helper.make_node("Sin", ["widened"], ["curved"]))
    model.graph.node.append(helper.make_node("Mul", ["curved", "loss_weights"], ["total_loss"]))
    model.graph.output.add(name="total_loss")
    return model


def verdicts(case: Case) -> dict[str, Result]:
    """For each kind of derivative that the case has. A point on a kink or an edge has no Hessian."""
    drawn = instantiate(case, "float64" if "float64" in case.dtypes else case.dtypes[0])
    problem = Problem(drawn.model, drawn.inputs, case.wrt, drawn.seed, may_be_empty=True)
    model, precise = (
        drawn.posed("symbolic" if "symbolic" in case.poses() else "static"),
        open_backend("precise"),
    )
    with warnings.catch_warnings(action="ignore", category=CutGradientWarning):
        found = {
            "jacobian": examine(
                ModelSubject(problem, open_backend(Derivatives(precise), "native"), model, locate=False)
            )
        }
        if problem.computed.intersection(case.wrt):  # The judge has no tangents for inner values.
            return found
        found["jvp"] = examine(
            ModelSubject(problem, open_backend(Derivatives(precise), "forward"), model, locate=False)
        )
        if not case.tags & {"kink", "edge"} and not problem.open_steps:
            summed = with_loss(model, problem)
            first = differentiate(summed, case.wrt, loss="total_loss")
            del first.graph.output[: -len(case.wrt)]
            second = Problem(first, problem.inputs, case.wrt, problem.seed, may_be_empty=True)
            found["hessian"] = examine(
                ModelSubject(second, open_backend(Hessians(precise, summed)), locate=False)
            )
    return found


def main() -> int:
    ops, counts = sys.argv[1:], Counter()
    cases = [
        case for case in bundled_cases() if case.opset <= installed_opset() and (not ops or case.op in ops)
    ]
    with ProcessPoolExecutor() as pool:
        for case, found in zip(cases, pool.map(verdicts, cases), strict=True):
            for kind, result in found.items():
                counts[kind, result.status] += 1
                if not result:
                    print(f"{case.op}/{case.name}, {kind}: {result}", flush=True)
    print(*(f"{kind}: {count:,} {status}" for (kind, status), count in sorted(counts.items())), sep="\n")
    return any(status not in ("pass", "inconclusive") for _, status in counts)


if __name__ == "__main__":
    sys.exit(main())
