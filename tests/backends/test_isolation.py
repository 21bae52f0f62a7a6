import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from gradcheck.backends import open_backend
from gradcheck.backends.isolation import launcher, process
from gradcheck.backends.isolation.process import Launch, started_ahead
from gradcheck.backends.loading import switch_off_telemetry
from gradcheck.errors import (
    BackendCrashError,
    BackendError,
    BackendTimeoutError,
    InputError,
    UnsupportedError,
)

pytestmark = pytest.mark.usefixtures("samples")
X = {"x": np.array([1, 2], np.float32)}


def deed(name):
    header = '<ir_version: 8, opset_import: ["": 18]>'
    return onnx.parser.parse_model(f"{header} {name} (float[2] x) => (float[2] y) {{ y = Add(x, x) }}")


def assert_works(engine):
    assert engine.run(deed("behave"), X)["y"].tolist() == [2, 4]


def worker_pid(engine):
    return int(engine.run(deed("tell_pid"), X)["y"])


def running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def engine():
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parent / "samples")
        engine = open_backend("unruly", isolated=True, timeout=120)
    with engine:
        yield engine


@pytest.fixture
def family(tmp_path, monkeypatch):
    """Waits for a backend to spawn its children, and gives the process ids of them all."""
    if sys.platform != "linux":
        pytest.skip("only Linux lets a process keep hold of its daemons")
    path = tmp_path / "pids"
    monkeypatch.setenv("UNRULY_PIDS", str(path))

    def family():
        eventually(path.exists)
        return [int(pid) for pid in path.read_text().split()]

    return family


def test_one_worker_serves_many_calls(engine):
    assert (engine.name, engine.version, engine.mode) == ("unruly", "6.6.6", "lowered")
    assert worker_pid(engine) == worker_pid(engine) != os.getpid()


@pytest.mark.parametrize(
    ("name", "story"),
    [
        ("segfault", r"(?s)SIGSEGV.*about to touch address zero"),
        ("abort", r"(?s)SIGABRT.*assertion failed in kernel\.c.*in abort(?!.*Extension modules)"),
        ("hard_exit", "exited with status 0"),
        ("soft_exit", "exited with status 3"),
        ("kill_group", "SIGKILL"),
        ("close_descriptors", "closed its channel"),
    ],
)
def test_a_death_costs_one_call_and_is_explained(engine, name, story):
    with pytest.raises(BackendCrashError, match=story):
        engine.run(deed(name), X)
    assert_works(engine)


@pytest.mark.parametrize(
    ("name", "error", "text"),
    [
        ("fail", BackendError, r"KeyError: 'no such kernel' \(in unruly.fail, line \d+\)"),
        ("panic", BackendError, "panicked"),
        ("refuse", UnsupportedError, "not today"),
        ("skip", UnsupportedError, "not today"),
    ],
)
def test_an_exception_keeps_its_meaning_and_the_worker(engine, name, error, text):
    before = worker_pid(engine)
    with pytest.raises(error, match=text) as caught:
        engine.run(deed(name), X)
    assert caught.type is error
    assert worker_pid(engine) == before


@pytest.mark.parametrize("name", ["fork_and_return", "fork_and_fail_to_exec"])
def test_a_forked_child_never_answers_for_the_worker(engine, name):
    before = worker_pid(engine)
    assert engine.run(deed(name), {"x": np.float32([5, 6])})["y"].tolist() == [10, 12]
    assert_works(engine)
    assert worker_pid(engine) == before


def test_a_second_answer_costs_one_call_and_shifts_none(engine):
    assert engine.run(deed("answer_twice"), {"x": np.float32([5, 6])})["y"].tolist() == [10, 12]
    with pytest.raises(BackendCrashError, match="of another request"):
        assert_works(engine)
    assert_works(engine)


def test_a_call_that_the_caller_gives_up_costs_no_later_one(monkeypatch):
    """As when a test's time limit raises from a signal handler."""
    monkeypatch.setenv("UNRULY_CALLER", str(os.getpid()))
    previous = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    try:
        with open_backend("unruly", isolated=True, timeout=60) as engine:
            with pytest.raises(ZeroDivisionError):
                engine.run(deed("alarm_the_caller"), X)
            assert_works(engine)
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.parametrize("name", ["fail_at_length", "refuse_at_length", "exit_at_length"])
def test_a_huge_message_loses_its_middle_in_a_worker_and_outside(engine, name):
    for each in (engine, open_backend("unruly")):
        with pytest.raises((BackendError, UnsupportedError), match="xxx and ends") as caught:
            each.run(deed(name), X)
        assert len(str(caught.value)) < 8_200
    assert "it begins xxx" in str(caught.value)


@pytest.mark.parametrize("isolated", [False, True])
def test_a_huge_message_at_the_start_loses_its_middle(tmp_path, monkeypatch, isolated):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wordy.py").write_text("raise ImportError('x' * 10**7 + ' and ends')")
    with pytest.raises(InputError, match=r"cannot import 'wordy': .* and ends") as caught:
        open_backend("wordy", isolated=isolated)
    assert len(str(caught.value)) < 8_200


def test_a_hang_times_out_even_while_it_floods():
    with open_backend("unruly", isolated=True, timeout=1) as engine:
        with pytest.raises(BackendTimeoutError, match=r"(?s)within 1 s.*entering the loop"):
            engine.run(deed("hang"), X)
        with pytest.raises(BackendTimeoutError):
            engine.run(deed("flood_forever"), X)


@pytest.mark.parametrize("name", ["flood", "read_stdin"])
def test_the_standard_streams_disturb_nothing(engine, name, capfd):
    assert engine.run(deed(name), X)["y"].tolist() == [2, 4]
    assert X["x"].tolist() == [1, 2]
    assert capfd.readouterr() == ("", "")


def test_last_output_is_short_printable_and_of_this_call(engine):
    with pytest.raises(BackendCrashError) as caught:
        engine.run(deed("flood_then_segfault"), X)
    assert str(caught.value).endswith("address zero")
    assert len(str(caught.value)) < 7000
    assert "\x1b" not in str(caught.value)
    engine.run(deed("flood"), X)
    with pytest.raises(BackendCrashError, match=r"status 0$"):
        engine.run(deed("hard_exit"), X)


def test_a_session_outlives_its_worker(engine):
    session = engine.prepare(deed("behave"))
    with pytest.raises(BackendCrashError):
        engine.run(deed("segfault"), X)
    assert session.run(X)["y"].tolist() == [2, 4]


def test_a_death_between_calls_costs_nothing(engine):
    pid = worker_pid(engine)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not running(pid))
    assert_works(engine)


@pytest.mark.skipif(sys.platform != "linux", reason="memory is watched through /proc")
def test_the_memory_limit_stops_a_runaway_but_not_a_reservation_or_a_slow_leak(monkeypatch):
    monkeypatch.setenv("GRADCHECK_WORKER_MEMORY_MB", "300")
    with open_backend("unruly", isolated=True, timeout=120) as engine:
        with pytest.raises(BackendCrashError, match="more than 300 MB of memory"):
            engine.run(deed("allocate"), X)
        first = worker_pid(engine)
        engine.run(deed("reserve"), X)
        assert worker_pid(engine) == first
        for _ in range(10):
            engine.run(deed("leak"), X)
        assert worker_pid(engine) != first


def test_a_crash_takes_the_workers_children_along(family):
    with open_backend("unruly", isolated=True) as engine:
        with pytest.raises(BackendCrashError, match="SIGSEGV"):
            engine.run(deed("spawn_then_segfault"), X)
        assert not any(map(running, family()))


def test_closing_from_another_thread_ends_a_call_and_leaves_no_process(family):
    engine = open_backend("unruly", isolated=True)
    closer = threading.Thread(target=lambda: (family(), engine.close()))
    closer.start()
    with pytest.raises(BackendCrashError):
        engine.run(deed("spawn_then_hang"), X)
    closer.join()
    assert not any(map(running, family()))
    with pytest.raises(InputError, match="closed"):
        assert_works(engine)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_caller_leaves_no_orphan(family, blow):
    script = (
        "import onnx, signal; from gradcheck.backends import open_backend;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "model = onnx.ModelProto(graph=onnx.GraphProto(name='spawn_then_hang'));"
        "open_backend('unruly', isolated=True).run(model, {})"
    )
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.DEVNULL) as caller:
        try:
            pids = family()
            assert all(map(running, pids))
        finally:
            caller.send_signal(blow)
    eventually(lambda: not any(map(running, pids)))


@pytest.mark.parametrize(
    "value",
    [
        np.array(1.5),
        np.zeros((0, 3), np.float16),
        np.array([[True, False]]),
        np.arange(600_000, dtype=np.int64).reshape(1000, 600).T,
        np.array([1.5, np.inf], ml_dtypes.bfloat16),
        np.array([1.5, -2], ml_dtypes.float8_e4m3fn),
        np.array([["ä", "", b"\xff"]], dtype=object),
    ],
    ids=["scalar", "empty", "bool", "large-transposed", "bfloat16", "float8", "strings"],
)
def test_arrays_cross_the_wire_unchanged(engine, value):
    echo = engine.run(deed("echo"), {"x": value})["y"]
    assert (echo.dtype, echo.shape) == (value.dtype, value.shape)
    assert np.array_equal(echo, value)
    assert echo.flags.writeable


def test_sequences_maps_and_empty_optionals_cross_the_wire(engine):
    assert engine.run(deed("echo"), {"x": None}) == {"y": None}
    assert engine.run(deed("echo"), {"x": []}) == {"y": []}
    echo = engine.run(deed("echo"), {"x": [np.ones(1), np.ones(2)]})["y"]
    assert [item.tolist() for item in echo] == [[1], [1, 1]]
    assert engine.run(deed("echo"), {"x": [{3: 0.5, 4: 2.0}]}) == {"y": [{3: 0.5, 4: 2.0}]}


def test_the_worker_imports_what_it_is_told_to_and_nothing_heavy_of_ours():
    with open_backend("unruly", python=sys.executable, imports=["squares"]) as engine:
        modules = set(engine.run(deed("tell_modules"), X)["y"])
    assert "squares" in modules
    assert not modules & {
        "onnx_ir",
        "onnxruntime",
        "gradcheck.graph",
        "gradcheck.autodiff",
        "gradcheck.oracle",
    }


def test_another_interpreter_keeps_its_own_packages():
    python = os.environ.get("GRADCHECK_MXNET_PYTHON") or pytest.skip("GRADCHECK_MXNET_PYTHON is not set")
    with open_backend("unruly", python=python) as engine:
        assert_works(engine)
        path = engine.run(deed("tell_path"), X)["y"]
        assert engine.run(deed("echo"), {"x": np.array([True])})["y"].dtype == bool
        with pytest.raises(UnsupportedError, match="has no bfloat16"):
            engine.run(deed("echo"), {"x": np.ones(2, ml_dtypes.bfloat16)})
        assert_works(engine)
    assert str(Path(np.__file__).parent.parent) not in path


def test_native_mode_works_in_a_worker():
    with open_backend("squares:Native", isolated=True) as engine:
        outputs, gradients = engine.vjp(deed("any"), X, {"y": np.array([3, -1], np.float32)}, ["x"])
    assert outputs["y"].tolist() == [1, 4]
    assert gradients["x"].tolist() == [6, -4]


def test_a_backend_that_cannot_start_is_bad_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "doomed.py").write_text("import os; print('no licence'); os.abort()")
    with pytest.raises(InputError, match=r"(?s)does not start.*SIGABRT.*no licence"):
        open_backend("doomed", isolated=True)
    with pytest.raises(InputError, match="unknown backend 'absent'"):
        open_backend("absent", isolated=True)
    with pytest.raises(InputError, match="cannot be handed an object"):
        open_backend(object(), isolated=True)


def test_an_unfit_interpreter_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="not a Python interpreter"):
        open_backend("reference", python=tmp_path / "python")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    with pytest.raises(InputError, match="needs numpy and onnx"):
        open_backend("reference", python=tmp_path / "bin" / "python")


@pytest.mark.parametrize("changed", [False, True])
def test_a_worker_that_was_started_ahead_serves_only_if_it_is_the_one_wanted(monkeypatch, changed):
    switch_off_telemetry()
    launch = Launch.now("worker", launcher.arguments(), os.getcwd())
    with started_ahead(launch):
        ((_, early),) = process._ahead
        if changed:
            monkeypatch.setenv("GRADCHECK_SOMETHING_NEW", "1")
        with open_backend("reference", isolated=True) as engine:
            assert_works(engine)
            assert early.alive != changed
    with started_ahead(launch):
        ((_, unused),) = process._ahead
    assert not unused.alive
