"""Record what a release offers and writes, for the tests beside this file.

    python record.py FOLDER

Run it with a checkout of the release installed. FOLDER is never recorded again. It starts with:

    documented.txt    the names that the release's manual shows, by module
    user.py           a program for what the manual shows of objects whose classes it does not name
    toy.py            a backend, and `cases/` for it
    program.py        a backend that speaks the command protocol
"""

import inspect
import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import onnx
import typer

import gradcheck
from gradcheck import Trainer, cli, training_model
from gradcheck.backends import BUILTINS
from gradcheck.catalog import case_from_model, write_cases
from gradcheck.graph import load_model
from gradcheck.strategies import families
from gradcheck.suite.selection import all_bundled_cases

NETWORK = """
g (float[N,3] x) => (float[N,2] y) <float[3,2] w = {1, -2, 0.5, 3, -1, 0.25}, float[2] b = {0, 1}> {
  h = MatMul(x, w)  a = Tanh(h)  y = Add(a, b)
}"""


def record_ids():
    """A line stands for each of its names in each of its dtypes and poses."""
    groups = defaultdict(list)
    for case in all_bundled_cases():
        groups[case.op, " ".join(case.dtypes), " ".join(case.poses())].append(case.name)
    lines = [" | ".join([*key, " ".join(names)]) for key, names in sorted(groups.items())]
    Path("ids.txt").write_text("\n".join(lines) + "\n")


def words_of_manual():
    checkout = Path(gradcheck.__file__).parents[1]
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    return {word for page in pages for word in re.findall(r"\w+", page.read_text("utf-8"))}


def parameters(function, manual):
    """Without the keywords that the manual does not mention."""
    return [
        [
            name,
            parameter.kind.name,
            *([] if parameter.default is parameter.empty else [repr(parameter.default)]),
        ]
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind is not parameter.KEYWORD_ONLY or name in manual
    ]


def signatures():
    """Of the documented names that a user calls, which results and exceptions are not."""
    manual, found = words_of_manual(), {}
    for line in Path("documented.txt").read_text().splitlines():
        module, names = line.split(":")
        for name in names.split():
            assert set(name.split(".")) <= manual, f"the manual does not show {name}"
            if not name.endswith(("Result", "Error", "Warning")):
                found[f"{module}:{name}"] = parameters(resolve_name(f"{module}:{name}"), manual)
    return found


def record_interface():
    commands = typer.main.get_command(cli._application([])).commands
    sections = {
        "signatures": signatures(),
        "commands": {
            name: [
                [
                    parameter.opts,
                    parameter.param_type_name,
                    parameter.required,
                    parameter.multiple,
                    getattr(parameter, "is_flag", False),
                ]
                for parameter in command.params
            ]
            for name, command in commands.items()
        },
        "choices": {"backends": list(BUILTINS), "families": list(families())},
    }
    parts = [
        f'"{title}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(row)}' for key, row in rows.items()) + "\n}"
        for title, rows in sections.items()
    ]
    Path("interface.json").write_text("{" + ",\n".join(parts) + "}\n")


def command(words, status=0):
    done = subprocess.run([sys.executable, "-m", "gradcheck", *shlex.split(words)])
    assert done.returncode == status, words


def record_suite():
    command("init toy.gradcheck.toml --backend toy:Engine --cases cases --dtype float32 --jobs 1")
    command("run --backend toy:Engine --cases cases --dtype float32 --jobs 1 --json report.json", status=1)
    chosen = "--include Gemm/transB/float32/weights --include Training/mlp-sgd/float32"
    for mode in ("lowered", "native"):
        command(f"export {mode} --mode {mode} --jobs 1 {chosen}")
    command("export vjp --mode vjp --jobs 1 --include Gemm/transB/float32/weights")


def record_protocol():
    """`python` on the PATH needs numpy and onnx."""
    for mode in ("native", "forward"):
        flags = f"--mode {mode} --cases cases --dtype float32 --pose static --jobs 1 --reduce-seconds 0"
        command(f"run --command 'python program.py {mode}.jsonl' {flags} --json {mode}.json", status=1)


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
    record_protocol()
    record_models()
    subprocess.run([sys.executable, "user.py"], check=True)
