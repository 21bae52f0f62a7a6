"""A backend's process, which is reused, and replaced when it dies."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import onnx

from gradcheck.backends.isolation.process import Launch, Process, memory_limit
from gradcheck.backends.weights import weight_bytes
from gradcheck.errors import BackendCrashError, BackendError, InputError

# Loading an engine is no part of any case, and takes the largest ones most of a minute on a cold disk.
_START_SECONDS = 120.0
# Smaller models fit the default memory limit of any machine, so it is not looked up again for them.
_LARGE_MODEL_BYTES = 2**25


class Resident(ABC):
    """What the drivers of a worker and of a command share."""

    name: str

    def __init__(self, noun: str, arguments: Sequence[str], directory: str, timeout: float | None) -> None:
        self._launch = Launch(noun, tuple(arguments), directory, dict(os.environ), memory_limit())
        self._timeout = timeout
        self._lock = threading.RLock()
        self._closed = False
        self._start()

    @abstractmethod
    def _greet(self, timeout: float | None) -> None:
        """The first exchange with a new process."""

    def _is_spent(self) -> bool:
        """Whether a living process should be replaced all the same."""
        return False

    def close(self) -> None:
        """Safe from any thread: a call in progress ends at once."""
        self._closed = True
        if not self._lock.acquire(blocking=False):
            self._process.interrupt()
            self._lock.acquire()
        try:
            self._process.close()
        finally:
            self._lock.release()

    @contextmanager
    def _turn(self, model: onnx.ModelProto | None = None) -> Iterator[None]:
        """Sole use of a living process, whose memory limit has room for the model."""
        with self._lock:
            if self._closed:
                raise InputError(f"backend {self.name!r} has been closed")
            size = 0 if model is None else weight_bytes(model)
            if size > _LARGE_MODEL_BYTES and (limit := memory_limit(size)) > self._launch.memory:
                self._launch = replace(self._launch, memory=limit)
                self._process.close()
            if not self._process.alive or self._is_spent():
                self._process.close()
                self._cleanup.detach()
                try:
                    self._start()
                except (InputError, BackendError) as error:
                    raise BackendCrashError(
                        f"the {self._launch.noun} could not be restarted: {error}"
                    ) from error
            yield

    def _start(self) -> None:
        self._process: Process = Process(self._launch)
        self._cleanup: weakref.finalize[[], Resident] = weakref.finalize(self, self._process.kill)
        try:
            self._greet(self._timeout and max(self._timeout, _START_SECONDS))
        except BaseException:
            self._process.kill()
            raise
