"""How ranks exchange arrays: within one process, or over MPI."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from gradcheck.errors import BackendError, InputError

Array = NDArray[Any]

# Where launchers say how many processes they started: MPICH, Intel MPI and Microsoft MPI, then Open MPI.
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")


class Group(Protocol):
    """Ranks that train together. Every process makes the same calls in the same order."""

    @property
    def size(self) -> int: ...

    @property
    def local(self) -> Sequence[int]:
        """The ranks that this process runs."""

    def reduce(self, parts: Mapping[int, Array], owner: int) -> Array | None:
        """The sum over all ranks, given the part of each local one. None unless `owner` is local."""

    def broadcast(self, value: Array, owner: int) -> Array:
        """The owner's value. Other processes pass an array of the same shape and dtype."""

    def together(self) -> AbstractContextManager[None]:
        """A block without exchanges, which raises in every process if it raises in one."""


class LocalGroup:
    """All ranks in this process."""

    def __init__(self, size: int) -> None:
        self.size, self.local = size, range(size)

    def reduce(self, parts: Mapping[int, Array], owner: int) -> Array | None:
        return np.asarray(sum(parts.values()))

    def broadcast(self, value: Array, owner: int) -> Array:
        return value

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()


class MpiGroup:
    """One rank in each process of an mpi4py communicator, by default the world. Only raw arrays travel."""

    def __init__(self, communicator: Any = None) -> None:
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise InputError(
                f"mpiexec needs mpi4py and an MPI library: pip install mpi4py mpich ({error})"
            ) from None
        self._mpi = MPI
        self.communicator = MPI.COMM_WORLD if communicator is None else communicator
        self.size: int = self.communicator.Get_size()
        self.rank: int = self.communicator.Get_rank()
        self.local = (self.rank,)

    def reduce(self, parts: Mapping[int, Array], owner: int) -> Array | None:
        part = np.asarray(parts[self.rank], order="C")
        result = np.empty_like(part) if self.rank == owner else None
        self.communicator.Reduce(part, result, self._mpi.SUM, owner)
        return result

    def broadcast(self, value: Array, owner: int) -> Array:
        result = np.array(value, order="C")
        self.communicator.Bcast(result.reshape(-1).view(np.uint8), owner)
        return result

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._first_to_fail(self.rank)
            raise
        if (rank := self._first_to_fail(self.size)) < self.size:
            raise BackendError(f"rank {rank} failed; its own error says why")

    def _first_to_fail(self, mine: int) -> int:
        lowest = np.array([mine])
        self.communicator.Allreduce(self._mpi.IN_PLACE, lowest, self._mpi.MIN)
        return int(lowest[0])


def launched_processes() -> int:
    """How many processes `mpiexec` started, or 1. Asking MPI itself would initialise it."""
    sizes = [os.environ.get(name, "") for name in _SIZE_VARIABLES]
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def open_group(ranks: int | Group | None) -> Group:
    """The processes of `mpiexec` if it started several, and otherwise `ranks` ranks in this process."""
    if ranks is not None and hasattr(ranks, "reduce"):
        return ranks  # type: ignore[return-value]
    if ranks is not None and (not isinstance(ranks, int | np.integer) or ranks < 1):
        raise InputError(f"`ranks` must be a whole number from 1 up, not {ranks!r}")
    if ranks == 1 or (launched := launched_processes()) == 1:
        return LocalGroup(int(ranks or 1))
    if ranks not in (None, launched):
        raise InputError(f"{ranks} ranks were asked for, but mpiexec started {launched} processes")
    if (group := MpiGroup()).size != launched:
        raise InputError(
            f"mpiexec started {launched} processes, but MPI sees {group.size}: "
            "mpiexec and mpi4py belong to different MPI libraries"
        )
    return group
