"""A drop-in for `jax.test_util.check_grads`. The step and the tolerances are accepted and have no use."""

from collections.abc import Callable, Sequence
from typing import Any

from gradcheck.check.examination import examine
from gradcheck.check.functions.arguments import flat_function
from gradcheck.check.functions.jax_library import Jax
from gradcheck.check.functions.subject import FunctionSubject
from gradcheck.check.subject import Mode
from gradcheck.errors import GradcheckError, InputError

__all__ = ["check_grads"]

_MODES: dict[str, Mode] = {"rev": "reverse", "fwd": "forward", "lin": "forward"}


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float | None = None,
    rtol: float | None = None,
    eps: float | None = None,
) -> None:
    """Check the derivatives of `f` up to `order`, and raise an `AssertionError` unless they pass."""
    __tracebackhide__ = True
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not _MODES.keys() >= set(modes):
        raise InputError(f"`modes` takes 'fwd', 'rev' and 'lin', not {modes!r}")
    if order < 1:
        raise InputError(f"`order` must be 1 or more, not {order!r}")
    for linearize in (False, True):
        if chosen := [
            mode for name, mode in _MODES.items() if name in modes and (name == "lin") == linearize
        ]:
            flat = flat_function(f, tuple(args), library=Jax(linearize))
            with flat.session():
                result = examine(FunctionSubject(flat, chosen, derived=chosen, may_be_empty=True), order)
            if not result:
                raise GradcheckError(result)
