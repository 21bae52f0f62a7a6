"""The script that starts a backend's process, watches it, and leaves nothing of it behind.

    supervisor.py CALLER MEMORY SCRATCH PROGRAM [ARGUMENT ...]

It is a process of its own because one that hangs in native code cannot watch itself, and a caller that is
killed cannot clean up. It needs only the standard library, and a system with process groups.
"""

import contextlib
import ctypes
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time

REPORT = b"\0supervisor\0"
"""It ends the log with this, and then says in JSON how the process ended."""

# Fresh pages fill at a few GB/s, so a runaway passes the limit by a few hundred MB at most.
_POLL_SECONDS = 0.05
# Finding the worker's children means reading all of /proc, which is too slow to do at every poll.
_CENSUS_SECONDS = 1.0
# From <linux/prctl.h>.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_LINUX = sys.platform == "linux"


def main() -> None:
    import resource  # The caller imports this module on every system.

    caller, memory, scratch, *command = sys.argv[1:]
    signals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that a daemon started by the backend stays our descendant
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    try:
        worker = subprocess.Popen(command, process_group=0, preexec_fn=_make_expendable if _LINUX else None)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")
    # The caller must see the worker's end on these at once.
    os.close(0)
    os.close(1)
    try:
        ending = _watch(worker.pid, signals, int(caller), int(memory))
    finally:
        _kill_all(worker.pid)
        shutil.rmtree(scratch, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.write(2, REPORT + json.dumps(ending).encode())
    os._exit(0)


def _make_expendable() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")  # if the machine runs out of memory first, the kernel takes the worker


def _watch(worker: int, signals: int, caller: int, memory: int) -> dict[str, int]:
    """Wait until the worker ends or has to, and say which: its exit code, its memory, or nothing."""
    family, counted, stop = [worker], time.monotonic(), False
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return {"code": os.waitstatus_to_exitcode(ended[1])}
        if stop or os.getppid() != caller:
            return {}
        if time.monotonic() > counted + _CENSUS_SECONDS:
            family, counted = _descendants(), time.monotonic()
        if (used := sum(map(_resident_bytes, family))) > memory:
            return {"memory": used}
        if select.select([signals], [], [], _POLL_SECONDS)[0]:
            stop = set(os.read(signals, 4096)) != {signal.SIGCHLD}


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


def _descendants() -> list[int]:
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
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def _prctl(option: int, value: int) -> None:
    if _LINUX:
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


if __name__ == "__main__":
    main()
