"""What a worker does about the machine that it finds."""

import os
import select
import sys

import numpy as np
import pytest
from onnx import numpy_helper

from gradcheck.backends import open_backend
from gradcheck.backends.isolation import driver, process
from gradcheck.errors import BackendCrashError, BackendTimeoutError
from gradcheck.graph import load_model

NEG = "g (float[2] x) => (float[2] y) { y = Neg(x) }"
X = np.float32([1, 2])


@pytest.mark.parametrize("python", [None, sys.executable])
def test_without_fork_or_process_groups_a_crash_and_a_hang_cost_one_call(monkeypatch, samples, python):
    """The path that Windows takes."""
    for name in ("fork", "killpg", "sysconf"):
        monkeypatch.delattr(os, name)
    monkeypatch.delattr(select, "poll")

    def run(deed):
        return engine.run(load_model(NEG.replace("g ", f"{deed} ", 1)), {"x": X})["y"]

    with open_backend("unruly", isolated=True, python=python, timeout=3) as engine:
        with pytest.raises(BackendCrashError, match=r"(?s)SIGSEGV.*address zero"):
            run("segfault")
        with pytest.raises(BackendCrashError, match="exited with status 3"):
            run("soft_exit")
        with pytest.raises(BackendTimeoutError, match="entering the loop"):
            run("hang")
        assert run("flood").tolist() == [2, 4]
        worker = int(run("tell_pid"))
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


def test_the_memory_limit_follows_the_model_unless_it_is_set(monkeypatch):
    monkeypatch.delenv(process.MEMORY_VARIABLE, raising=False)
    default = process.memory_limit()
    assert process.memory_limit(2**20) == default
    assert process.memory_limit(default // 4) > 1.9 * default
    assert process.memory_limit(2**60) < 4.1 * default
    monkeypatch.setenv(process.MEMORY_VARIABLE, "100")
    assert process.memory_limit(2**30) == 100 * 2**20


def test_a_large_model_gets_a_new_worker_and_sessions_survive_it(monkeypatch):
    monkeypatch.setattr(driver, "_LARGE_MODEL_BYTES", 100)
    for module in (driver, process):
        monkeypatch.setattr(module, "memory_limit", lambda size=0: 2**32 + size)
    limits = []
    monkeypatch.setattr(driver, "start", lambda launch: limits.append(launch.memory) or process.start(launch))
    large = load_model(NEG)
    large.graph.initializer.append(numpy_helper.from_array(np.zeros(100, np.float32), "weights"))
    with open_backend("onnxruntime", isolated=True) as engine:
        session = engine.prepare(load_model(NEG))
        for results in (engine.run(large, {"x": X}), engine.run(large, {"x": X}), session.run({"x": X})):
            assert results["y"].tolist() == [-1, -2]
    assert limits == [2**32, 2**32 + 400]
