"""PyTorch's tensors and autograd."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from traceback import walk_tb
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad
from torch.autograd.graph import get_gradient_edge

from gradcheck.backends.adapters.frameworks import torch_autodiff
from gradcheck.check.functions.libraries import Forward, Library, Tensors, Watched
from gradcheck.check.functions.programs import Survey
from gradcheck.check.functions.torch_loans import Loans
from gradcheck.check.functions.torch_program import Surveyor, TorchProgram
from gradcheck.numeric import Array


class TorchLibrary(Library):
    """Autograd is asked about the caller's own tensors, with their hooks, strides and history."""

    name = "PyTorch"
    has_autodiff = shows_operations = True

    def __init__(self) -> None:
        super().__init__()
        self.loans = Loans()

    def to_array(self, tensor: Any) -> Array:
        return torch_autodiff.to_numpy(tensor) if torch.is_tensor(tensor) else super().to_array(tensor)

    def make(self, array: Array, like: Any = None) -> Any:
        tensor = torch_autodiff.array(array)
        if isinstance(like, np.ndarray) and not like.flags.c_contiguous:
            steps = [stride // like.itemsize for stride in like.strides]
            if not like.size or min(steps, default=0) < 0:
                return tensor
            size = 1 + sum(step * (length - 1) for step, length in zip(steps, like.shape, strict=True))
            return _laid_out(tensor, torch.zeros(size).as_strided(like.shape, steps))
        if not torch.is_tensor(like):
            return tensor
        tensor = _laid_out(tensor if like.is_cpu else tensor.to(like.device), self.loans.original(like))
        if self.loans.is_held(like):
            like.data = tensor
            return like
        return _in_place_of(like, tensor)

    def beside(self, array: Array, tensor: Any, layout: Array | None = None) -> Any:
        made = self.make(array, layout)
        if not torch.is_tensor(tensor) or tensor.is_cpu:
            return made
        memory = made.as_strided((made.untyped_storage().nbytes() // made.element_size(),), (1,), 0)
        return memory.to(tensor.device).as_strided(made.shape, made.stride(), made.storage_offset())

    def borrow(self, tensor: Any) -> None:
        if torch.is_tensor(tensor):
            self.loans.borrow(tensor)
        else:
            super().borrow(tensor)

    def own(self, tensors: Tensors) -> Tensors:
        if not tensors:
            return tensors
        borrowed = {name: x for name, x in tensors.items() if self.loans.is_borrowed(x)}
        self.loans.renew(borrowed.values())
        others = super().own({name: x for name, x in tensors.items() if name not in borrowed})
        return {name: x if name in borrowed else others[name] for name, x in tensors.items()}

    def reset(self) -> None:
        self.loans.reset()

    @contextmanager
    def session(self) -> Iterator[None]:
        with (
            super().session(),
            torch.random.fork_rng([]),
            torch.inference_mode(False),
            torch.enable_grad(),
            self.loans.lasting(),
        ):
            yield

    def watch(
        self, run: Forward, tensors: Tensors, variables: Sequence[str], at: Callable[[bool], Tensors]
    ) -> Watched:
        # In-place work on a tensor that has a history would add to the caller's graph.
        has_history = any(self.loans.is_borrowed(x) and not x.is_leaf for x in tensors.values())
        with torch.no_grad() if has_history else nullcontext():
            call = Surveyor(run, tensors, variables)
        outputs = {name: y.detach().clone() if torch.is_tensor(y) else y for name, y in call.outputs.items()}
        stepping = self._tolerant(run, variables)
        self.loans.watch(call.outside, lambda: stepping(at(True)))
        return outputs, TorchProgram(stepping, at, variables, call.survey) if call.is_followed else None

    def survey(self, run: Forward, tensors: Tensors, variables: Sequence[str]) -> Survey:
        return Surveyor(run, tensors, variables).survey

    def capture(self, run: Forward, tensors: Tensors, originals: Tensors) -> None:
        """Find the arguments that a function also reads from its closure. These have to be moved in place."""
        marked = [x for x in originals.values() if self.is_traced(x) and not self.loans.is_held(x)]
        try:
            outputs = self._tolerant(run, list(originals))(tensors) if marked else {}
        except Exception:  # It takes no other objects.
            reached = {get_gradient_edge(x).node for x in marked}
        else:
            reached = _nodes_behind(filter(self.is_traced, outputs.values()))
        for x in marked:
            if get_gradient_edge(x).node in reached:
                self.loans.borrow(x, held=True)

    def plain(self, output: Any) -> Any:
        if not torch.is_tensor(output):
            return output
        dense = output if output.layout == torch.strided else output.to_dense()
        return torch.view_as_real(dense) if dense.dtype == torch.complex32 else dense

    def for_steps(self, run: Forward, variables: Sequence[str]) -> list[Forward]:
        """A function may call autograd on its arguments, or take another path without it."""
        return [
            torch.no_grad()(run),
            lambda tensors: run(tensors | {x: self.differentiable(tensors[x]) for x in variables}),
        ]

    def differentiable(self, tensor: Any) -> Any:
        if not torch.is_tensor(tensor) or tensor.requires_grad:
            return tensor
        is_ours = not self.loans.is_borrowed(tensor)
        return (tensor if is_ours else _in_place_of(tensor, tensor.detach())).requires_grad_()

    def is_traced(self, output: Any) -> bool:
        return bool(getattr(output, "requires_grad", False))

    def pullback(
        self, run: Forward, tensors: Tensors, variables: Sequence[str], graph: bool = False
    ) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
        with torch.enable_grad():
            starts = {name: self._start(tensors[name]) for name in variables}
            edges = {name: get_gradient_edge(start) for name, (start, _) in starts.items()}
            try:
                outputs = run(tensors | {name: given for name, (_, given) in starts.items()})
            except RuntimeError:  # It may write into its arguments, which autograd forbids for a leaf.
                copies = {name: x if self.loans.is_held(x) else x.clone() for name, (x, _) in starts.items()}
                outputs = run(tensors | copies)
        restore = self.loans.snapshot()

        def back(cotangents: Tensors) -> Tensors:
            restore()
            ends = {name: y for name, y in outputs.items() if self.is_traced(y)}
            seeds = {name: cotangents[name] for name in ends if name in cotangents}
            if not seeds:
                return _without_cotangents([*ends.values()], edges)
            return _gradients([ends[name] for name in seeds], edges, [*seeds.values()], graph)

        return outputs, back

    def pushforward(self, run: Forward, tensors: Tensors, tangents: Tensors) -> tuple[Tensors, Tensors]:
        with forward_ad.dual_level():
            duals = {name: self._dual(tensors[name], tangent) for name, tangent in tangents.items()}
            return {}, {name: forward_ad.unpack_dual(y).tangent for name, y in run(tensors | duals).items()}

    def _start(self, tensor: Any) -> tuple[Any, Any]:
        """Where a variable's gradient is read, and what the function gets for it."""
        if self.loans.is_borrowed(tensor) and not tensor.is_leaf and not self.loans.is_held(tensor):
            start = _in_place_of(tensor, tensor.detach()).requires_grad_()
            return start, _in_place_of(tensor, start.view_as(start), hooks=False)
        start = self.differentiable(tensor)
        return start, start

    def _dual(self, tensor: Any, tangent: Any) -> Any:
        if not self.loans.is_held(tensor):
            return _in_place_of(tensor, forward_ad.make_dual(_apart(tensor), tangent), hooks=False)
        with torch.no_grad():
            return tensor.copy_(forward_ad.make_dual(tensor.detach().clone(), tangent))

    def _tolerant(self, run: Forward, variables: Sequence[str]) -> Forward:
        """A function may call autograd on its arguments."""

        def call(tensors: Tensors) -> Tensors:
            try:
                return run(tensors)
            except RuntimeError:
                return run(tensors | {name: self.differentiable(tensors[name]) for name in variables})

        return call


def _gradients(ends: Sequence[Any], edges: Tensors, seeds: Sequence[Any], graph: bool = False) -> Tensors:
    try:
        found = torch.autograd.grad(
            ends,
            [*edges.values()],
            seeds,
            retain_graph=True,
            create_graph=graph,
            allow_unused=True,
            is_grads_batched=any(seed.ndim > y.ndim for seed, y in zip(seeds, ends, strict=True)),
        )
    except RuntimeError:
        if any(node.name() == "CheckpointFunctionBackward" for node in _nodes_behind(ends)):
            raise NotImplementedError(
                "a reentrant checkpoint gives its gradients only to .grad; pass use_reentrant=False"
            ) from None
        raise
    return dict(zip(edges, found, strict=True))


def _without_cotangents(ends: Sequence[Any], edges: Tensors) -> Tensors:
    """Autograd's own node for this hands every backward an absent cotangent."""
    ends = [torch._C._functions.UndefinedGrad()(y) for y in ends]  # type: ignore[attr-defined, unused-ignore]
    try:
        return _gradients(ends, edges, [*map(torch.zeros_like, ends)]) if ends else dict.fromkeys(edges)
    except Exception as error:
        files = [frame.f_code.co_filename for frame, _ in walk_tb(error.__traceback__)]
        if torch.autograd.function.__file__ in files or files[-1] == torch.autograd.graph.__file__:
            raise
        return dict.fromkeys(edges)  # It is a hook that expects a gradient, and no backward.


def _in_place_of(like: Any, tensor: Any, *, hooks: bool = True) -> Any:
    """A tensor with the class, the attributes and the hooks of another."""
    if type(like) is not torch.Tensor and type(like).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        tensor = tensor.as_subclass(type(like))
    vars(tensor).update(vars(like))
    if hooks:
        for hook in (like._backward_hooks or {}).values():
            tensor.requires_grad_().register_hook(hook)
    return tensor


def _nodes_behind(outputs: Iterable[Any]) -> set[Any]:
    seen, pending = set(), [get_gradient_edge(y).node for y in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return seen


def _apart(tensor: Any) -> Any:
    """Elements that share their memory cannot have tangents of their own."""
    return tensor.contiguous() if torch._debug_has_internal_overlap(tensor) == 1 else tensor


def _laid_out(tensor: Any, like: Any) -> Any:
    """The values with the strides of `like`, and with what lies between and around its elements."""
    if like.layout != torch.strided or not like.numel():
        return tensor
    size = like.untyped_storage().nbytes() // like.element_size()
    if like.stride() == tensor.stride() and size == like.numel():
        return tensor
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
