"""Recorded statements, and their tidying into source: no dead lines, and no names for values used once."""

import ast
import builtins
import keyword
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from gradcheck.backends.literals import wrapped

# Literals are ASCII, so nothing in them reads as a symbol.
_SYMBOL = re.compile(r"τ\d+")
# An expression grows by inlining up to this many characters, which leaves room for its indent and its name.
_LONGEST = 76
_RESERVED = {*keyword.kwlist, *dir(builtins), "np", "ml_dtypes", "data", "expected", "faulthandler", "os"}


class UnrecordableError(Exception):
    """Its message says what a script cannot spell."""


@dataclass
class Statement:
    kind: Literal["value", "store", "def", "return", "with", "end"]
    """`end` closes the last `with`. A `store` is into an item or an attribute."""
    expression: str = ""
    """Of a `def`: its parameters."""
    target: str = ""
    is_effect: bool = True
    """Whether it stays even if nothing reads its target."""
    is_in_place: bool = False
    """Whether its only effect is on a tensor that it reads."""
    body: list["Statement"] = field(default_factory=list)

    @property
    def reads(self) -> list[str]:
        own = "" if self.kind == "def" else self.expression
        inner = [symbol for statement in self.body for symbol in statement.reads]
        return [*_SYMBOL.findall(f"{own} {self.target if self.kind == 'store' else ''}"), *inner]


class Listing:
    """Values go by symbols until the source is written."""

    def __init__(self) -> None:
        self.statements: list[Statement] = []
        self.hints: dict[str, str] = {}
        """The name that a symbol should get, if it needs one."""
        self.pinned: set[str] = set()
        """The symbols that keep a line of their own."""
        self._imports: dict[str, tuple[str, str]] = {}
        self._count = 0

    def symbol(self) -> str:
        self._count += 1
        return f"τ{self._count}"

    def imported(self, module: str, member: str, alias: str) -> str:
        """The symbol of a module, or of its member if one is named."""
        for symbol, origin in self._imports.items():
            if origin == (module, member):
                return symbol
        symbol = self.symbol()
        self._imports[symbol], self.hints[symbol] = (module, member), alias
        return symbol

    def source(self, results: Sequence[str] = ()) -> tuple[str, list[str]]:
        """The lines that lead to the effects and to some symbols, and the names of those."""
        live = set(results)
        block = _alive(self.statements, live)
        uses = Counter(symbol for statement in block for symbol in statement.reads)
        block = _inlined(block, uses, self.pinned | set(results), self._imports)
        imports = {symbol: origin for symbol, origin in self._imports.items() if symbol in live}
        if not imports:
            raise UnrecordableError("its rows call no module but the table's own")
        names = _Names(self.hints)
        heading = sorted(_import_line(*origin, names[symbol]) for symbol, origin in imports.items())
        heading.sort(key=lambda line: line.startswith("from"))
        body = "\n".join(_lines(block, names, live, 0)).strip("\n")
        body = re.sub(r"\n{3,}", "\n\n", body).replace(":\n\n", ":\n")
        return "\n".join([*heading, "", body]), [names[y] for y in results]


def _alive(block: Sequence[Statement], live: set[str]) -> list[Statement]:
    """Copies of the statements that matter. What they read joins `live`."""
    kept = []
    for statement in reversed(block):
        if statement.is_effect or live.intersection(_SYMBOL.findall(statement.target)):
            if statement.kind == "def" and not statement.body:
                raise UnrecordableError("it hands the engine a function that has not run to its end")
            kept.append(replace(statement, body=_alive(statement.body, live)))
            live.update(kept[-1].reads)
    return kept[::-1]


def _inlined(
    block: list[Statement], uses: Counter[str], pinned: Collection[str], modules: Collection[str]
) -> list[Statement]:
    """A value moves into its only reader, unless an effect that could reach it lies between them."""
    kept = []
    for position, statement in enumerate(block):
        statement.body, symbol = _inlined(statement.body, uses, pinned, modules), statement.target
        is_movable = statement.kind == "value" and not statement.is_effect and symbol not in pinned
        if is_movable and uses[symbol] == 1:
            is_literal = all(read in modules for read in statement.reads)
            following = (
                later
                for later in block[position + 1 :]
                if symbol in later.reads or (later.is_effect and not (later.is_in_place and is_literal))
            )
            reader = next(following, None)
            if reader and reader.kind != "def" and symbol in _SYMBOL.findall(reader.expression):
                merged = _substituted(reader.expression, symbol, statement.expression)
                if len(merged) <= _LONGEST or re.fullmatch(rf"{symbol}(\.\w+\(\))?", reader.expression):
                    reader.expression = merged
                    continue
        kept.append(statement)
    return kept


def _substituted(expression: str, symbol: str, value: str) -> str:
    merged = _SYMBOL.sub(lambda found: f"({value})" if found[0] == symbol else found[0], expression)
    return ast.unparse(ast.parse(merged))


class _Names(dict[str, str]):
    """Each symbol gets a name of its own when it is first written."""

    def __init__(self, hints: dict[str, str]) -> None:
        super().__init__()
        self._hints = hints

    def name_parameters(self, function: Statement) -> None:
        """They may hide any name that the function does not read."""
        for symbol in (parameters := _SYMBOL.findall(function.expression)):
            self._name(symbol, [self[used] for used in (*function.reads, *parameters) if used in self])

    def __missing__(self, symbol: str) -> str:
        return self._name(symbol, list(self.values()))

    def _name(self, symbol: str, in_use: Collection[str]) -> str:
        stem = re.sub(r"\W+", "_", self._hints.get(symbol, "t"), flags=re.ASCII).strip("_")
        stem = stem if stem[:1].isalpha() else f"t{stem}"
        taken, name, number = {*in_use, *_RESERVED}, stem, 1
        while name in taken:
            number += 1
            name = f"{stem}{number}"
        self[symbol] = name
        return name


def _import_line(module: str, member: str, name: str) -> str:
    if member:
        return f"from {module} import {member}" + ("" if name == member else f" as {name}")
    package, _, last = module.rpartition(".")
    if name == last:
        return f"from {package} import {last}" if package else f"import {last}"
    return f"import {module} as {name}"


def _lines(block: Sequence[Statement], names: _Names, live: Collection[str], depth: int) -> Iterator[str]:
    for statement in block:
        target = _SYMBOL.sub(lambda found: names[found[0]] if found[0] in live else "_", statement.target)
        if not re.search(r"[A-Za-z]", target):
            target = ""
        target = re.sub(r"\((?:_,? ?)+\)", "_", target) if statement.kind == "value" else target
        outer = set(names)
        if statement.kind == "def":
            names.name_parameters(statement)
        expression, indent = _SYMBOL.sub(lambda found: names[found[0]], statement.expression), "    " * depth
        match statement.kind:
            case "def":
                yield from ("", f"{indent}def {target}({expression}):")
                yield from _lines(statement.body, names, live, depth + 1)
                yield ""
                for local in names.keys() - outer:
                    del names[local]
            case "with":
                yield f"{indent}with {expression}{target and f' as {target}'}:"
                depth += 1
            case "end":
                depth -= 1
            case "return":
                yield wrapped(f"{indent}return {expression}")
            case _:
                yield wrapped(f"{indent}{target and f'{target} = '}{expression}")
