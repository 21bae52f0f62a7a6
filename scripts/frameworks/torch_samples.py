"""The differentiable operators of the installed PyTorch's OpInfo database."""

import random
import sys
from collections.abc import Iterator
from functools import partial
from itertools import islice
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from frameworks import DTYPES, LEAST_GRADIENT, Sample

# Faults of PyTorch, by operator or by operator and dtype. tests/scripts confirms each with PyTorch alone.
FAULTS = {
    "as_strided_scatter": "the gradient of the input is kept where it is overwritten, and dropped elsewhere",
    "matrix_exp float32": "it loses digits as its cotangent grows: 1 % in float32 under loss scaling",
    "native_group_norm": "the gradient through mean or rstd is dropped unless both are used",
    "nn.functional.hardsigmoid float64": "its slope is float32's 1/6",
    **{
        f"nn.functional.max_unpool{rank}d": "values that a repeated index overwrites get a gradient"
        for rank in (1, 2, 3)
    },
}
# These fail too, but PyTorch means them: derivatives.yaml spells the zeros out.
CONVENTIONS = dict.fromkeys(("normal", "normal.number_mean"), "by convention, a draw has a gradient of zero")

# Samples are chosen among an operator's first so many.
_CANDIDATES = 40
# Above this many elements the peer runs in its `fast_mode`.
_FAST = 100

_OPS = {op.full_name: op for op in op_db if op.supports_autograd}
_MOVES: dict[tuple[str, int], bool] = {}


class Spoilt(torch.autograd.Function):
    """The identity, with a gradient that is too large: everywhere, or at its largest element."""

    @staticmethod
    def forward(ctx, x, twin, factor):
        ctx.twin, ctx.factor = twin, factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        g = g.to_dense().contiguous().clone()
        where = slice(None) if ctx.twin == "times 1.01" else g.abs().nan_to_num(0, 0).argmax()
        g.view(-1)[where] *= ctx.factor
        return g, None, None


def names() -> list[str]:
    return [name for name, op in _OPS.items() if torch.float64 in op.supported_backward_dtypes("cpu")]


def samples(name: str, count: int, seed: int) -> Iterator[Sample]:
    op = _OPS[name]
    for dtype in (name for name in DTYPES if getattr(torch, name) in op.supported_backward_dtypes("cpu")):
        torch.manual_seed(seed)
        drawn = islice(
            op.sample_inputs("cpu", getattr(torch, dtype), requires_grad=True, set_seed=False), _CANDIDATES
        )
        candidates = list(enumerate(drawn))
        random.Random(f"{name} {seed}").shuffle(candidates)
        yield from islice(filter(None, (_sample(op, dtype, *candidate) for candidate in candidates)), count)


def _sample(op, dtype, index, given) -> Sample | None:
    """A sample as a function of the tensors that require a gradient, unless it has nothing to check."""
    leaves, spec = pytree.tree_flatten((given.input, given.args, given.kwargs))
    places = [i for i, x in enumerate(leaves) if torch.is_tensor(x) and x.requires_grad and x.numel()]
    args = tuple(leaves[i] if leaves[i].is_leaf else leaves[i].detach().requires_grad_() for i in places)

    def call(*tensors, twin="right"):
        values = [
            x.detach().clone() if torch.is_tensor(x) and i not in places else x for i, x in enumerate(leaves)
        ]
        for i, x in zip(places, tensors, strict=True):
            values[i] = x if twin == "right" else Spoilt.apply(x, twin, factor)
        first, rest, keywords = pytree.tree_unflatten(values, spec)
        result = given.output_process_fn_grad(op.gradcheck_wrapper(op.get_op(), first, *rest, **keywords))
        return tuple(y.to_dense() for y in pytree.tree_leaves(result) if torch.is_tensor(y))

    if not args or any(x.layout != torch.strided or x.isnan().any() for x in args):
        return None
    outputs = [y for y in call(*args) if y.requires_grad]
    if not any(y.isfinite().any() for y in outputs):
        return None
    # A cast to 16 bits is held to their resolution.
    factor = 1.25 if any(y.real.itemsize == 2 for y in outputs) else 1.01
    gradients = torch.autograd.grad(outputs, args, [torch.randn_like(y) for y in outputs], allow_unused=True)
    moves = any(
        g is not None and (g.to_dense().abs().nan_to_num(0, 0) > LEAST_GRADIENT).any() for g in gradients
    )

    moves &= _MOVES.setdefault((op.full_name, index), moves)  # Rounding in float32 can pass for a gradient.

    def peer(fn):
        fast = sum(x.numel() for x in args) > _FAST
        # After a failure in fast mode it would fill in the whole Jacobian, only to word its message.
        with mock.patch.object(
            sys.modules["torch.autograd.gradcheck"], "_run_slow_mode_and_get_error", lambda *_, **__: ""
        ):
            return (
                "pass"
                if torch.autograd.gradcheck(fn, args, fast_mode=fast, raise_exception=False)
                else "fail"
            )

    return Sample(op.full_name, index, dtype, args, moves, lambda twin: partial(call, twin=twin), peer)
