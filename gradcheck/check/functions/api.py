"""`gradcheck()` of a function."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from gradcheck.backends.tables import OperatorTable
from gradcheck.check.examination import examine
from gradcheck.check.functions.arguments import flat_function
from gradcheck.check.functions.framework_library import FrameworkLibrary
from gradcheck.check.functions.libraries import Library, library_of
from gradcheck.check.functions.subject import CheckOptions, FunctionSubject
from gradcheck.check.subject import AutodiffMode
from gradcheck.errors import InputError
from gradcheck.numeric import Accepted
from gradcheck.result import Result


def check_function(
    fn: Callable[..., Any],
    inputs: object,
    *,
    order: int,
    forward_ad: bool,
    seed: int,
    accepted: Accepted,
    table: OperatorTable | None = None,
    **options: Any,
) -> Result:
    """The verdict on a function's own derivatives, or on the `vjp` and `jvp` among the options."""
    if table and order > 1 and not table.scope.nests:
        raise InputError("`order=2` needs a table whose `vjp` nests")
    library = FrameworkLibrary(table.framework) if table else None
    flat = flat_function(fn, inputs, library=library, **options)
    with ExitStack() as stack:
        try:
            stack.enter_context(flat.session())
        except InputError:
            if table or not (flat.vjp and flat.library.has_autodiff):
                raise
            # A NumPy function may be given a framework's tensors.
            flat = flat_function(fn, inputs, library=Library(), **options)
            stack.enter_context(flat.session())
        # A JAX function takes NumPy's arrays too, and shows itself only by what it returns.
        shown = library_of(flat.watched[0].values())
        if not (flat.vjp or flat.jvp or flat.library.has_autodiff) and shown.name == "JAX":
            flat = flat_function(fn, inputs, library=shown, **options)
            stack.enter_context(flat.session())
        automatic = flat.library.has_autodiff
        if not (automatic or flat.vjp or flat.jvp):
            raise InputError(
                "a function needs its gradient: pass vjp=lambda g, *inputs: ..., or torch, JAX or MLX tensors"
            )
        if not automatic and (order > 1 or (forward_ad and not flat.jvp)):
            raise InputError(
                "`order=2` and `forward_ad` are for ONNX models, and for a framework's tensors; or pass jvp="
            )
        asked: dict[AutodiffMode, object] = {
            "reverse": automatic or flat.vjp,
            "forward": forward_ad or flat.jvp,
        }
        if table and not (table.vjp or flat.vjp):
            asked = {"forward": True}
        modes = [mode for mode, is_asked in asked.items() if is_asked]
        return examine(FunctionSubject(flat, modes, CheckOptions(accepted=accepted), seed), order)
