"""Drop-ins for `torch.autograd.gradcheck` and `gradgradcheck`: their arguments, results and exception.

A call that we can neither confirm nor refute goes to PyTorch's own checker.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.autograd.gradcheck import GradcheckError

from gradcheck.check import AutodiffMode, examine
from gradcheck.check.functions import (
    CheckOptions,
    DropInCall,
    Examine,
    FlatFunction,
    FunctionSubject,
    flat_function,
)
from gradcheck.errors import InputError
from gradcheck.numeric import Accepted, Effort
from gradcheck.result import Condition, Result

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]

_PEERS = {
    name: inspect.unwrap(getattr(import_module("torch.autograd.gradcheck"), name))
    for name in ("gradcheck", "gradgradcheck")
}


class _Default(float):
    """A tolerance that the caller did not write."""


_ATOL, _RTOL = _Default(1e-5), _Default(1e-3)


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = _ATOL,
    rtol: float = _RTOL,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Check the gradients of `func` by those of its `inputs` that require one."""
    arguments = {**locals()}
    __tracebackhide__ = True

    def verdict(flat: FlatFunction, options: CheckOptions) -> Result:
        modes = _modes(check_backward_ad=check_backward_ad, check_forward_ad=check_forward_ad)
        if check_batched_grad and not check_backward_ad:
            raise InputError("`check_batched_grad` needs `check_backward_ad`")
        skipped = _skipped(check_undefined_grad, check_batched_grad)
        result = examine(FunctionSubject(flat, modes, replace(options, skipped=skipped)))
        if check_batched_forward_grad and result:
            raise InputError("it lacks `check_batched_forward_grad`")
        return result

    return _settle("gradcheck", arguments, verdict)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = 1e-6,
    atol: float = _ATOL,
    rtol: float = _RTOL,
    gen_non_contig_grad_outputs: bool = False,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    fast_mode: bool = False,
    masked: bool = False,
) -> bool:
    """Check the gradients of the gradients of `func`, by its inputs and by `grad_outputs`."""
    arguments = {**locals()}
    __tracebackhide__ = True

    def verdict(flat: FlatFunction, options: CheckOptions) -> Result:
        modes = _modes(check_rev_over_rev=check_rev_over_rev, check_fwd_over_rev=check_fwd_over_rev)
        seeds = _seeds(flat, grad_outputs, gen_non_contig_grad_outputs)
        # A cotangent may be one of the inputs as well, and is then moved apart from it.
        gradient = flat.derivative({name: seed.detach() for name, seed in seeds.items()})
        names = zip(gradient.variables[len(flat.variables) :], seeds.values(), strict=True)
        marked = [name for name, seed in names if grad_outputs is None or seed.requires_grad]
        gradient = replace(gradient, variables=[*flat.variables, *marked])
        skipped = _skipped(check_undefined_grad, check_batched_grad)
        return examine(FunctionSubject(gradient, modes, replace(options, skipped=skipped)))

    return _settle("gradgradcheck", arguments, verdict)


def _settle(name: str, arguments: dict[str, Any], verdict: Examine) -> bool:
    __tracebackhide__ = True

    def written(function: FlatFunction) -> Accepted:
        rtol, atol = (
            0.0 if isinstance(value := arguments[key], _Default) else value for key in ("rtol", "atol")
        )
        # Without `fast_mode`, PyTorch holds every entry of the Jacobian to the tolerances, its zeros too.
        outputs = [] if arguments["fast_mode"] else function.watched[0].values()
        count = sum(math.prod(np.shape(y)) for y in outputs)
        return Accepted(float(rtol), float(atol + arguments["nondet_tol"]), count)

    def failed(result: Result) -> bool:
        __tracebackhide__ = True
        if arguments["raise_exception"]:
            raise GradcheckError(str(result))
        return False

    def of_its_inputs(function: FlatFunction, options: CheckOptions) -> Result:
        """PyTorch takes a tensor inside a container for a constant, and a test may rely on that."""
        result, inputs = verdict(function, options), _as_tuple(arguments["inputs"])
        plain = [name for name in function.variables if any(function.tensors[name] is x for x in inputs)]
        if result.status != "fail" or not 0 < len(plain) < len(function.variables):
            return result
        alone = verdict(replace(function, variables=plain), options)
        return replace(result, status="inconclusive", reason=None) if alone else alone

    flat = partial(_flat, arguments["func"], arguments["inputs"], arguments["masked"])
    peer = partial(_PEERS[name], **arguments)
    effort = Effort.LEAST if arguments["fast_mode"] else Effort.FRUGAL
    return bool(
        DropInCall(
            f"torch.autograd.{name}", peer, flat, of_its_inputs, written, True, failed, effort
        ).settle()
    )


def _seeds(flat: FlatFunction, grad_outputs: Any, is_strided: bool) -> dict[str, Any]:
    """The cotangents at which the gradient is differentiated."""
    first = FunctionSubject(flat, ["reverse"], CheckOptions())
    outputs = {name: y for name, y in first.backward.outputs.items() if y.requires_grad}
    if not outputs:
        raise InputError("no output requires a gradient")
    if grad_outputs is None:
        spaced = {name: np.empty((*y.shape, 2))[..., 0] for name, y in outputs.items()}
        return first.backward.seeds(first.cotangents, spaced if is_strided else None)
    given = [seed for seed in _as_tuple(grad_outputs) if seed is not None]
    if len(given) != len(outputs):
        raise InputError(f"`grad_outputs` has {len(given)} tensors for {len(outputs)} differentiable outputs")
    return dict(zip(outputs, given, strict=True))


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _modes(**wanted: bool) -> list[AutodiffMode]:
    """The modes for two keywords, of which the first asks for reverse mode."""
    if not any(wanted.values()):
        raise InputError(f"at least one of {' and '.join(wanted)} must be true")
    modes: tuple[AutodiffMode, AutodiffMode] = "reverse", "forward"
    return [mode for mode, is_wanted in zip(modes, wanted.values(), strict=True) if is_wanted]


def _skipped(check_undefined_grad: bool, check_batched_grad: bool) -> list[Condition]:
    wanted: dict[Condition, bool] = {"absent": check_undefined_grad, "batched": check_batched_grad}
    return [condition for condition, is_wanted in wanted.items() if not is_wanted]


def _flat(func: Callable[..., Any], inputs: Any, masked: bool | None) -> FlatFunction:
    tensors = [x for x in _as_tuple(inputs) if torch.is_tensor(x) and x.requires_grad]
    if not masked and any(x.layout != torch.strided for x in tensors):
        raise InputError("of a sparse input it moves only the stored values, which needs `masked=True`")
    flat = flat_function(func, _as_tuple(inputs))
    if not any(flat.library.is_traced(flat.tensors[name]) for name in flat.variables):
        raise InputError("no input requires a gradient")
    return replace(flat, unmarked=frozenset())
