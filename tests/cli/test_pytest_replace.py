"""`pytest --gradcheck-replace`, on a project that knows nothing of gradcheck."""

import subprocess
import sys

import pytest

CONFTEST = """
import os, sys

assert not {"torch", "jax", "numpy"} & sys.modules.keys()  # It can still configure them.
os.environ["JAX_ENABLE_X64"] = "1"
"""
WITH_TORCH = """
import pytest, torch
from torch.autograd import gradgradcheck
from torch.autograd.gradcheck import GradcheckError, gradcheck

x = torch.tensor([0.1, 0.7], dtype=torch.float64, requires_grad=True)

def off_by(factor, scale=1):
    return lambda x: scale * (factor * x.exp() + (1 - factor) * x.exp().detach())

def test_right():
    assert torch.autograd.gradcheck(torch.sin, (x,)) and gradgradcheck(torch.sin, (x,))

def test_under_the_default_atol():
    assert gradcheck(off_by(2, 1e-7), (x,))

def test_imprecise():
    assert gradgradcheck(lambda x: x * off_by(1 + 1e-6)(x), (x,))

def test_expected_to_raise():
    with pytest.raises(GradcheckError):
        gradcheck(off_by(2), (x,))
"""
WITH_JAX = """
def test_jax():
    import jax.test_util

    assert jax.config.jax_enable_x64
    jax.test_util.check_grads(jax.numpy.sin, (0.5,), 1)
"""


def run(folder, *flags):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-W",
        "error::UserWarning",
        "-p",
        "no:cacheprovider",
        *flags,
    ]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("flags", [[], ["-n", "1"]])
def test_both_checkers_are_replaced_and_summed_up(tmp_path, flags):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    for name, text in {"conftest": CONFTEST, "test_torch": WITH_TORCH, "test_jax": WITH_JAX}.items():
        (tmp_path / f"{name}.py").write_text(text)
    output = run(tmp_path, "--gradcheck-replace", *flags).stdout
    assert "1 failed, 4 passed" in output, output
    summary = output.partition("= gradcheck =")[2]
    left, wrong = summary.split("Found wrong:")
    assert "test_torch.py::test_imprecise: the gradient is imprecise" in left
    assert "test_torch.py::test_under_the_default_atol: fail (wrong-value): gradient of x[" in wrong
    assert "6 calls: 3 confirmed, 2 found wrong, 1 left to the old checker" in wrong


def test_a_checker_that_was_imported_earlier_is_replaced_and_put_back():
    torch = pytest.importorskip("torch")
    from gradcheck.stand_in import replacing

    original, heard = torch.autograd.gradcheck, []
    with replacing(lambda outcome, why: heard.append(outcome)):
        assert torch.autograd.gradcheck(torch.relu, torch.zeros(2, requires_grad=True))
    assert heard == ["confirmed"] and torch.autograd.gradcheck is original


def test_a_suite_that_calls_neither_is_told_so(tmp_path):
    (tmp_path / "test_nothing.py").write_text("def test_sum():\n    assert 1 + 1 == 2\n")
    done = run(tmp_path, "--gradcheck-replace")
    assert done.returncode == 0 and "No test called" in done.stdout
