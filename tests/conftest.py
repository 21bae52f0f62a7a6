"""What all tests share: no telemetry, and small networks as PyTorch's exporters write them."""

import warnings
from pathlib import Path

import pytest

from gradcheck.backends.loading import switch_off_telemetry

switch_off_telemetry()  # The tests import engines themselves.

# What `--quick` leaves out: tests that start processes, compile, or work through large models or many cases.
SLOW = {
    Path(__file__).parent / name
    for name in (
        *("cli", "scripts", "graph/kernels", "test_docs.py", "test_damaged_input.py"),
        *(f"backends/test_{name}.py" for name in ("adapters", "frameworks", "isolation", "known_faults")),
        *(f"check/functions/test_{name}.py" for name in ("drop_ins", "jax", "principles", "reference")),
        *("autodiff/test_deployed.py", "backends/test_platforms.py", "catalog/test_derived.py"),
        *("check/test_examination.py", "check/test_inputs.py", "oracle/test_trust.py"),
        *("released/test_files.py", "report/test_html.py", "rules/test_cost.py", "rules/test_memory.py"),
        "training/test_architectures.py",
    )
}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow test files")


def pytest_ignore_collect(collection_path, config):
    return True if config.getoption("quick") and collection_path in SLOW else None


@pytest.fixture(scope="session")
def language_model():
    """A Llama in little: RMS norms, rotary tables, a causal mask, a gated layer and a tied embedding."""
    torch = pytest.importorskip("torch")
    nn = torch.nn

    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.rand(16) + 0.5)

        def forward(self, x):
            return self.weight * (x / torch.sqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.gate = Norm(), nn.Linear(16, 48, bias=False), nn.Linear(16, 16)

        def forward(self, x, cos, sin, mask):
            q, k, v = self.qkv(self.norm(x)).view(-1, 6, 3, 2, 8).permute(2, 0, 3, 1, 4).unbind()
            q, k = (heads * cos + torch.cat([-heads[..., 4:], heads[..., :4]], -1) * sin for heads in (q, k))
            seen = ((q @ k.transpose(2, 3)) * 0.35 + mask).softmax(-1) @ v
            return x + nn.functional.silu(self.gate(seen.transpose(1, 2).reshape(-1, 6, 16)))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Embedding(20, 16), nn.Linear(16, 20, bias=False)
            self.layers, self.head.weight = nn.ModuleList([Layer(), Layer()]), self.embed.weight
            angles = (torch.arange(9.0)[:, None] * 100 ** -torch.linspace(0, 1, 4)).repeat(1, 2)
            tables = {
                "cos": angles.cos(),
                "sin": angles.sin(),
                "mask": torch.full((9, 9), -torch.inf).triu(1),
            }
            for name, table in tables.items():
                self.register_buffer(name, table)

        def forward(self, ids):
            x = self.embed(ids)
            for layer in self.layers:
                x = layer(x, self.cos[:6], self.sin[:6], self.mask[:6, :6])
            return self.head(x)

    torch.manual_seed(0)
    return Model().eval(), torch.randint(20, (3, 6))


@pytest.fixture(scope="session")
def image_model():
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    first = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
    rest = [
        nn.Conv2d(8, 8, 3),
        nn.ReLU6(),
        nn.Flatten(),
        nn.Linear(128, 16),
        nn.LeakyReLU(),
        nn.Linear(16, 5),
    ]
    return nn.Sequential(first, *rest).eval(), torch.randn(8, 3, 12, 12)


@pytest.fixture
def exported(tmp_path):
    """Writes a module with the input `x` and the output `y`, and gives the path."""

    def export(module, example, dynamo=False):
        import torch

        if dynamo:
            pytest.importorskip("onnxscript")
        path = str(tmp_path / "exported.onnx")
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                module, (example,), path, dynamo=dynamo, input_names=["x"], output_names=["y"], verbose=False
            )
        return path

    return export
