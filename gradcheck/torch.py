"""Drop-ins for `torch.autograd.gradcheck` and `gradgradcheck`: their arguments, results and exception.

The step and the tolerances are accepted and have no use, and neither has `fast_mode`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd.gradcheck import GradcheckError

from gradcheck.check.examination import examine
from gradcheck.check.functions.arguments import flat_function
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.subject import FunctionSubject
from gradcheck.check.functions.trees import flatten
from gradcheck.check.subject import Mode
from gradcheck.errors import InputError
from gradcheck.result import Condition

__all__ = ["GradcheckError", "gradcheck", "gradgradcheck"]


def gradcheck(
    func: Callable[..., Any],
    inputs: Any,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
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
    __tracebackhide__ = True
    if check_batched_forward_grad:
        raise InputError("`check_batched_forward_grad` is not supported; use torch.autograd.gradcheck for it")
    modes = _modes(check_backward_ad=check_backward_ad, check_forward_ad=check_forward_ad)
    flat = _flat(func, inputs, masked)
    with flat.session():
        return _check(flat, modes, _skipped(check_undefined_grad, check_batched_grad), raise_exception)


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Any,
    grad_outputs: Any = None,
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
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
    __tracebackhide__ = True
    modes = _modes(check_rev_over_rev=check_rev_over_rev, check_fwd_over_rev=check_fwd_over_rev)
    flat = _flat(func, inputs, masked)
    with flat.session():
        first = FunctionSubject(flat, ["reverse"])
        outputs = {name: y for name, y in first.backward.outputs.items() if y.requires_grad}
        if grad_outputs is None:
            spaced = {name: np.empty((*y.shape, 2))[..., 0] for name, y in outputs.items()}
            seeds = outputs and first.backward.seeds(
                first.cotangents, spaced if gen_non_contig_grad_outputs else None
            )
        elif len(given := [it for it in _as_tuple(grad_outputs) if it is not None]) == len(outputs):
            seeds = dict(zip(outputs, given, strict=True))
        else:
            raise InputError(
                f"`grad_outputs` has {len(given)} tensors for {len(outputs)} differentiable outputs"
            )
        skipped = _skipped(check_undefined_grad, check_batched_grad)
        return not seeds or _check(flat.derivative(seeds), modes, skipped, raise_exception)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def _modes(**wanted: bool) -> list[Mode]:
    """The modes for two keywords, of which the first asks for reverse mode."""
    if not any(wanted.values()):
        raise InputError(f"at least one of {' and '.join(wanted)} must be true")
    modes: tuple[Mode, Mode] = "reverse", "forward"
    return [mode for mode, is_wanted in zip(modes, wanted.values(), strict=True) if is_wanted]


def _skipped(check_undefined_grad: bool, check_batched_grad: bool) -> list[Condition]:
    wanted: dict[Condition, bool] = {"absent": check_undefined_grad, "batched": check_batched_grad}
    return [condition for condition, is_wanted in wanted.items() if not is_wanted]


def _flat(func: Callable[..., Any], inputs: Any, masked: bool | None) -> FlatFunction:
    tensors = [
        x for x in flatten(_as_tuple(inputs), "")[0].values() if torch.is_tensor(x) and x.requires_grad
    ]
    if not tensors:
        raise InputError("gradcheck expects at least one input tensor to require gradient")
    if not masked and any(x.layout != torch.strided for x in tensors):
        raise InputError("a sparse input needs `masked=True`: only its stored values are moved")
    return flat_function(func, _as_tuple(inputs))


def _check(
    flat: FlatFunction, modes: Sequence[Mode], skipped: Sequence[Condition], raise_exception: bool
) -> bool:
    __tracebackhide__ = True
    result = examine(FunctionSubject(flat, modes, skipped=skipped, may_be_empty=True))
    if raise_exception and not result:
        raise GradcheckError(str(result))
    return bool(result)
