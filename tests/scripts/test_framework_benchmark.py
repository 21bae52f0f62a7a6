"""A slice of the benchmarks on PyTorch and JAX, and each fault that they list, shown without gradcheck."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "framework_benchmark.py"


@pytest.mark.parametrize(("framework", "needs", "count"), [("torch", "expecttest", 20), ("jax", "jax", 5)])
def test_a_seeded_slice_has_no_false_alarm_and_no_miss(framework, needs, count):
    pytest.importorskip(framework), pytest.importorskip(needs)
    command = [sys.executable, SCRIPT, framework, "--slice", str(count), "--no-peer"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| float64 | times 1.01 | " in done.stdout and "| float64 | right | 0 |" not in done.stdout


def test_one_wrong_element_does_not_pass_in_a_block_whose_sum_agrees():
    pytest.importorskip("torch"), pytest.importorskip("expecttest")
    command = [sys.executable, SCRIPT, "torch", "--only", "nn.functional.cosine_embedding_loss", "--no-peer"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "| float32 | one element | 1 | 0 |" in done.stdout, done.stdout + done.stderr


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def slopes(torch, fn, x):
    """Of the sum of a function's result: by autograd, and by a step in each element."""
    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    (claimed,) = torch.autograd.grad(fn(x).sum(), x, materialize_grads=True)
    steps = torch.eye(len(x), dtype=x.dtype) / 64
    return claimed.tolist(), [64 * (fn(x + step) - fn(x)).sum().item() for step in steps]


def test_as_strided_scatter_differentiates_the_overwritten_elements(torch):
    claimed, true = slopes(torch, lambda x: x.as_strided_scatter(x.new_zeros(1), (1,), (1,)), [1, 2, 3])
    assert (claimed, true) == ([1, 0, 0], [0, 1, 1])


@pytest.mark.parametrize("used", [(1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)], ids=str)
def test_native_group_norm_is_wrong_unless_both_of_its_statistics_are_used(torch, used):
    def total(x):
        outputs = torch.native_group_norm(x.view(1, 1, 2), None, None, 1, 1, 2, 1, 1e-5)
        return sum(outputs[position].sum() for position in used)

    claimed, true = slopes(torch, total, [1, 3])
    assert (claimed == pytest.approx(true, abs=0.05)) == ({1, 2} <= set(used))


def test_matrix_exp_loses_digits_under_loss_scaling(torch):
    x = torch.tensor([[0.5, 1], [0, 0.25]], requires_grad=True)
    plain, scaled = (torch.autograd.grad(x.matrix_exp().sum() * scale, x)[0] / scale for scale in (1, 2**16))
    assert (scaled / plain - 1).abs().max() > 1e-3


def test_hardsigmoid_has_float32s_slope(torch):
    (claimed,), (true,) = slopes(torch, torch.nn.functional.hardsigmoid, [0])
    assert claimed == torch.tensor(1 / 6).item() and true == pytest.approx(1 / 6, rel=1e-12)


def test_normal_has_a_gradient_of_zero_by_convention(torch):
    claimed, true = slopes(
        torch, lambda x: torch.normal(x, 1, generator=torch.Generator().manual_seed(0)), [0]
    )
    assert claimed == [0] and true == pytest.approx([1])


def test_max_unpool_differentiates_a_value_that_it_overwrites(torch):
    def unpool(x):
        return torch.nn.functional.max_unpool1d(x.view(1, 1, 2), torch.tensor([[[1, 1]]]), 2, 1)

    assert slopes(torch, unpool, [1, 2]) == ([1, 1], [0, 1])


def test_spence_has_a_nan_gradient_in_reverse_mode_alone():
    jax, spence = pytest.importorskip("jax"), pytest.importorskip("jax.scipy.special").spence
    assert math.isnan(jax.grad(spence)(1.5))
    assert float(jax.jacfwd(spence)(1.5)) == pytest.approx(math.log(1.5) / (1 - 1.5), rel=1e-5)
