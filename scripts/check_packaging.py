"""Install gradcheck as its users do, and use it from another folder.

    python scripts/check_packaging.py                          wheel, sdist and git, on this Python
    python scripts/check_packaging.py --python python3.12 --python python3.13
    python scripts/check_packaging.py --kind wheel --oldest    with the lower bounds of pyproject.toml

What is packaged is the last commit, not the work tree. The script needs git and the `build` package.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
KINDS = ("wheel", "sdist", "git")
# A shard deals whole cases in turn, so one in forty reaches most families in a few seconds.
SLICE = ["--quick", "--shard", "1/40"]
# Old releases of onnxruntime have defects of their own, but none in these. Cast brings in bfloat16, and
# Attention opsets and IR versions that they lack.
SOUND_IN_OLD_ONNXRUNTIME = ["--quick", "--op", "Gemm,Conv,Softmax,Gather,Cast,If,Attention"]

CONFIG = 'backend = "{}"\ninclude = ["Gemm/transB/*"]\ndtypes = ["float32"]\n'
WRONG_BACKEND = '''
from onnx import numpy_helper

version = "1.0"


def vjp(model, inputs, cotangents, wrt):
    """A dense layer whose weight gradient is the mean over the batch, where it should be the sum."""
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer} | inputs
    x, w, dy = values["x"], values["w"], cotangents["y"]
    assert (x.shape, w.shape) == ((5, 4), (3, 4))
    gradients = {"x": dy @ w, "w": dy.T @ x / len(x)}
    return {"y": x @ w.T}, {name: gradients[name] for name in wrt}
'''
FILES = {
    "dense.py": WRONG_BACKEND,
    "dense.toml": CONFIG.format("dense")
    + '[[expect]]\ncases = ["Gemm/*"]\nstatus = "fail"\nversions = "<2"\nwhy = "a mean for a sum"\n',
    "sin.onnxtxt": '<ir_version: 8, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Sin(x) }',
}


@dataclass(frozen=True)
class Use:
    """Arguments of `gradcheck`, with what it has to say and its exit status."""

    arguments: str
    says: str
    status: int = 0


# With --oldest, each dependency is either put to work by the suite and the plugin, or has its uses here.
USED_THROUGHOUT = {"ml_dtypes", "numpy", "onnx", "onnxruntime", "pytest"}
# It matches `versions`, draws a progress bar, and takes a case that passes out of the expectation.
UPDATE = Use("init dense.toml --update --jobs 1", "Wrote dense.toml")
USES = {
    "hypothesis": [Use("fuzz --backend precise --examples 20", "20 pass")],
    "msgspec": [UPDATE],
    "packaging": [UPDATE],
    "protobuf": [Use("grad sin.onnxtxt -o sin.json", "Wrote sin.json")],
    "rich": [UPDATE, Use("backends", "onnxruntime")],
    "tomlkit": [UPDATE],
    "typer": [Use("--help", "Exit status"), Use("grad sin.onnxtxt", "Missing option", status=2)],
}


def run(*command: object, folder: Path, status: int = 0, says: str = "", **variables: str) -> str:
    # Without cached bytecode, each command would compile numpy, onnx and the rest anew.
    unwanted = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"
    environment = {key: value for key, value in os.environ.items() if key not in unwanted} | variables
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode != status:
        sys.exit(f"{done.stdout}{done.stderr}\n{' '.join(words)}: status {done.returncode}, not {status}")
    if says not in done.stdout + done.stderr:
        sys.exit(f"{done.stdout}{done.stderr}\n{' '.join(words)} did not say {says!r}")
    return done.stdout


def build(clone: Path) -> dict[str, str]:
    """What to give pip for each kind. `build` makes the wheel from the sdist."""
    dist = clone.parent / "dist"
    run(sys.executable, "-m", "build", "--outdir", dist, clone, folder=clone.parent)
    return {
        "wheel": str(next(dist.glob("*.whl"))),
        "sdist": str(next(dist.glob("*.tar.gz"))),
        "git": f"git+{clone.as_uri()}",
    }


def lower_bounds(clone: Path) -> list[str]:
    """A pin for each dependency. One that has no lower bound, or that nothing here tries, is an error."""
    project = tomllib.loads((clone / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pins = []
    for requirement in project["dependencies"]:
        if not (bound := re.match(r"([\w.-]+)>=([\d.]+)", requirement)):
            sys.exit(f"the dependency {requirement!r} needs a lower bound, as in 'numpy>=1.26'")
        if bound[1] not in USES.keys() | USED_THROUGHOUT:
            sys.exit(f"nothing tries the oldest {bound[1]}: add a command to USES")
        pins.append(f"{bound[1]}=={bound[2]}")
    return pins


def check_files(clone: Path, programs: Path, project: Path) -> None:
    """Every committed file of the package and of the catalogue is installed, py.typed among them."""
    where = run(programs / "python", "-c", "import gradcheck; print(gradcheck.__file__)", folder=project)
    package = Path(where.strip()).parent
    if not package.resolve().is_relative_to(programs.parent.resolve()):
        sys.exit(f"gradcheck was imported from {package}, not from the new environment")
    committed = run("git", "ls-files", "gradcheck", "cases", folder=clone).splitlines()
    wanted = {"py.typed", *(name.removeprefix("gradcheck/") for name in committed)}
    if missing := sorted(name for name in wanted if not (package / name).is_file()):
        sys.exit(f"not installed: {', '.join(missing)}")


def check_suite(programs: Path, project: Path, *arguments: str) -> str:
    run(programs / "gradcheck", "run", *arguments, "--json", "r.json", "--html", "r.html", folder=project)
    report = json.loads((project / "r.json").read_text(encoding="utf-8"))
    passed = sum(result["status"] == "pass" for result in report["results"])
    return f"{passed} pass on {report['backend']['name']} {report['backend']['version']}"


def check_plugin(programs: Path, project: Path) -> None:
    """A config file of three lines passes onnxruntime and fails a wrong dense gradient."""
    for backend, status, sign in (("onnxruntime", 0, " passed"), ("dense", 1, "wrong-value")):
        (project / "my.gradcheck.toml").write_text(CONFIG.format(backend))
        run(programs / "pytest", folder=project, status=status, says=sign)


def check_uses(programs: Path, project: Path) -> None:
    """In colour, since rich draws progress bars only for a terminal."""
    for use in dict.fromkeys(use for uses in USES.values() for use in uses):
        command = programs / "gradcheck", *use.arguments.split()
        run(*command, folder=project, status=use.status, says=use.says, FORCE_COLOR="1")


def check(python: str, sources: dict[str, str], clone: Path, oldest: bool) -> None:
    with tempfile.TemporaryDirectory(prefix="gradcheck-") as scratch:
        project, environment = Path(scratch, "another project"), Path(scratch, "venv")
        project.mkdir()
        for name, text in FILES.items():
            (project / name).write_text(text)
        run(python, "-m", "venv", "--without-pip", environment, folder=Path.cwd())
        programs = environment / ("Scripts" if os.name == "nt" else "bin")
        pip = [sys.executable, "-m", "pip", "--python", environment]
        version = run(programs / "python", "--version", folder=project).strip()
        for kind, source in sources.items():
            run(
                *pip,
                "install",
                "--no-compile",
                source,
                *(lower_bounds(clone) if oldest else ()),
                folder=project,
            )
            check_files(clone, programs, project)
            if oldest:
                check_uses(programs, project)
                summary = check_suite(programs, project, "--quick", "--backend", "precise")
                summary += ", " + check_suite(programs, project, *SOUND_IN_OLD_ONNXRUNTIME)
            else:
                summary = check_suite(programs, project, *SLICE)
            check_plugin(programs, project)
            print(f"{version}, {kind}: {summary}; the plugin tells right from wrong", flush=True)
            run(*pip, "uninstall", "--yes", "gradcheck", folder=project)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--python", action="append", metavar="EXE", help="repeatable; default: this one")
    parser.add_argument("--kind", action="append", choices=KINDS, help="repeatable; default: all")
    parser.add_argument("--oldest", action="store_true", help="pin each dependency to its lower bound")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="gradcheck-") as scratch:
        clone = Path(scratch, "clone")
        run("git", "clone", "--quiet", ROOT, clone, folder=ROOT)
        sources = {kind: source for kind, source in build(clone).items() if kind in (options.kind or KINDS)}
        for python in options.python or [sys.executable]:
            check(python, sources, clone, options.oldest)


if __name__ == "__main__":
    main()
