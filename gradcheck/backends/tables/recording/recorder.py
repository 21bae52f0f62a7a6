"""Stand-ins for an engine's functions and tensors, which make each real call and note it."""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradcheck.backends.literals import Literals, dtype_text, plain
from gradcheck.backends.tables.recording.listing import Listing, Statement, UnrecordableError

_PLAIN = (type(None), type(...), bool, int, float, complex, str, bytes, slice, range, np.dtype)
_BINARY = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "and": "&",
    "or": "|",
    "xor": "^",
    "lshift": "<<",
    "rshift": ">>",
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_UNARY = {"neg": "-{}", "pos": "+{}", "invert": "~{}", "abs": "abs({})"}


@dataclass(frozen=True)
class ScriptFunction:
    """One that the script defines if the engine is handed it. It is first run on `samples`, so that its
    lines are whole even if the engine then raises inside it."""

    name: str
    body: Callable[..., Any]
    samples: Mapping[str, Any]
    """Real tensors, by the names of its parameters."""

    def __call__(self, *arguments: Any) -> Any:
        return self.body(*arguments)


class StandIn:
    """Its own attributes end in an underscore, so as to hide none of the real object's."""

    __array_ufunc__ = None  # NumPy's operators then leave the work to ours.
    recorder_: "Recorder"
    real_: Any
    code_: str
    """Empty if a script has no name for it."""

    def __init__(self, recorder: "Recorder", real: Any, code: str) -> None:
        vars(self).update(recorder_=recorder, real_=real, code_=code)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real_)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):
            raise UnrecordableError("a tensor reaches NumPy by a way that cannot be followed")
        return self.recorder_.attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.recorder_.store(f"{self.recorder_.spell(self)[1]}.{name}", setattr, self.real_, name, value)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.recorder_.call(self, arguments, keywords)

    def __getitem__(self, index: Any) -> Any:
        real, code = self.recorder_.subscript(self, index)
        return self.recorder_.note(code, lambda: self.real_[real])

    def __setitem__(self, index: Any, value: Any) -> None:
        real, code = self.recorder_.subscript(self, index)
        self.recorder_.store(code, operator.setitem, self.real_, real, value)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __enter__(self) -> Any:
        return self.recorder_.enter(self)

    def __exit__(self, *error: Any) -> Any:
        self.recorder_.block.append(Statement("end"))
        return self.real_.__exit__(*error)

    def __len__(self) -> int:
        return len(self.real_)

    def __bool__(self) -> bool:
        return bool(self.real_)

    def __int__(self) -> int:
        return int(self.real_)

    def __index__(self) -> int:
        return operator.index(self.real_)

    def __float__(self) -> float:
        return float(self.real_)

    def __hash__(self) -> int:
        return hash(self.real_)

    def __str__(self) -> str:
        return str(self.real_)


def _add_operator(method: str, name: str, form: str, order: int = 1) -> None:
    def apply(self: StandIn, *others: Any) -> Any:
        reals, codes = zip(*map(self.recorder_.spell, (self, *others)[::order]), strict=True)
        operands = (f"({code})" if code.startswith("-") else code for code in codes)
        return self.recorder_.note(form.format(*operands), lambda: getattr(operator, f"__{name}__")(*reals))

    setattr(StandIn, f"__{method}__", apply)


for _name, _sign in (_BINARY | _COMPARISONS).items():
    _add_operator(_name, _name, f"{{}} {_sign} {{}}")
for _name, _sign in _BINARY.items():
    _add_operator(f"r{_name}", _name, f"{{}} {_sign} {{}}", -1)
for _name, _form in _UNARY.items():
    _add_operator(_name, _name, _form)


def is_stand_in(value: object) -> bool:
    return type(value) is StandIn


def is_plain(value: object) -> bool:
    """Whether a script takes it as it is now, whatever gave it: a size, a flag, a shape."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return not is_stand_in(value) and isinstance(value, _PLAIN)


class Recorder:
    """`before_call` runs once a call of the script's top level is in the listing, and before it is made.

    The transforms in `unapplied` are noted, and leave their function as it is.
    """

    def __init__(self, before_call: Callable[[], None], unapplied: Collection[object] = ()) -> None:
        self.listing, self.literals = Listing(), Literals()
        self.block = self.listing.statements
        self._before_call, self._unapplied = before_call, unapplied
        self._named: dict[int, StandIn] = {}

    def named(self, real: Any, code: str) -> StandIn:
        """For a module or a function there is one stand-in, so that `is` works."""
        if id(real) not in self._named or not self._named[id(real)].code_:
            self._named[id(real)] = StandIn(self, real, code)
        return self._named[id(real)]

    def hint(self, value: Any, name: str, *, pinned: bool = False) -> None:
        """Give a value the name that it has if it gets a line of its own, which `pinned` ensures."""
        if is_stand_in(value):
            self.listing.hints.setdefault(value.code_, name)
            if pinned:
                self.listing.pinned.add(value.code_)

    def bound(self, value: Any) -> StandIn:
        """As the target of a new statement."""
        real, code = self.spell(value)
        self.block.append(Statement("value", code, symbol := self.listing.symbol(), is_effect=False))
        return StandIn(self, real, symbol)

    def attribute(self, owner: StandIn, name: str) -> Any:
        real, code = getattr(owner.real_, name), f"{self.spell(owner)[1]}.{name}"
        if code.startswith("np.") and not (callable(real) or isinstance(real, type(np))):
            return real
        if isinstance(real, type) and real.__module__ == "numpy":
            return real
        if isinstance(owner.real_, type(np)) and not is_plain(real):
            return self.named(real, code)
        return self._adopted(real, code)

    def call(self, function: StandIn, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        real, code = self.spell(function)
        if code.startswith("np.") and not _holds_stand_in([*arguments, *keywords.values()]):
            return real(*arguments, **keywords)
        given = [self.spell(argument) for argument in arguments]
        named = {key: self.spell(argument) for key, argument in keywords.items()}
        texts = [*(text for _, text in given), *(f"{key}={text}" for key, (_, text) in named.items())]

        def run() -> Any:
            if any(real is transform for transform in self._unapplied):
                return given[0][0]
            return real(*(value for value, _ in given), **{key: value for key, (value, _) in named.items()})

        receiver, _, method = code.rpartition(".")
        is_in_place = method.endswith("_") and receiver not in ("", "np")
        result = self.note(f"{code}({', '.join(texts)})", run, is_call=True, is_in_place=is_in_place)
        if is_in_place and receiver in self.listing.pinned:
            self.listing.pinned.remove(receiver)
            self.hint(result, self.listing.hints[receiver], pinned=True)
        return result

    def note(
        self, code: str, run: Callable[[], Any], *, is_call: bool = False, is_in_place: bool = False
    ) -> Any:
        """The statement stays as an effect if it raises, or if it is a call that gives no tensor."""
        statement = self._begin(Statement("value", code, is_in_place=is_in_place))
        real = run()
        is_data = isinstance(real, tuple | list) or hasattr(real, "shape") or callable(real) or is_plain(real)
        statement.is_effect = is_in_place or (is_call and (real is None or not is_data))
        if is_plain(real):
            return real
        result, target = self._unpacked(real)
        statement.target = target[1:-1] if target.startswith("(") and not target.endswith(",)") else target
        return result

    def store(self, target: str, setter: Callable[..., None], owner: Any, key: Any, value: Any) -> None:
        real, code = self.spell(value)
        self._begin(Statement("store", code, target))
        setter(owner, key, real)

    def enter(self, manager: StandIn) -> Any:
        if self.block and self.block[-1].target == manager.code_:
            self.block[-1].is_effect = False
        self.block.append(Statement("with", self.spell(manager)[1], symbol := self.listing.symbol()))
        return self._adopted(manager.real_.__enter__(), symbol)

    def subscript(self, owner: StandIn, index: Any) -> tuple[Any, str]:
        """The real index, and the source of the owner with it."""
        parts = [self._index(part) for part in (index if isinstance(index, tuple) else [index])]
        text = ", ".join(code for _, code in parts) or "()"
        real = tuple(part for part, _ in parts) if isinstance(index, tuple) else parts[0][0]
        is_single = isinstance(index, tuple) and len(parts) == 1 and type(index[0]) is list
        return real, f"{self.spell(owner)[1]}[{text}{',' if is_single else ''}]"

    def spell(self, value: Any) -> tuple[Any, str]:
        """What the engine is given for a value, and its source."""
        if is_stand_in(value):
            if not value.code_:
                kind = getattr(value.real_, "__name__", type(value.real_).__name__)
                raise UnrecordableError(f"{kind} has no name under which a script could import it")
            return value.real_, value.code_
        if isinstance(value, tuple | list):
            parts = [self.spell(item) for item in value]
            reals, text = [real for real, _ in parts], ", ".join(code for _, code in parts)
            if isinstance(value, list):
                return reals, f"[{text}]"
            return tuple(reals), f"({text},)" if len(parts) == 1 else f"({text})"
        if isinstance(value, dict):
            items = {key: self.spell(item) for key, item in value.items()}
            text = ", ".join(f"{self.spell(key)[1]}: {code}" for key, (_, code) in items.items())
            return {key: real for key, (real, _) in items.items()}, f"{{{text}}}"
        if isinstance(value, np.ndarray):
            return value, self.bound(StandIn(self, value, self.literals.of(value))).code_
        if isinstance(value, np.generic):
            return value, f"{dtype_text(value.dtype)}({plain(value.item())})"
        if isinstance(value, type) and value.__module__ == "builtins":
            return value, value.__name__
        if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
            return value, dtype_text(np.dtype(value))
        if is_plain(value):
            return value, "..." if value is ... else plain(value)
        if callable(value) and not isinstance(value, type):
            return self._defined(value)
        raise UnrecordableError(f"the engine is given a {type(value).__name__}, which has no literal")

    def _index(self, part: Any) -> tuple[Any, str]:
        if type(part) is not slice:
            return self.spell(part)
        ends = [self.spell(end) for end in (part.start, part.stop, part.step)]
        text = ":".join("" if real is None else code for real, code in ends)
        return slice(*(real for real, _ in ends)), text.removesuffix(":") if part.step is None else text

    def _begin(self, statement: Statement) -> Statement:
        self.block.append(statement)
        if self.block is self.listing.statements:
            self._before_call()
        return statement

    def _adopted(self, real: Any, code: str) -> Any:
        if is_plain(real):
            return real
        if type(real) in (tuple, list):
            return type(real)(self._adopted(item, f"{code}[{index}]") for index, item in enumerate(real))
        return StandIn(self, real, code)

    def _unpacked(self, real: Any) -> tuple[Any, str]:
        """The stand-ins for a result, and the target that binds them."""
        if is_plain(real):
            return real, "_"
        if type(real) not in (tuple, list):
            symbol = self.listing.symbol()
            return StandIn(self, real, symbol), symbol
        items, targets = zip(*map(self._unpacked, real), strict=True)
        for item in items:
            if is_stand_in(item) and callable(item.real_):
                self.hint(item, "pullback")
        return type(real)(items), f"({targets[0]},)" if len(real) == 1 else f"({', '.join(targets)})"

    def _defined(self, function: Callable[..., Any]) -> tuple[Any, str]:
        """A function for the engine to call. Its lines are those of its last run that came to an end."""
        definition = Statement("def", target=self.listing.symbol(), is_effect=False)
        samples = function.samples if isinstance(function, ScriptFunction) else {}
        self.listing.hints[definition.target] = (
            function.name if isinstance(function, ScriptFunction) else "fn"
        )

        def run(*reals: Any) -> Any:
            symbols = [self.listing.symbol() for _ in reals]
            self.listing.hints |= dict.fromkeys(symbols, "args") | dict(zip(symbols, samples, strict=False))
            with self._within([]) as body:
                real, code = self.spell(function(*map(self._adopted, reals, symbols)))
            definition.expression, definition.body = ", ".join(symbols), [*body, Statement("return", code)]
            return real

        if isinstance(function, ScriptFunction):
            run(*samples.values())
        self.block.append(definition)
        return run, definition.target

    @contextmanager
    def _within(self, block: list[Statement]) -> Iterator[list[Statement]]:
        outer, self.block = self.block, block
        try:
            yield block
        finally:
            self.block = outer


def _holds_stand_in(value: Any) -> bool:
    return is_stand_in(value) or (isinstance(value, tuple | list) and any(map(_holds_stand_in, value)))
