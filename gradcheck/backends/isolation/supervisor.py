"""The script that starts a worker, watches it, and leaves nothing of it behind.

It is a process of its own because a worker that hangs in native code cannot watch itself, and a caller
that is killed cannot clean up. It needs only the standard library, and runs in any interpreter.
"""

import contextlib
import ctypes
import importlib.util
import json
import os
import resource
import select
import shutil
import signal
import sys
import tempfile
import time

# Fresh pages fill at a few GB/s, so a runaway passes the limit by a few hundred MB at most.
_POLL_SECONDS = 0.05
# Finding the worker's children means reading all of /proc, which is too slow to do at every poll.
_CENSUS_SECONDS = 1.0
# From <linux/prctl.h>.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# The worker's code uses `match`.
_OLDEST_PYTHON = (3, 10)
_LINUX = sys.platform == "linux"


def main() -> None:
    settings = json.loads(sys.argv.pop(1))
    here = os.path.dirname(os.path.realpath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != here]
    if sys.version_info < _OLDEST_PYTHON:
        sys.exit(f"gradcheck's worker needs Python 3.10 or later, not {sys.version.split()[0]}")
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that a daemon started by the backend stays our descendant
    scratch = os.environ["GRADCHECK_SCRATCH"] = tempfile.mkdtemp(prefix="gradcheck-")
    worker = os.fork()
    if worker == 0:
        os.close(settings["lifeline"])
        _work(settings["channel"], settings["package"], settings["path"])
        return
    os.close(settings["channel"])
    try:
        ending = _watch(worker, settings["lifeline"], settings["caller"], settings["memory"])
    finally:
        _kill_all(worker)
        shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.write(settings["lifeline"], json.dumps(ending).encode())
    os._exit(0)


def _work(channel: int, package: str, path: "list[str] | None") -> None:
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # if the machine runs out of memory first, the kernel takes the worker
    if path is not None:
        sys.path[:] = path
    # By location: the directory above the package holds the caller's numpy, which must stay out of reach.
    spec = importlib.util.spec_from_file_location("gradcheck", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["gradcheck"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    try:
        from gradcheck.backends.isolation.worker import serve
    except ModuleNotFoundError as error:
        sys.exit(f"{error}: a backend's interpreter needs numpy and onnx")
    serve(channel)


def _watch(worker: int, lifeline: int, caller: int, memory: int) -> "dict[str, int]":
    """Wait until the worker ends or has to, and say which: its exit code, its memory, or nothing."""
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    events = select.poll()
    events.register(lifeline, select.POLLIN)
    events.register(signals, select.POLLIN)
    family, counted, stop = [worker], time.monotonic(), False
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return {"code": os.waitstatus_to_exitcode(ended[1])}
        # A process that the caller forked holds the lifeline open too, hence the second test.
        if stop or os.getppid() != caller:
            return {}
        if time.monotonic() > counted + _CENSUS_SECONDS:
            family, counted = _descendants(), time.monotonic()
        if (used := sum(map(_resident_bytes, family))) > memory:
            return {"memory": used}
        for descriptor, _ in events.poll(_POLL_SECONDS * 1000):
            stop |= descriptor == lifeline or set(os.read(signals, 4096)) != {signal.SIGCHLD}


def _kill_all(worker: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    while True:
        for pid in _descendants():
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        try:
            os.wait()
        except ChildProcessError:
            return


def _descendants() -> "list[int]":
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc") if _LINUX else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(name))
    found = [os.getpid()]
    for pid in found:
        found.extend(children.pop(pid, ()))
    return found[1:]


def _resident_bytes(pid: int) -> int:
    """Private memory in use. Address space is no measure: engines reserve far more than they touch."""
    try:
        with open(f"/proc/{pid}/statm", "rb") as file:
            _, resident, shared = map(int, file.read().split()[:3])
    except (OSError, ValueError):
        return 0
    return (resident - shared) * resource.getpagesize()


def _prctl(option: int, value: int) -> None:
    if _LINUX:
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    main()
