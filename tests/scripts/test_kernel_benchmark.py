"""A real 16-bit kernel passes against its reference, and fails with each planted fault."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "kernel_benchmark.py"


def test_cross_entropy_in_pallas():
    pytest.importorskip("jax")
    options = "--only", "cross-entropy", "--dtype", "bfloat16", "--seeds", "1"
    done = subprocess.run([sys.executable, SCRIPT, "pallas", *options], capture_output=True, text=True)
    assert "| 1 pass | 1 fail | 1 fail | 1 fail |" in done.stdout, done.stdout + done.stderr
