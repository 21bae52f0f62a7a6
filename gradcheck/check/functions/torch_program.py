"""A PyTorch function as the operations that its dispatcher sees.

The function always runs in its own types, so that autocast, draws and its own checks see what they would.
Beside each storage that depends on a variable stands a shadow in float64, on which each operation runs again.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from gradcheck.check.functions.libraries import Forward, Tensors
from gradcheck.check.functions.programs import Interim, Paths, Survey, Visit
from gradcheck.numeric import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Array, Precision

_PRECISIONS = {
    **dict.fromkeys([torch.float64, torch.complex128], FLOAT64),
    **dict.fromkeys([torch.float32, torch.complex64], FLOAT32),
    **dict.fromkeys([torch.float16, torch.complex32], FLOAT16),
    torch.bfloat16: BFLOAT16,
}
_PLAIN = torch.Tensor.__torch_dispatch__
Handler = Callable[[Any, Sequence[Any], dict[str, Any]], Any]


@cache
def _mode_class(hides_from_compiler: bool) -> Any:
    """Hiding a mode from torch.compile imports the compiler, which takes longer than most checks."""

    class Mode(TorchDispatchMode):  # type: ignore[misc]
        def __init__(self, handle: Handler) -> None:
            super().__init__()
            self._handle = handle

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return hides_from_compiler

        @classmethod
        def ignore_compile_internals(cls) -> bool:
            return True  # Otherwise a compiled function would fall back to eager mode.

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._handle(func, args, kwargs or {})

    return Mode


def _dispatching_to(handle: Handler) -> AbstractContextManager[object]:
    return _mode_class("torch._dynamo" in sys.modules)(handle)


def _key(tensor: Any) -> int | None:
    """What tensors that share their memory have in common."""
    is_plain = type(tensor).__torch_dispatch__ is _PLAIN and not (tensor.is_nested or tensor._is_zerotensor())
    return torch._C._storage_address(tensor) if is_plain and torch._C._has_storage(tensor) else None  # type: ignore[attr-defined, unused-ignore]


def _leaves(arguments: Iterable[Any]) -> Iterator[Any]:
    """An operation's arguments and results nest no deeper than one list."""
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from argument
        else:
            yield argument


def _tensors(arguments: Iterable[Any]) -> list[Any]:
    return [x for x in _leaves(arguments) if isinstance(x, torch.Tensor)]


def _results(result: Any) -> list[Any]:
    return _tensors(result if isinstance(result, tuple) else [result])


@cache
def _computes(func: Any) -> bool:
    """Whether an operation's results depend on the values of its tensors, and are no views of them."""
    name = func.overloadpacket.__name__
    reads_sizes = name.endswith("_like") or name.startswith("new_")
    return not (func.is_view or reads_sizes or torch.Tag.inplace_view in func.tags)


class Surveyor:
    """Follows the variables through one call."""

    def __init__(
        self, run: Forward, tensors: Tensors, variables: Sequence[str], *, constants: bool = False
    ) -> None:
        self._paths: dict[int | None, Paths] = {}
        self._seen: dict[int | None, Any] = {}
        self._count = len(variables)
        self._detached: dict[int, Any] = {}
        """By identity: the views through which no gradient flows."""
        self._sizes: list[int] = []
        self._types: set[Precision | None] = set()
        self.is_followed = True
        """Whether every value that depends on a variable is a plain tensor."""
        self._notes_constants = constants
        self.constants: list[tuple[object, list[Any]]] = []
        """If they are asked for: for each operation that depends on a variable, its floats that do not."""
        self.outside: list[tuple[Any, Any]] = []
        """The tensors that were there before the call, each with a copy of its values then."""
        for index, name in enumerate(variables):
            start = Paths({_PRECISIONS[tensors[name].dtype]: 1 << index})
            self._mark(tensors[name], [start])
        with _dispatching_to(self._handle):
            self.outputs = run(tensors)
        floats = {name: y for name, y in self.outputs.items() if torch.is_tensor(y)}
        self.constants.append((None, self._unfollowed([*self.outputs.values()])))
        ends = {name: self._paths_of(y, _key(y)) for name, y in floats.items()}
        self.survey = Survey.of(variables, ends, self._sizes, filter(None, self._types))

    def _handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        followed = []
        for x in _tensors((*args, *kwargs.values())):
            if (key := _key(x)) in self._paths:
                followed.append((x, key))
            elif key is not None and key not in self._seen:
                self._seen[key] = x
                self.outside.append((x, x.detach().clone()))
        sources = [self._paths_of(x, key) for x, key in followed] if _computes(func) else []
        if sources and self._notes_constants:
            # What an operation writes into may hold anything before, and is followed from here on.
            written = _tensors([*args[:1], kwargs.get("out")]) if func._schema.is_mutable else []
            given = _leaves((*args, *kwargs.values()))
            self.constants.append(
                (func, self._unfollowed([x for x in given if not any(x is y for y in written)]))
            )
        result = func(*args, **kwargs)
        for y in _results(result):
            if sources:
                self._mark(y, sources)
                self._sizes.append(y.numel())
            elif followed and func.is_view:
                self._view(func, followed[0][0], y)
            else:
                self._seen.setdefault(_key(y), y)
        return result

    def _view(self, func: Any, base: Any, view: Any) -> None:
        # A float's bits have no counterpart in float64.
        if base.dtype in _PRECISIONS and _real_type(view.dtype) != _real_type(base.dtype):
            self.is_followed = False
        # Inside the forward of an autograd.Function, its own backward decides what flows.
        if id(base) in self._detached or (func is torch.ops.aten.detach.default and torch.is_grad_enabled()):
            self._detached[id(view)] = view

    def _paths_of(self, tensor: Any, key: int | None) -> Paths:
        paths = self._paths.get(key) or Paths()
        return paths.detached(self._count) if id(tensor) in self._detached else paths

    def _mark(self, tensor: Any, sources: Sequence[Paths]) -> None:
        if (key := _key(tensor)) is None:
            self.is_followed &= tensor._is_zerotensor()
            return
        precision, self._seen[key] = _PRECISIONS.get(tensor.dtype), tensor
        self._types.add(precision)
        earlier = [self._paths[key]] if key in self._paths else []
        self._paths[key] = Paths.through([*sources, *earlier], precision) if precision else Paths()

    def _unfollowed(self, values: Sequence[Any]) -> list[Any]:
        numbers = [x for x in values if isinstance(x, float | complex | np.ndarray | np.inexact)]
        tensors = [x for x in values if torch.is_tensor(x) and x.dtype in _PRECISIONS and _key(x) is not None]
        return numbers + [x for x in tensors if _key(x) not in self._paths]


class TorchProgram:
    """`at(True)` gives new tensors at the point, and `at(False)` at another."""

    is_compiled = False

    def __init__(
        self, run: Forward, at: Callable[[bool], Tensors], variables: Sequence[str], survey: Survey
    ) -> None:
        self._run, self._at, self._variables, self.survey = run, at, variables, survey

    @cached_property
    def is_whole(self) -> bool:
        """What leaves the dispatcher and comes back looks like a constant, but changes with the point."""
        try:
            calls = [
                Surveyor(self._run, self._at(is_own), self._variables, constants=True)
                for is_own in (True, False)
            ]
        except Exception:
            return False
        for (func, here), (other, there) in zip(*(call.constants for call in calls), strict=False):
            if func is not other:
                break
            if len(here) != len(there) or not all(map(_are_equal, here, there)):
                return False
        return all(call.is_followed for call in calls)

    def run(self, variables: Mapping[str, Array], visit: Visit | None) -> Mapping[str, Array]:
        tensors, shadows = self._at(True), _Shadows(visit)
        for name, values in variables.items():
            if torch._debug_has_internal_overlap(tensors[name]) == 1:
                tensors[name] = tensors[name].contiguous()
            shadows.store(tensors[name], torch.from_numpy(np.array(values)))
        with _dispatching_to(shadows.handle):
            outputs = self._run(tensors)
        return {name: shadows.wide(torch.as_tensor(y)).numpy(force=True) for name, y in outputs.items()}


def _are_equal(one: Any, other: Any) -> bool:
    one, other = torch.as_tensor(one).detach(), torch.as_tensor(other).detach()
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


class _Shadows:
    def __init__(self, visit: Visit | None) -> None:
        self._visit = visit
        self._memory: dict[int | None, tuple[Any, Any]] = {}
        """By storage: a tensor that keeps it alive, and its shadow if it holds floats."""
        self._count, self._links, self._was_by_hand = 0, 0, False

    def handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not _computes(func) or not any(
            _key(x) in self._memory for x in _tensors((*args, *kwargs.values()))
        ):
            return func(*args, **kwargs)
        writes = func._schema.is_mutable
        wide_args, wide_kwargs = tree_map(lambda x: self.wide(x, copy=writes), (args, kwargs))
        draws = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        precise = func(*wide_args, **wide_kwargs)
        if draws is not None:
            torch.set_rng_state(draws)
        result = func(*args, **kwargs)
        # Autograd is off inside the forward of an autograd.Function.
        by_hand = not torch.is_grad_enabled()
        self._links += by_hand and not self._was_by_hand
        self._was_by_hand = by_hand
        pairs = list(zip(_results(result), _results(precise), strict=True))
        decides = not any(rounded.dtype in _PRECISIONS for rounded, _ in pairs)
        for rounded, wide in pairs:
            interim = Interim(
                self._count, _PRECISIONS.get(rounded.dtype), self._links if by_hand else None, decides
            )
            self._count += 1
            if (
                self._visit
                and _key(rounded) is not None
                and (interim.precision or not rounded.is_floating_point())
            ):
                values = self._visit(interim, wide.numpy(force=True), partial(_as_array, rounded))
                wide = torch.from_numpy(np.array(values))
            self.store(rounded, wide)
        return result

    def wide(self, value: Any, copy: bool = False) -> Any:
        """An argument as the precise operation takes it."""
        if isinstance(value, torch.dtype):
            return _wide_type(value)
        if not torch.is_tensor(value):
            return value
        kept, shadow = self._memory.get(_key(value), (None, None))
        if shadow is None or _real_type(value.dtype) != _real_type(kept.dtype):
            return _widened(value, copy)
        return _view(shadow, value)

    def store(self, rounded: Any, wide: Any) -> None:
        """Make a tensor's shadow hold some values. One that is no float takes them itself."""
        if (key := _key(rounded)) is None:
            return
        if rounded.shape != wide.shape:
            raise ValueError("an operation gives another shape in float64")
        if rounded.dtype not in _PRECISIONS:
            self._memory.setdefault(key, (rounded, None))
            rounded.data.copy_(wide)
            return
        memory = torch.empty(0, dtype=_real_type(rounded.dtype), device=rounded.device).set_(
            rounded.untyped_storage()
        )
        if (shadow := self._memory.get(key, (None, None))[1]) is None or len(shadow) < len(memory):
            shadow = memory.to(torch.float64, copy=True)
            self._memory[key] = rounded, shadow
        view = _view(shadow, rounded)
        if view.data_ptr() != wide.data_ptr():
            view.copy_(wide)


def _real_type(dtype: Any) -> Any:
    return dtype.to_real() if dtype.is_complex else dtype


def _wide_type(dtype: Any) -> Any:
    return dtype if dtype not in _PRECISIONS else torch.complex128 if dtype.is_complex else torch.float64


def _widened(tensor: Any, copy: bool = False) -> Any:
    return tensor.detach().to(_wide_type(tensor.dtype), copy=copy)


def _as_array(tensor: Any) -> Array:
    return _widened(tensor).numpy(force=True)


def _view(shadow: Any, like: Any) -> Any:
    memory = (
        torch.view_as_complex(shadow[: len(shadow) // 2 * 2].view(-1, 2)) if like.is_complex() else shadow
    )
    view = memory.as_strided(like.shape, like.stride(), like.storage_offset())
    view = view.conj() if like.is_conj() else view
    return view._neg_view() if like.is_neg() else view
