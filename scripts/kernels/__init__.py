"""Blocked 16-bit kernels with backward passes of their own, each right or with one typical fault."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

FAULTS = (None, "a dropped block", "a wrong divisor", "a missed tail")
EPSILON, IGNORED = 1e-6, -1


@dataclass(frozen=True)
class Kernel:
    make: Callable[[str | None], Callable[..., Any]]
    """The kernel with a fault."""
    reference: Callable[..., Any]


def inputs(name: str, seed: int) -> tuple[np.ndarray, ...]:
    """No length is a multiple of a kernel's block."""
    rng = np.random.default_rng(seed)
    if name == "attention":
        return tuple(rng.normal(size=(3, 56, 32)))
    if name == "RMSNorm":
        return rng.normal(size=(37, 80)), 1 + rng.normal(size=80) / 4
    targets = np.where(np.arange(12) % 3 == 0, IGNORED, rng.integers(300, size=12))
    return 2 * rng.normal(size=(12, 300)), targets.astype(np.int32)


def blocks(length: int, block: int, fault: str | None = None) -> int:
    return length // block if fault == "a missed tail" else -(-length // block)
