"""MLX's autodiff, on MLX's own function for each operator, on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx

from gradcheck.backends.adapters.frameworks import mlx_autodiff as autodiff
from gradcheck.backends.adapters.frameworks.mlx_rows import ROWS
from gradcheck.backends.tables import OperatorTable


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Its activations would each start a C++ compiler. Their derivatives are the same without."""
    mx.disable_compile()
    try:
        with mx.stream(mx.cpu):
            yield
    finally:
        mx.enable_compile()


TABLE = OperatorTable(
    ROWS,
    array=autodiff.array,
    to_numpy=autodiff.to_numpy,
    vjp=autodiff.vjp,
    jvp=autodiff.jvp,
    refuses=Exception,
    context=_uncompiled,
)
TABLE.idioms = [autodiff.IDIOM]
