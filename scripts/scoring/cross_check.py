"""A second opinion on each failure, from another engine and without the worker or the judge.

A witness is an engine of other authorship that passes the case. The accused engine is then called again
in a plain process, and its numbers are held against the witness's by a plain comparison.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx

from gradcheck.autodiff import gradient_graph
from gradcheck.backends import Engine, open_backend
from gradcheck.check import Problem, examine
from gradcheck.errors import InputError
from gradcheck.graph import required_inputs
from gradcheck.suite import CaseCheck, Record, Task, check_for
from scoring.columns import TIMEOUT, Column

WITNESSES = ("onnxruntime-noopt", "reference")
LAST_RESORT = "precise"
"""Our rules on our forwards. They agree with our differences, but share their reading of the standard."""
AGREEMENT = 32
"""In units of the last place of a tensor's largest element: more than reordering these short sums costs."""

CONFIRMED, OURS_ONLY, NOT_REPEATED, NO_WITNESS = "confirmed", "ours-only", "not-repeated", "no-witness"

Arrays = dict[str, np.ndarray]


def cross_check(column: Column, failures: Sequence[tuple[Record, Task, str]]) -> dict[str, str]:
    """The outcome for each failure's id."""
    outcomes, jobs = {}, {}
    if not failures:
        return outcomes
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        names = [name for name in (*WITNESSES, LAST_RESORT) if not name.startswith(column.backend)]
        witnesses = [stack.enter_context(open_backend(n, isolated=True, timeout=TIMEOUT)) for n in names]
        for number, (record, task, pose) in enumerate(failures):
            outcomes[record.id] = NO_WITNESS
            check = check_for(task.entry, task.dtype, 0)
            if not isinstance(check, CaseCheck):
                continue
            problem, model = check.problem, check.model(pose)
            wrt = list(check.case.scored(pose, native=column.mode == "native"))
            if record.result.message.startswith("second order"):
                problem = problem.second_order(wrt)
                model, wrt = problem.model, problem.wrt
            for witness in witnesses:
                if examine(problem, witness, model=model, wrt=wrt, locate=False):
                    job = folder / str(number)
                    jobs[job] = record.id, witness.name, _pose(job, column, witness, problem, model, wrt)
                    break
        _call_directly(column, list(jobs))
        for job, (name, witness, expected) in jobs.items():
            if (job / "answer.npz").exists() and _agree(dict(np.load(job / "answer.npz")), expected):
                outcomes[name] = NOT_REPEATED
            else:
                outcomes[name] = OURS_ONLY if witness == LAST_RESORT else CONFIRMED
    return outcomes


def _pose(
    job: Path, column: Column, witness: Engine, problem: Problem, model: onnx.ModelProto, wrt: list[str]
) -> Arrays:
    """Write the job, and return the witness's answer to it."""
    feeds = {name: problem.inputs[name] for name in required_inputs(model)}
    request: dict[str, object] = {"timeout": TIMEOUT}
    arrays = {}
    if column.mode == "native":
        outputs, gradients = witness.vjp(model, feeds, problem.cotangents, wrt)
        expected = {f"value:{y}": outputs[y] for y in problem.of} | {
            f"gradient:{x}": gradients[x] for x in wrt
        }
        request |= {"wrt": wrt, "of": problem.of}
        arrays = {f"cotangent:{y}": value for y, value in problem.cotangents.items()}
    else:
        graph = gradient_graph(model, wrt, problem.of)
        model = graph.model
        feeds |= {graph.cotangents[y]: value for y, value in problem.cotangents.items()}
        results = witness.run(model, feeds)
        expected = {f"value:{y}": results[y] for y in (*problem.of, *graph.gradients.values())}
    job.mkdir()
    onnx.save(model, job / "model.onnx")
    np.savez(job / "arrays.npz", **arrays, **{f"input:{name}": value for name, value in feeds.items()})
    (job / "request.json").write_text(json.dumps(request | {"inputs": required_inputs(model)}))
    return {key: value for key, value in expected.items() if isinstance(value, np.ndarray)}


def _call_directly(column: Column, jobs: list[Path]) -> None:
    command = [column.python or sys.executable, str(Path(__file__).with_name("direct.py")), column.backend]
    while jobs:
        # A file, not a pipe: a crashed engine's children could hold a pipe open for ever.
        with (log := jobs[0] / "log").open("wb") as output:
            subprocess.run(
                [*command, *map(str, jobs)], stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        if not (jobs[0] / "started").exists():
            raise InputError(f"{column.backend} does not start: {log.read_text(errors='replace')}")
        jobs = [job for job in jobs if not (job / "started").exists()]


def _agree(actual: Arrays, expected: Arrays) -> bool:
    for key, wanted in expected.items():
        given = actual.get(key)
        if given is None or given.shape != wanted.shape or given.dtype != wanted.dtype:
            return False
        finite = np.isfinite(wanted)
        limit = AGREEMENT * np.finfo(wanted.dtype).eps * np.abs(wanted[finite]).max(initial=0)
        if not (np.abs(given[finite] - wanted[finite]) <= limit).all():
            return False
    return True
