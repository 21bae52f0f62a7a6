"""`gradcheck()` of a function."""

from collections.abc import Callable
from typing import Any

from gradcheck.check.examination import examine
from gradcheck.check.functions.arguments import flat_function
from gradcheck.check.functions.libraries import Library, library_of
from gradcheck.check.functions.subject import FunctionSubject, at_the_point
from gradcheck.check.subject import Mode
from gradcheck.errors import InputError
from gradcheck.result import Result


def check_function(
    fn: Callable[..., Any], inputs: object, *, order: int, forward_ad: bool, seed: int, **options: Any
) -> Result:
    """The verdict on a function's own derivatives, or on the `vjp` and `jvp` among the options."""
    flat = flat_function(fn, inputs, **options)
    with flat.library.session():
        try:
            point = at_the_point(flat)
        except InputError:
            if not (flat.vjp and flat.library.has_autodiff):
                raise
            # A NumPy function may be given a framework's tensors.
            flat = flat_function(fn, inputs, library=Library(), **options)
            point = at_the_point(flat)
        # A JAX function takes NumPy's arrays too, and shows itself only by what it returns.
        if (
            not (flat.vjp or flat.jvp or flat.library.has_autodiff)
            and library_of(point[0].values()).name == "JAX"
        ):
            flat = flat_function(fn, inputs, library=library_of(point[0].values()), **options)
            point = at_the_point(flat)
        automatic = flat.library.has_autodiff
        if not (automatic or flat.vjp or flat.jvp):
            raise InputError(
                "a function needs its gradient: pass vjp=lambda g, *inputs: ..., or torch or JAX tensors"
            )
        if not automatic and (order > 1 or (forward_ad and not flat.jvp)):
            raise InputError(
                "`order=2` and `forward_ad` are for ONNX models, and for torch or JAX tensors; or pass jvp="
            )
        asked: dict[Mode, object] = {"reverse": automatic or flat.vjp, "forward": forward_ad or flat.jvp}
        modes = [mode for mode, is_asked in asked.items() if is_asked]
        return examine(FunctionSubject(flat, modes, seed, point=point), order)
