"""The caller's own tensors and modules, which a check uses and gives back as they were."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from gradcheck.check.functions.libraries import Tensors


class Loans:
    """A borrowed tensor keeps its identity, class and flags, but during a check its memory is ours."""

    def __init__(self) -> None:
        self._data: dict[int, tuple[Any, Any]] = {}
        """By identity: each tensor, and the memory that it came with."""
        self._copies: dict[int, Any] = {}
        """By identity: the memory that a tensor got from `renew`."""
        self._held: set[int] = set()
        self._running: list[tuple[Any, Any]] = []
        self._attributes: list[tuple[Any, Any]] = []

    def borrow(self, tensor: Any, *, held: bool = False) -> None:
        """A tensor is `held` if the function may reach it by another way than as an argument."""
        if tensor.layout == torch.strided and not tensor.is_inference():
            self._data.setdefault(id(tensor), (tensor, tensor.data))
            if held:
                self._held.add(id(tensor))

    def borrow_module(self, module: Any) -> None:
        """Its attributes, and the items of those that are containers, are put back before each call."""
        for part in module.modules():
            containers = [vars(part), *(x for x in vars(part).values() if isinstance(x, dict | list | set))]
            self._attributes += [(container, container.copy()) for container in containers]

    def is_borrowed(self, tensor: Any) -> bool:
        return id(tensor) in self._data

    def is_held(self, tensor: Any) -> bool:
        return id(tensor) in self._held

    def original(self, tensor: Any) -> Any:
        """The values and the layout that a tensor came with."""
        return self._data[id(tensor)][1] if id(tensor) in self._data else tensor

    def renew(self, tensors: Iterable[Any]) -> None:
        """Give borrowed tensors new memory with their own values. Those that shared theirs still do."""
        copies: dict[int, Any] = {}
        tensors = [*tensors]
        stale = {self.original(x).untyped_storage()._cdata for x in tensors if not self._is_intact(x)}
        if not stale:
            return
        for tensor in tensors:
            data = self.original(tensor)
            storage = data.untyped_storage()
            if storage._cdata not in stale:
                continue
            if storage._cdata not in copies:
                copies[storage._cdata] = storage.clone()
            fresh = data.new_empty(0).set_(
                copies[storage._cdata], data.storage_offset(), data.shape, data.stride()
            )
            fresh = fresh.conj() if data.is_conj() else fresh
            tensor.data = fresh._neg_view() if data.is_neg() else fresh
            self._copies[id(tensor)] = tensor.data

    def _is_intact(self, tensor: Any) -> bool:
        """Whether it still has the memory that it last got, with its own values in it."""
        copy = self._copies.get(id(tensor))
        return copy is not None and tensor.is_set_to(copy) and torch.equal(copy, self.original(tensor))

    def watch(self, outside: Sequence[tuple[Any, Any]], call_again: Callable[[], object]) -> None:
        """Find running statistics among the tensors that a call has met, each given with its values before.

        One that only the first call changes has been set up, and stays so.
        """
        changed = [(x, before, x.detach().clone()) for x, before in outside if not _is_unchanged(x, before)]
        if changed:
            call_again()
            self._running += [(x, before) for x, before, after in changed if not _is_unchanged(x, after)]

    def reset(self) -> None:
        """Undo what earlier calls have done to modules and to running statistics."""
        for container, items in self._attributes:
            if container or items:
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(items)
        for tensor, before in self._running:
            tensor.data.copy_(before)
        torch.clear_autocast_cache()

    def snapshot(self) -> Callable[[], None]:
        """The function that gives every borrowed tensor the memory again that it has now."""
        now = [(tensor, tensor.data) for tensor, _ in self._data.values()]

        def restore() -> None:
            for tensor, data in now:
                tensor.data = data

        return restore

    @contextmanager
    def lasting(self) -> Iterator[None]:
        tensors = tuple(tensor for tensor, _ in self._data.values())
        gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
        give_back = self.snapshot()
        with torch.autograd._unsafe_preserve_version_counter(tensors):
            try:
                for tensor, _ in gradients:
                    tensor.grad = None
                self.renew(tensors)
                yield
            finally:
                self.reset()
                give_back()
                for tensor, gradient in gradients:
                    tensor.grad = gradient


def _is_unchanged(tensor: Any, before: Any) -> bool:
    if tensor.shape != before.shape or tensor.dtype != before.dtype:
        return True  # It has become another tensor, whose values cannot be put back.
    return torch.equal(tensor, before) or bool(
        ((tensor == before) | ((tensor != tensor) & (before != before))).all()
    )


def state_of(module: Any) -> Tensors:
    """A module's parameters and buffers, and the tensors among its plain attributes."""
    plain = {
        f"{path}.{name}".lstrip("."): value
        for path, part in module.named_modules()
        for name, value in vars(part).items()
        if torch.is_tensor(value) and value.is_leaf
    }
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    known = set(map(id, state.values()))
    return state | {name: value for name, value in plain.items() if id(value) not in known}


def call_with_state(module: Any, state: Tensors, arguments: Sequence[Any]) -> Any:
    """Run a module with the tensors of another where their names agree, and with copies of its others."""
    own = {
        name: x.detach().to(torch.float64 if x.is_floating_point() else x.dtype, copy=True)
        for name, x in state_of(module).items()
    }
    return torch.func.functional_call(
        module, {name: state.get(name, x) for name, x in own.items()}, tuple(arguments)
    )
