"""PyTorch's tensors, autograd and modules."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from gradcheck.check.functions.libraries import Forward, Library, Tensors
from gradcheck.numeric import Array

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class _Sizes(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.sizes: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.sizes += [
            y.numel() for y in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(y)
        ]
        return result


class Torch(Library):
    name = "PyTorch"
    has_autodiff = True

    def __init__(self) -> None:
        self._captured: dict[int, tuple[Any, Any]] = {}

    def to_array(self, tensor: Any) -> Array:
        if not torch.is_tensor(tensor):
            return super().to_array(tensor)
        if tensor.layout != torch.strided:
            tensor = tensor.detach().to_dense()
        if tensor._is_zerotensor():
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.float().numpy(force=True).astype(_BFLOAT16))
        return np.asarray(tensor.numpy(force=True))

    def make(self, array: Array, like: Any = None) -> Any:
        if array.dtype == _BFLOAT16:
            tensor = torch.from_numpy(array.astype(np.float32)).bfloat16()
        else:
            tensor = torch.from_numpy(np.array(array, order="C"))
        if isinstance(like, np.ndarray) and not like.flags.c_contiguous:
            steps = [stride // like.itemsize for stride in like.strides]
            if not like.size or min(steps, default=0) < 0:
                return tensor
            size = 1 + sum(step * (length - 1) for step, length in zip(steps, like.shape, strict=True))
            return _laid_out(tensor, torch.zeros(size).as_strided(like.shape, steps))
        if not torch.is_tensor(like):
            return tensor
        tensor = _laid_out(tensor if like.is_cpu else tensor.to(like.device), like)
        if id(like) in self._captured:
            like.data = tensor
            return like
        for hook in (like._backward_hooks or {}).values():
            tensor.requires_grad_().register_hook(hook)
        return tensor

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            with (
                super().session(),
                torch.random.fork_rng([]),
                torch.inference_mode(False),
                torch.enable_grad(),
            ):
                yield
        finally:
            for tensor, data in self._captured.values():
                tensor.data = data

    def capture(self, outputs: Tensors, originals: Sequence[Any]) -> None:
        """Find the arguments that a function reads from its closure. These have to be moved in place."""
        traced = [y for y in outputs.values() if self.is_traced(y)]
        originals = [x for x in originals if self.is_traced(x)]
        if traced and originals:
            seeds = [torch.ones_like(y) for y in traced]
            found = torch.autograd.grad(traced, originals, seeds, allow_unused=True, retain_graph=True)
            self._captured |= {
                id(x): (x, x.data) for x, it in zip(originals, found, strict=True) if it is not None
            }

    def sizes(self, run: Forward, tensors: Tensors) -> tuple[Tensors, list[int]]:
        with _Sizes() as mode:
            return run(tensors), mode.sizes

    def plain(self, output: Any) -> Any:
        if not torch.is_tensor(output):
            return output
        dense = output if output.layout == torch.strided else output.to_dense()
        return torch.view_as_real(dense) if dense.dtype == torch.complex32 else dense

    def for_steps(self, run: Forward, variables: Sequence[str]) -> list[Forward]:
        """A function may call autograd on its arguments, or take another path without it."""
        return [run, lambda tensors: run(tensors | {x: self.differentiable(tensors[x]) for x in variables})]

    def differentiable(self, tensor: Any) -> Any:
        return tensor if not torch.is_tensor(tensor) or tensor.requires_grad else tensor.requires_grad_()

    def is_traced(self, output: Any) -> bool:
        return bool(getattr(output, "requires_grad", False))

    def pullback(
        self, run: Forward, tensors: Tensors, variables: Sequence[str], graph: bool = False
    ) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
        leaves = {name: self.differentiable(tensors[name]) for name in variables}
        # A function may write into its arguments, which autograd forbids for a leaf.
        copies = {
            name: x.clone()
            for name, x in leaves.items()
            if x.is_contiguous() and not x.storage_offset() and id(x) not in self._captured
        }
        outputs = run(
            tensors | {name: x for name, x in copies.items() if x.stride() == leaves[name].stride()}
        )

        def back(cotangents: Tensors) -> Tensors:
            ends = {name: y for name, y in outputs.items() if self.is_traced(y)}
            seeds = {name: cotangents[name] for name in ends if name in cotangents}
            if not seeds:  # Autograd's own node for this hands every backward an absent cotangent.
                ends = {name: torch._C._functions.UndefinedGrad()(y) for name, y in ends.items()}  # type: ignore[attr-defined, unused-ignore]
                seeds = {name: torch.zeros_like(y) for name, y in ends.items()}
            if not seeds:
                return dict.fromkeys(leaves)
            batched = any(seed.ndim > ends[name].ndim for name, seed in seeds.items())
            found = torch.autograd.grad(
                [ends[name] for name in seeds],
                [*leaves.values()],
                [*seeds.values()],
                retain_graph=True,
                create_graph=graph,
                allow_unused=True,
                is_grads_batched=batched,
            )
            return dict(zip(leaves, found, strict=True))

        return outputs, back

    def pushforward(self, run: Forward, tensors: Tensors, tangents: Tensors) -> Tensors:
        with forward_ad.dual_level():
            duals = {name: forward_ad.make_dual(_apart(tensors[name]), it) for name, it in tangents.items()}
            return {name: forward_ad.unpack_dual(y).tangent for name, y in run(tensors | duals).items()}


def _apart(tensor: Any) -> Any:
    """Elements that share their memory cannot have tangents of their own."""
    return tensor.contiguous() if torch._debug_has_internal_overlap(tensor) == 1 else tensor


def _laid_out(tensor: Any, like: Any) -> Any:
    """The values with the strides of `like`, and with what lies between and around its elements."""
    if (
        like.layout != torch.strided
        or not like.numel()
        or (like.stride() == tensor.stride() and not like._is_view())
    ):
        return tensor
    size = like.untyped_storage().nbytes() // like.element_size()
    memory = like.detach().as_strided((size,), (1,), 0).to(tensor.dtype, copy=True)
    places = torch.arange(size, device=like.device).as_strided(
        like.shape, like.stride(), like.storage_offset()
    )
    memory[places] = tensor
    view = memory.as_strided(like.shape, like.stride(), like.storage_offset()).detach()
    return view if torch.equal(view, tensor) else tensor  # Elements that share memory cannot move apart.


def sparse_values(tensor: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The stored values of a sparse tensor, and the function that makes such a tensor of others."""
    coo = tensor.detach().to_sparse_coo().coalesce() if not tensor.is_sparse else tensor.detach().coalesce()

    def rebuild(values: Any) -> Any:
        made = torch.sparse_coo_tensor(coo.indices(), values, coo.shape, is_coalesced=True)
        return made if tensor.is_sparse else made.to_sparse(layout=tensor.layout)

    return coo.values().clone().requires_grad_(tensor.requires_grad), rebuild


class ModuleCopies:
    """Runs a module with other parameters and buffers, on a copy for each dtype."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.parameters: Tensors = dict(module.named_parameters())
        self.buffers: Tensors = dict(module.named_buffers())
        self._copies: dict[Any, Any] = {}
        names = {id(x): name for name, x in (self.parameters | self.buffers).items()}
        self._places = [
            (path, table, key, names[id(x)])
            for path, part in module.named_modules()
            for table in ("_parameters", "_buffers")
            for key, x in getattr(part, table).items()
            if x is not None
        ]

    def __call__(self, tensors: Tensors, *args: Any) -> Any:
        kind = frozenset(getattr(x, "dtype", None) for x in tensors.values())
        if kind not in self._copies:
            held = [x for part in self._module.modules() for x in vars(part).values() if torch.is_tensor(x)]
            memo = {id(x): x.detach().clone() for x in held}
            memo |= {id(x): x for x in (*self.parameters.values(), *self.buffers.values())}
            self._copies[kind] = dict(copy.deepcopy(self._module, memo).named_modules())
        parts = self._copies[kind]
        for path, table, key, name in self._places:
            own = (
                tensors[name] if name in tensors else (self.buffers | self.parameters)[name].detach().clone()
            )
            getattr(parts[path], table)[key] = own
        return parts[""](*args)
