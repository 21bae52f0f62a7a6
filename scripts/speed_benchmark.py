"""Speed, each row beside its peer in the same run. Run it on an idle machine.

Usage: python scripts/speed_benchmark.py [checks|differentiate|training|suite|start|plugin]...
The peers need torch, onnx-ad and huggingface_hub. Every repetition starts from the model: nothing that
gradcheck computed is reused. A figure is the median wall time, or for `start` the least.
GRADCHECK_RELEASE_PYTHON names an interpreter that has the last release, which is the peer of `gradcheck run`.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from gradcheck import differentiate, gradcheck
from gradcheck.backends.loading import switch_off_telemetry

switch_off_telemetry()

Row = tuple[str, float, str, float | None]


def timed(*calls: Callable[[], object], repeats: int, pick: Callable = statistics.median) -> list[float]:
    """The seconds of each call. The calls take turns, so that a drifting machine favours none."""
    samples = [[] for _ in calls]
    for _ in range(repeats):
        for call, seconds in zip(calls, samples, strict=True):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
    return [pick(seconds) for seconds in samples]


def dense(rows: int, columns: int, depth: int) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 18]>
        dense (double[{rows}, {depth}] x, double[{columns}, {depth}] w) => (double[{rows}, {columns}] y) {{
            h = Gemm<transB = 1>(x, w)
            y = Tanh(h)
        }}""")
    rng = np.random.default_rng(0)
    return model, {"x": rng.normal(size=(rows, depth)), "w": rng.normal(size=(columns, depth)) / depth**0.5}


class OneElementOff:
    """The exact gradient of `dense`, but for one element that is 1 % too large."""

    def vjp(self, model, inputs, cotangents, wrt):
        y = np.tanh(inputs["x"] @ inputs["w"].T)
        back = cotangents["y"] * (1 - y * y)
        gradients = {"x": back @ inputs["w"], "w": back.T @ inputs["x"]}
        gradients["x"][7, 11] *= 1.01
        return {"y": y}, gradients


def check_row(shape: tuple[int, int, int], fast: bool) -> Row:
    import torch

    model, inputs = dense(*shape)
    tensors = tuple(torch.tensor(x, requires_grad=True) for x in inputs.values())
    caught = gradcheck(model, inputs, backend=OneElementOff(), raise_exception=False) if fast else None
    assert caught is None or caught.mismatch.index == (7, 11)
    ours, peer = timed(
        lambda: gradcheck(model, inputs),
        lambda: torch.autograd.gradcheck(lambda x, w: torch.tanh(x @ w.T), tensors, fast_mode=fast),
        repeats=7,
    )
    work = f"`gradcheck()` on Tanh(Gemm), float64, {sum(x.size for x in inputs.values()):,} elements"
    return work, ours, "`torch.autograd.gradcheck`" + (", `fast_mode`" if fast else ""), peer


def checks() -> Iterator[Row]:
    for shape in ((5, 3, 4), (16, 16, 32), (32, 32, 64)):
        yield check_row(shape, fast=False)
    yield check_row((512, 256, 1024), fast=True)


def leaves() -> Iterator[Row]:
    import torch

    def check(count: int, dtype: torch.dtype, factor: float) -> Callable[[], object]:
        tensors = {f"w{index}": torch.randn(4, 4, dtype=dtype) for index in range(count)}

        def loss(weights):
            first, *others = weights.values()
            return sum(w.sin().sum() for w in [factor * first + (1 - factor) * first.detach(), *others])

        def run() -> None:
            assert gradcheck(loss, (tensors,), raise_exception=False).status == (
                "pass" if factor == 1 else "fail"
            )

        return run

    for dtype, factor in ((torch.float64, 1), (torch.float32, 1), (torch.float32, 1.01)):
        many, few = timed(check(1000, dtype, factor), check(100, dtype, factor), repeats=3)
        work = f"`gradcheck()` on 1,000 leaves, {str(dtype).removeprefix('torch.')}"
        yield work + ("" if factor == 1 else ", one of them wrong"), many, "ten times 100 leaves", 10 * few


def chain(length: int) -> onnx.ModelProto:
    steps = (("Tanh", 1), ("Mul", 2), ("Sin", 1), ("Add", 2))
    nodes = [
        helper.make_node(op, [f"v{i}", "v0"][:arity], [f"v{i + 1}"])
        for i, (op, arity) in ((i, steps[i % len(steps)]) for i in range(length))
    ]
    x, y = (helper.make_tensor_value_info(f"v{i}", onnx.TensorProto.FLOAT, [4]) for i in (0, length))
    graph = helper.make_graph(nodes, "chain", [x], [y])
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])


def differentiation() -> Iterator[Row]:
    from onnx_ad import reverse

    short, long = chain(10_000), chain(100_000)
    ours, peer = timed(
        lambda: differentiate(short), lambda: reverse(short, ["v0"], ["v10000"], layout="onnx"), repeats=3
    )
    yield "`differentiate()`, chain of 10,000 nodes", ours, "onnx-ad", peer
    yield (
        "The same, 100,000 nodes",
        timed(lambda: differentiate(long), repeats=1)[0],
        "ten of 10,000",
        10 * ours,
    )


def training_rows(
    name: str, model: onnx.ModelProto, feeds: dict, eager: Callable[[], object]
) -> Iterator[Row]:
    import onnxruntime

    def session(model):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(model.SerializeToString(), options)

    forward, both = session(model), session(differentiate(model, wrt=[], weights=True))
    seeds = {
        f"{info.name}_grad": y
        for info, y in zip(forward.get_outputs(), forward.run(None, feeds), strict=True)
    }
    alone, ours, peer = timed(
        lambda: forward.run(None, feeds), lambda: both.run(None, feeds | seeds), eager, repeats=9
    )
    yield f"Forward and backward of {name}, on onnxruntime", ours, "its forward pass", alone
    yield "The same", ours, "PyTorch eager", peer


def training() -> Iterator[Row]:
    import torch
    from real_models import minilm, resnet18, torch_resnet18

    def step(network, x):
        y = network(x)
        torch.autograd.grad(y, list(network.parameters()), y.detach())

    # MiniLM's own sizes, in PyTorch's encoder layers.
    layer = torch.nn.TransformerEncoderLayer(384, 12, 1536, 0.0, "gelu", batch_first=True)
    stack = torch.nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    encoder = torch.nn.Sequential(torch.nn.Embedding(30522, 384), torch.nn.LayerNorm(384), stack)
    ids = np.random.default_rng(0).integers(30522, size=(8, 64))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    name = "all-MiniLM-L6-v2, batch 8×64"
    yield from training_rows(name, minilm(), feeds, lambda: step(encoder, torch.from_numpy(ids)))

    network, image = torch_resnet18(), torch.randn(8, 3, 224, 224)
    feeds = {"image": image.numpy()}
    yield from training_rows("ResNet-18, batch 8", resnet18(), feeds, lambda: step(network, image))


def python(*arguments: str, interpreter: str = sys.executable, **options: object) -> None:
    subprocess.run([interpreter, *arguments], check=True, capture_output=True, **options)


def suite() -> Iterator[Row]:
    release = os.environ.get("GRADCHECK_RELEASE_PYTHON")
    with tempfile.TemporaryDirectory() as folder:  # In a clone, either interpreter would import the clone.
        run = partial(python, "-m", "gradcheck", "run", cwd=folder)
        (ours,) = timed(run, repeats=1)
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**10
        peer = timed(partial(run, interpreter=release), repeats=1)[0] if release else None
        yield (
            f"`gradcheck run`, largest process {peak:.0f} MB",
            ours,
            "the last release" if peer else "",
            peer,
        )
        yield "`gradcheck run --quick`", timed(partial(run, "--quick"), repeats=1)[0], "", None


def start_up() -> Iterator[Row]:
    ours, peer = timed(
        lambda: python("-m", "gradcheck", "run", "--op", "Relu"),
        lambda: python("-c", "import onnx, onnxruntime"),
        repeats=7,
        pick=min,
    )
    yield "`gradcheck run --op Relu`", ours, "`import onnx, onnxruntime`", peer


def plugin() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_one.py").write_text("def test_one():\n    assert 1 + 1 == 2\n")
        ours, peer = timed(
            lambda: python("-m", "pytest", cwd=folder),
            lambda: python("-m", "pytest", "-p", "no:gradcheck", cwd=folder),
            repeats=25,
        )
    yield "pytest in a project that does not use the plugin", ours, "with the plugin blocked", peer


# The suite goes first: a child process starts out with its parent's peak memory.
GROUPS = {
    "suite": suite,
    "start": start_up,
    "plugin": plugin,
    "checks": checks,
    "leaves": leaves,
    "differentiate": differentiation,
    "training": training,
}


def spelt(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 2 else f"{1000 * seconds:,.{1 if seconds < 0.1 else 0}f} ms"


def main() -> None:
    print(f"{os.cpu_count()} cores\n\n| Work | gradcheck | Peer | Its time | Ratio |\n|---|--:|---|--:|--:|")
    for group in sys.argv[1:] or GROUPS:
        for work, ours, name, peer in GROUPS[group]():
            times = f"{spelt(peer)} | {ours / peer:.2f}" if peer else " | "
            print(f"| {work} | {spelt(ours)} | {name} | {times} |", flush=True)


if __name__ == "__main__":
    main()
