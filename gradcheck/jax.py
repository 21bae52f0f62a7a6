"""Drop-ins for `check_grads`, `check_jvp` and `check_vjp` of `jax.test_util`.

A call that we can neither confirm nor refute goes to JAX's own checker.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.test_util
import numpy as np

from gradcheck.check import AutodiffMode, examine
from gradcheck.check.functions import (
    CheckOptions,
    DropInCall,
    Examine,
    FlatFunction,
    FunctionSubject,
    flat_function,
)
from gradcheck.check.functions.jax_library import JaxLibrary
from gradcheck.errors import GradcheckError, InputError
from gradcheck.numeric import Accepted
from gradcheck.result import Result

__all__ = ["check_grads", "check_jvp", "check_vjp"]

Tolerance = float | Mapping[Any, float] | None

_PEERS = {name: inspect.unwrap(getattr(jax.test_util, name)) for name in __all__}
_MODES: dict[str, AutodiffMode] = {"rev": "reverse", "fwd": "forward", "lin": "forward"}


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float | None = None,
) -> None:
    """Check the derivatives of `f` up to `order`, and raise an `AssertionError` if they are wrong."""
    arguments = {**locals(), "args": (args := tuple(args))}
    __tracebackhide__ = True

    def verdict(flat: FlatFunction, options: CheckOptions) -> Result:
        names = [modes] if isinstance(modes, str) else modes
        if not names or not _MODES.keys() >= set(names):
            raise InputError(f"`modes` takes 'fwd', 'rev' and 'lin', not {modes!r}")
        results = []
        for own in (("rev", "fwd"), ("lin",)):
            if chosen := [_MODES[name] for name in own if name in names]:
                function = replace(flat, library=JaxLibrary(linearize=True)) if "lin" in own else flat
                subject = FunctionSubject(
                    function, chosen, replace(options, derived=chosen, derives_outputs=True)
                )
                results.append(examine(subject, order))
        return min(results, key=lambda result: (result.status != "fail", bool(result), not result.tolerated))

    _settle("check_grads", arguments, verdict)


def check_jvp(
    f: Callable[..., Any],
    f_jvp: Callable[..., Any],
    args: Sequence[Any],
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float = 1e-4,
    err_msg: str = "",
) -> None:
    """Check `f_jvp(args, tangents)`, which returns the outputs of `f` and their tangents."""
    arguments = {**locals()}
    __tracebackhide__ = True
    like = list if isinstance(args, list) else tuple

    def jvp(tangents: Any, *point: Any) -> Any:
        return f_jvp(like(point), like([tangents] if len(point) == 1 else tangents))[1]

    def primal(*point: Any) -> Any:
        return f_jvp(like(point), like(jax.tree.map(jax.numpy.zeros_like, point)))[0]

    _settle("check_jvp", arguments, partial(_verdict, "forward"), jvp=jvp, primal=primal)


def check_vjp(
    f: Callable[..., Any],
    f_vjp: Callable[..., Any],
    args: Sequence[Any],
    atol: Tolerance = None,
    rtol: Tolerance = None,
    eps: float = 1e-4,
    err_msg: str = "",
) -> None:
    """Check `f_vjp(*args)`, which returns the outputs of `f` and a function from cotangents to gradients."""
    arguments = {**locals()}
    __tracebackhide__ = True

    def vjp(cotangents: Any, *point: Any) -> Any:
        outputs, pull = f_vjp(*point)
        return tuple(pull(list(cotangents) if isinstance(outputs, list) else cotangents))

    _settle(
        "check_vjp", arguments, partial(_verdict, "reverse"), vjp=vjp, primal=lambda *point: f_vjp(*point)[0]
    )


def _verdict(mode: AutodiffMode, flat: FlatFunction, options: CheckOptions) -> Result:
    return examine(FunctionSubject(flat, [mode], options))


def _settle(name: str, arguments: dict[str, Any], verdict: Examine, **given: Any) -> None:
    __tracebackhide__ = True

    def flat() -> FlatFunction:
        return flat_function(arguments["f"], tuple(arguments["args"]), library=JaxLibrary(), **given)

    def written(function: FlatFunction) -> Accepted:
        dtypes = {function.library.to_array(y).dtype for y in function.watched[0].values()}
        dtypes |= {x.dtype for x in function.arrays.values()}
        return Accepted(_for_types(arguments["rtol"], dtypes), _for_types(arguments["atol"], dtypes))

    def failed(result: Result) -> None:
        __tracebackhide__ = True
        lines = filter(None, (result.message, arguments.get("err_msg")))
        raise GradcheckError(replace(result, message="\n".join(lines)))

    DropInCall(
        f"jax.test_util.{name}", partial(_PEERS[name], **arguments), flat, verdict, written, None, failed
    ).settle()


def _for_types(tolerance: Tolerance, dtypes: set[Any]) -> float:
    """A tolerance may be given for each dtype. A complex argument has real outputs too."""
    if not isinstance(tolerance, Mapping):
        return float(tolerance or 0)
    dtypes = dtypes | {np.finfo(dtype).dtype for dtype in dtypes if dtype.kind == "c"}
    return max((float(value) for dtype, value in tolerance.items() if np.dtype(dtype) in dtypes), default=0.0)
