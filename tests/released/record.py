"""Record what a release offers and writes, for the tests beside this file.

    python record.py FOLDER

Run it with the release installed. FOLDER starts with `toy.py` and `cases/`, and is never recorded again.
"""

import inspect
import json
import os
import subprocess
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import onnx
import typer

from gradcheck import Trainer, cli, training_model
from gradcheck.backends import BUILTINS
from gradcheck.catalog import case_from_model, write_cases
from gradcheck.graph import load_model
from gradcheck.strategies import families
from gradcheck.suite.selection import bundled_entries

PACKAGES = ["", ".autodiff", ".backends", ".catalog", ".graph", ".strategies", ".training"]
DOCUMENTED = {
    "gradcheck": """gradcheck differentiate lower rule forward training_model check_partition Result Trainer
        Trainer.step Trainer.check Trainer.state Trainer.checkpoint Trainer.save Trainer.export""",
    "gradcheck.backends": "open_backend Engine.vjp Engine.run Engine.prepare Session.run",
    "gradcheck.catalog.strategies.draft": "recipe Draft.node Draft.floats Draft.shape Draft.maybe",
    "gradcheck.graph": "load_model",
    "gradcheck.result": "Mismatch",
    "gradcheck.rules": """Op.input Op.cotangent_of Op.attr Op.wants Op.require_output Op.through
        Builder.multi Builder.dim Builder.dims Builder.size Builder.shape Builder.collapse_sum_like
        Builder.collapse_sum_to Builder.sum Builder.reshape Builder.reshape_like Builder.expand_like
        Builder.move_axis Builder.cast Builder.widen Builder.zeros_like Builder.branch Builder.loop
        Builder.scan""",
    "gradcheck.strategies": "cases families instantiate write_cases",
    "gradcheck.training": "LocalGroup LocalGroup.reduce MpiGroup MpiGroup.reduce",
}
NETWORK = """
g (float[N,3] x) => (float[N,2] y) <float[3,2] w = {1, -2, 0.5, 3, -1, 0.25}, float[2] b = {0, 1}> {
  h = MatMul(x, w)  a = Tanh(h)  y = Add(a, b)
}"""


def record_ids():
    """A line stands for each of its names in each of its dtypes and poses."""
    groups = defaultdict(list)
    for entry in bundled_entries():
        groups[entry.op, " ".join(entry.dtypes), " ".join(entry.poses())].append(entry.name)
    lines = [" | ".join([*key, " ".join(names)]) for key, names in sorted(groups.items())]
    Path("ids.txt").write_text("\n".join(lines) + "\n")


def parameters(name):
    return [
        [it.name, it.kind.name, *([] if it.default is it.empty else [repr(it.default)])]
        for it in inspect.signature(resolve_name(name)).parameters.values()
    ]


def record_interface():
    names = {f"gradcheck{it}": import_module(f"gradcheck{it}").__all__ for it in PACKAGES}
    names["gradcheck.errors"] = [it for it in dir(import_module("gradcheck.errors")) if it.endswith("Error")]
    documented = [f"{module}:{name}" for module, words in DOCUMENTED.items() for name in words.split()]
    commands = typer.main.get_command(cli._application([])).commands
    sections = {
        "names": names,
        "signatures": {name: parameters(name) for name in documented},
        "commands": {
            name: [
                [it.opts, it.param_type_name, it.required, it.multiple, getattr(it, "is_flag", False)]
                for it in command.params
            ]
            for name, command in commands.items()
        },
        "choices": {"backends": list(BUILTINS), "families": list(families())},
    }
    parts = [
        f'"{title}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(it)}' for key, it in rows.items()) + "\n}"
        for title, rows in sections.items()
    ]
    Path("interface.json").write_text("{" + ",\n".join(parts) + "}\n")


def command(words, status=0):
    done = subprocess.run([sys.executable, "-m", "gradcheck", *words.split()])
    assert done.returncode == status, words


def record_suite():
    command("init toy.gradcheck.toml --backend toy:Engine --cases cases --dtype float32 --jobs 1")
    command("run --backend toy:Engine --cases cases --dtype float32 --jobs 1 --json report.json", status=1)
    chosen = "--include Gemm/transB/float32/weights --include Training/mlp-sgd/float32"
    for mode in ("lowered", "native"):
        command(f"export {mode} --mode {mode} --jobs 1 {chosen}")


def record_models():
    rng = np.random.default_rng(0)
    model = load_model(NETWORK)
    batch = {"x": rng.normal(size=(4, 3)).astype("float32"), "target": np.array([0, 1, 1, 0])}
    Path("saved").mkdir()
    inputs = {"literal": batch["x"], "side-file": rng.normal(size=(86, 3)).astype("float32")}
    cases = [case_from_model(model, {"x": x}, ["x", "w"], op="Net", name=name) for name, x in inputs.items()]
    write_cases("saved/network.toml", cases)
    onnx.save(training_model(model, learning_rate=0.1), "training.onnx")
    trainer = Trainer("training.onnx")
    losses = [trainer.step(batch) for _ in range(2)]
    trainer.save("checkpoint.onnx")
    losses += [trainer.step(batch) for _ in range(2)]
    np.savez("batch.npz", **batch)
    np.savez("trained.npz", losses=losses, **trainer.state())


if __name__ == "__main__":
    os.chdir(sys.argv[1])
    record_ids()
    record_interface()
    record_suite()
    record_models()
