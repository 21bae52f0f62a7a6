"""A backend that doubles its input, after doing whatever the graph's name says."""

import ctypes
import faulthandler
import mmap
import os
import signal
import subprocess
import sys
import time
import unittest

import numpy as np

__version__ = "6.6.6"
_hoard = []
_SLEEPER = [sys.executable, "-S", "-c", "import time; time.sleep(600)"]


def segfault():
    os.write(2, b"about to touch address zero\n")
    ctypes.string_at(0)


def abort():
    faulthandler.enable()
    ctypes.CDLL(None).printf(b"assertion failed in kernel.c\n")
    os.abort()


def hard_exit():
    os._exit(0)


def soft_exit():
    sys.exit(3)


def kill_group():
    os.killpg(0, signal.SIGKILL)


def close_descriptors():
    os.closerange(3, 1024)
    time.sleep(600)


def hang():
    """In native code, holding the interpreter's lock, deaf to polite signals."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print("entering the loop")
    while True:
        ctypes.PyDLL(None).sleep(600)


def flood():
    for _ in range(400):
        os.write(1, b"\xff\x1b[31m" * 10_000)
        os.write(2, b"noise\n" * 10_000)


def flood_forever():
    while True:
        flood()


def flood_then_segfault():
    flood()
    segfault()


def read_stdin():
    assert sys.stdin.read() == ""


def allocate():
    while len(_hoard) < 100:  # bounded, should the limit ever fail
        _hoard.append(b"x" * 2**24)
    time.sleep(600)


def leak():
    _hoard.append(b"x" * 2**25)


def reserve():
    _hoard.append(mmap.mmap(-1, 2**36, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, prot=0))
    _hoard.append(np.empty(2**30, np.uint8))
    time.sleep(0.2)


def spawn():
    """Start a child and a daemon, and write the whole family's process ids to a file."""
    children = [subprocess.Popen(_SLEEPER), subprocess.Popen(_SLEEPER, start_new_session=True)]
    _hoard.append(children)
    path = os.environ["UNRULY_PIDS"]
    with open(f"{path}.part", "w") as file:
        print(os.getpid(), os.getppid(), *(child.pid for child in children), file=file)
    os.rename(f"{path}.part", path)


def spawn_then_hang():
    spawn()
    hang()


def spawn_then_segfault():
    spawn()
    segfault()


def fork_and_return():
    if child := os.fork():
        assert os.waitpid(child, 0)[1] == 0


def fork_and_fail_to_exec():
    if (child := os.fork()) == 0:
        os.execvp("a-compiler-that-is-missing", ["cc"])
    assert os.waitpid(child, 0)[1] != 0


def answer_twice():
    """From now on, by doubling what the worker's loop sends."""
    from gradcheck.backends.isolation import protocol

    send = protocol.send
    protocol.send = lambda message, write: [
        send(message | {"attached": [*message["attached"]]}, write) for _ in range(2)
    ]


def alarm_the_caller():
    os.kill(int(os.environ["UNRULY_CALLER"]), signal.SIGUSR1)
    time.sleep(600)


def fail_at_length():
    raise ValueError(f"it begins {'x' * 10**7} and ends")


def refuse_at_length():
    raise NotImplementedError(f"it begins {'x' * 10**7} and ends")


def exit_at_length():
    sys.exit(f"it begins {'x' * 10**7} and ends")


def fail():
    raise KeyError("no such kernel")


def panic():
    raise BaseException("panicked at lib.rs")


def refuse():
    raise NotImplementedError("not today")


def skip():
    raise unittest.SkipTest("not today")


def behave():
    pass


class Prepared:
    def __init__(self, deed):
        self.deed = deed
        self.buffer = np.zeros(2, np.float32)

    def run(self, inputs):
        if self.deed == "tell_pid":
            return [np.array(os.getpid())]
        if self.deed == "tell_path":
            return [np.array(sys.path, dtype=object)]
        if self.deed == "tell_modules":
            return [np.array(list(sys.modules), dtype=object)]
        if self.deed == "echo":
            return inputs
        globals()[self.deed]()
        self.buffer[:] = 2 * inputs[0]
        inputs[0][:] = -1
        return [self.buffer]


def prepare(model):
    prepared = Prepared(model.graph.name)
    model.graph.Clear()
    return prepared
