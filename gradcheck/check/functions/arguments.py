"""Taking apart the arguments and results of a user's function, its vjp and its jvp."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import Forward, Library, Tensors, library_of, package_of, real_parts
from gradcheck.check.functions.names import argument_names
from gradcheck.check.functions.trees import Rebuild, flatten, holds_numbers
from gradcheck.check.inputs import as_array
from gradcheck.errors import InputError


def is_torch_module(fn: object) -> bool:
    return package_of(fn) == "torch" and hasattr(fn, "named_parameters")


def flat_function(
    fn: Callable[..., Any],
    inputs: object,
    *,
    wrt: object = None,
    weights: bool = False,
    vjp: Callable[..., Any] | None = None,
    jvp: Callable[..., Any] | None = None,
    reference: Callable[..., Any] | None = None,
    primal: Callable[..., Any] | None = None,
    library: Library | None = None,
) -> FlatFunction:
    """Take apart the arguments of a function or a module. `primal` gives its outputs as `vjp` or `jvp` do."""
    if inputs is None:
        raise InputError("a function needs its inputs: gradcheck(fn, (x, y))")
    several = isinstance(inputs, list) and all(hasattr(item, "shape") for item in inputs)
    given = (
        [*inputs] if isinstance(inputs, tuple | list) and (several or isinstance(inputs, tuple)) else [inputs]
    )
    arguments = _Arguments(fn, given, library, vjp is not None or jvp is not None)
    flat = arguments.flat(wrt, weights, vjp, jvp)
    return replace(
        flat,
        reference=reference and arguments.in_place_of_it(reference),
        primal=primal and arguments.in_place_of_it(primal),
    )


class _Arguments:
    def __init__(
        self, fn: Callable[..., Any], given: Sequence[Any], library: Library | None, own: bool
    ) -> None:
        is_module = is_torch_module(fn)
        if (package_of(fn) == "torch" and not is_module) or isinstance(fn, type):
            fn = getattr(fn, "apply", fn)  # An autograd.Function.
        names = argument_names(fn.forward if is_module else fn, len(given))  # type: ignore[attr-defined]
        self.trees = {name: flatten(x, name) for name, x in zip(names, given, strict=True)}
        leaves = {path: x for own_leaves, _ in self.trees.values() for path, x in own_leaves.items()}
        self.library = library or library_of([*leaves.values(), fn] if is_module else leaves.values())
        self.fn = fn
        self.library.borrow_function(fn)
        self.converters: dict[str, Callable[[Any], Any]] = {}
        self.state: Tensors | None = None
        """A module's tensors."""
        is_torch = self.library.name == "PyTorch"
        if is_torch:
            leaves |= self._from_torch(leaves, is_module)
        # Autograd follows tensors alone. With a derivative of its own, a function gets arrays for numbers.
        usable = {path: x for path, x in leaves.items() if own or not is_torch or package_of(x) == "torch"}
        if self.library.has_autodiff and not (own or self.library.shows_operations):
            # Beside arrays, a Python number is a setting, as it is for PyTorch.
            numbers = {path for path, x in usable.items() if type(x) in (float, complex)}
            usable = {path: x for path, x in usable.items() if path not in numbers} or usable
        self.tensors = {path: x for path, x in usable.items() if self.library.is_inexact(x)}
        arrays = (
            path
            for path, x in usable.items()
            if self.library.is_tensor(x) or (own and path in self.trees and holds_numbers(x))
        )
        self.others = {path: usable[path] for path in arrays if path not in self.tensors}
        self.numbers = {
            path for path, x in self.tensors.items() if path not in self.trees and type(x) in (float, complex)
        }
        if self.library.name != "JAX":
            self.converters |= dict.fromkeys(self.numbers, lambda x: x.item())
        for path, x in self.tensors.items():
            try:
                parts = real_parts({path: self.library.to_array(x)})
            except (TypeError, ValueError, RuntimeError) as error:
                raise InputError(f"argument {path} is not an array that NumPy can hold: {error}") from None
            for part in parts.values():
                as_array(f"argument {path}", part)
        for x in (*self.tensors.values(), *self.others.values()):
            self.library.borrow(x)
        self.aliases: dict[str, str] = {}
        """For a tensor that is given again: the path under which it is a variable."""
        self._result: tuple[Tensors, Rebuild] | None = None

    def _from_torch(self, leaves: Tensors, is_module: bool) -> Tensors:
        """Borrow a module, and give the stored values of the sparse leaves."""
        from gradcheck.check.functions import torch_library, torch_loans

        assert isinstance(self.library, torch_library.TorchLibrary)
        if is_module:
            self.state = torch_loans.state_of(self.fn)
            self.library.loans.borrow_module(self.fn)
            for x in self.state.values():
                self.library.loans.borrow(x, held=True)
        stored = {}
        for path, x in leaves.items():
            if package_of(x) == "torch" and hasattr(x, "layout") and "sparse" in str(x.layout):
                stored[path], self.converters[path] = torch_library.sparse_values(x)
        return stored

    def flat(
        self, wrt: object, weights: bool, vjp: Callable[..., Any] | None, jvp: Callable[..., Any] | None
    ) -> FlatFunction:
        state, is_traced = self.state or {}, self.library.is_traced
        if weights and self.state is None:
            raise InputError("`weights` is for ONNX models and torch modules")
        if clash := state.keys() & self.tensors.keys():
            raise InputError(f"the module has a parameter or buffer named like its argument {clash.pop()!r}")
        self.others |= {name: x for name, x in state.items() if not self.library.is_inexact(x)}
        trained = [name for name, x in state.items() if is_traced(x) and self.library.is_inexact(x)]
        marked = [path for path, x in self.tensors.items() if self.library.name == "PyTorch" and is_traced(x)]
        variables = marked or [*self.tensors] if wrt is None else self._select(wrt, trained)
        variables = list(dict.fromkeys(variables + trained * weights))
        if not variables:
            advice = "pass weights=True" if trained else "write 1.0 rather than 1"
            raise InputError(f"there is no float argument to differentiate by; {advice}")
        unmarked = frozenset(self.tensors.keys() - set(variables) if wrt is None else ())
        tensors = self.tensors | {name: x for name, x in state.items() if self.library.is_inexact(x)}
        # Autograd sums the gradients of a tensor that is given twice. Elsewhere each place has its own.
        if self.library.name == "PyTorch" and not (vjp or jvp):
            first: dict[int, str] = {}
            self.aliases = {
                path: original
                for path in variables
                if (original := first.setdefault(id(tensors[path]), path)) != path
            }
        variables = [path for path in variables if path not in self.aliases]
        return FlatFunction(
            self._run,
            {path: x for path, x in tensors.items() if path not in self.aliases},
            variables,
            self.library,
            vjp and (lambda *both: self._pull(vjp, variables, *both)),
            jvp and (lambda *both: self._push(jvp, *both)),
            frozenset(self.numbers.intersection(variables) if wrt is None else ()),
            unmarked,
        )

    def _select(self, wrt: object, parameters: Sequence[str]) -> list[str]:
        """An item names an argument, a part of one or a parameter, or gives an argument's position."""
        names, known, chosen = list(self.trees), [*self.tensors, *parameters], []
        for item in [*wrt] if isinstance(wrt, list | tuple) else [wrt]:
            name = names[item] if isinstance(item, int) and 0 <= item < len(names) else item
            if not (found := [x for x in known if x == name or x.startswith((f"{name}[", f"{name}."))]):
                raise InputError(
                    f"`wrt` must name or number float arguments ({', '.join(known)}), not {wrt!r}"
                )
            chosen += found
        return chosen

    def _arguments(self, tensors: Tensors) -> list[Any]:
        values = self.library.own(self.others) | tensors
        values |= {path: tensors[first] for path, first in self.aliases.items()}
        values |= {path: convert(values[path]) for path, convert in self.converters.items() if path in values}
        return [rebuild(values) for _, rebuild in self.trees.values()]

    def _run(self, tensors: Tensors) -> Tensors:
        self.library.reset()
        result = self.fn(*self._arguments(tensors))
        leaves, rebuild = flatten(result, "output")
        self._result = self._result or (leaves, rebuild)  # That at the point, which is called first.
        return {path: self.library.plain(y) for path, y in leaves.items() if self.library.is_inexact(y)}

    def in_place_of_it(self, other: Callable[..., Any]) -> Forward:
        """Another function of the same arguments. A module gets the tensors of the one under test."""

        def run(tensors: Tensors) -> Tensors:
            self.library.reset()
            if self.state is not None and is_torch_module(other):
                from gradcheck.check.functions.torch_loans import call_with_state

                result = call_with_state(other, self.state, self._arguments(tensors))
            else:
                result = other(*self._arguments(tensors))
            leaves = flatten(result, "output")[0]
            assert self._result is not None
            if (
                leaves.keys() == {"output"} and self._result[0]
            ):  # A kernel may return more, such as statistics.
                leaves = {next(iter(self._result[0])): result}
            return {path: self.library.plain(y) for path, y in leaves.items() if self.library.is_inexact(y)}

        return run

    def _pull(
        self, vjp: Callable[..., Any], variables: Sequence[str], tensors: Tensors, cotangents: Tensors
    ) -> Tensors:
        assert self._result is not None
        leaves, rebuild = self._result
        zeros = {
            y: self.library.beside(np.zeros_like(self.library.to_array(leaf)), leaf)
            for y, leaf in leaves.items()
            if y not in cotangents and hasattr(leaf, "shape")
        }
        cotangent = rebuild(zeros | cotangents)
        cotangent = tuple(cotangent) if type(cotangent) is list else cotangent
        try:
            claimed = vjp(cotangent, *self._arguments(tensors))
        except RuntimeError:
            if self.library.name != "PyTorch":
                raise
            # It may call autograd on its arguments.
            claimed = vjp(
                cotangent,
                *self._arguments({x: self.library.differentiable(tensor) for x, tensor in tensors.items()}),
            )
        return self._match(claimed, variables)

    def _match(self, claimed: Any, variables: Sequence[str]) -> Tensors:
        """The vjp's answer by path. It may cover all arguments, the float ones, or those in question."""
        own = [
            [name for name, (leaves, _) in self.trees.items() if not leaves.keys().isdisjoint(paths)]
            for paths in (self.tensors.keys() - self.numbers, self.tensors, variables)
        ]
        several = isinstance(claimed, tuple | list)
        groupings = [[claimed], claimed] if several else [[claimed]]
        if not holds_numbers(claimed):
            groupings.reverse()
        readings = [
            dict(zip(names, items, strict=True))
            for items in groupings
            for names in (list(self.trees), *own)
            if len(names) == len(items)
        ]
        if (
            several
            and not holds_numbers(claimed)
            and len(claimed) > len(self.trees)
            and self.tensors.keys() <= self.trees.keys()
        ):
            raise InputError(f"the vjp returned {len(claimed)} gradients for {len(self.trees)} arguments")
        readings.append(dict(zip(self.trees, claimed if several else [claimed], strict=False)))
        found = [
            {path: x for name, value in reading.items() for path, x in flatten(value, name)[0].items()}
            for reading in readings
        ]

        def fit(leaves: Tensors) -> tuple[int, int]:
            given = [x for x in variables if leaves.get(x) is not None]
            return len(given), sum(np.shape(leaves[x]) == np.shape(self.tensors.get(x, ())) for x in given)

        best = max(found, key=fit)
        return {name: best.get(name) for name in variables}

    def _push(self, jvp: Callable[..., Any], tensors: Tensors, tangents: Tensors) -> Tensors:
        zeros = {
            x: self.library.beside(np.zeros_like(self.library.to_array(tensor)), tensor)
            for x, tensor in tensors.items()
            if x not in tangents
        }
        none = {path: None for leaves, _ in self.trees.values() for path in leaves}
        given = [rebuild(none | zeros | tangents) for _, rebuild in self.trees.values()]
        return flatten(
            jvp(given[0] if len(given) == 1 else tuple(given), *self._arguments(tensors)), "output"
        )[0]
