"""What may be expected of each floating-point type."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


@dataclass(frozen=True)
class Precision:
    """The rounding of one dtype, and how much of it a right gradient may show."""

    name: str
    eps: float
    """The spacing of numbers at 1."""
    smallest: float
    """Errors below this are underflow. CPUs may flush subnormals to zero, except in float16."""
    largest: float
    slack: float
    """How many `eps` of error a kernel may add, at the scale of the terms that it sums."""
    resolution: float
    """The relative fault that a pass must rule out."""
    imprecise: float
    """A wrong value with a relative error under this is right to the next lower precision."""
    caught: float
    """The relative error that is found in an ordinary element of a well-conditioned function."""

    def __hash__(self) -> int:
        return hash(self.name)

    def __lt__(self, other: "Precision") -> bool:
        """The coarser type is the greater."""
        return self.eps < other.eps


# Slack: vectorised float32 tanh, erf and exp are good to a few eps, and a gradient multiplies several
# such factors. 64 eps covers that and leaves a fault of 1e-4 visible. float64 can afford more. 16-bit
# kernels compute in float32 and round once, so they need less.
# Imprecise: the float32 slack for float64, and two float16 eps for float32.
FLOAT64 = Precision("float64", 2.0**-52, 2.0**-1022, 1.7976931348623157e308, 1024, 0.01, 2.0**-17, 1e-8)
FLOAT32 = Precision("float32", 2.0**-23, 2.0**-126, 3.4028234663852886e38, 64, 0.01, 2.0**-9, 1e-4)
FLOAT16 = Precision("float16", 2.0**-10, 2.0**-22, 65504.0, 16, 0.25, 0.0, 0.25)
BFLOAT16 = Precision("bfloat16", 2.0**-7, 2.0**-126, 3.3895313892515355e38, 4, 0.25, 0.0, 0.25)

# A point within this many eps of a kink may take either branch.
KINK_RADIUS = 4

_BY_NAME = {precision.name: precision for precision in (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)}


@cache
def _name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy spells the name anew on each call.


def is_float_dtype(dtype: DTypeLike) -> bool:
    """Whether gradients can be judged at this dtype."""
    return _name(np.dtype(dtype)) in _BY_NAME


def precision_of(dtype: DTypeLike) -> Precision:
    """The precision of a dtype for which `is_float_dtype` holds."""
    return _BY_NAME[_name(np.dtype(dtype))]


def coarsest(dtypes: Iterable[DTypeLike | None]) -> Precision:
    """The precision that limits a computation in these dtypes. Those that are not floats are ignored."""
    return max(
        (precision_of(dtype) for dtype in dtypes if dtype is not None and is_float_dtype(dtype)),
        default=FLOAT64,
    )
