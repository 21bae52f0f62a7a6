"""Small faults in the gradient rules, made by editing their syntax trees. mutation_score.py runs them."""

import ast
import gc
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field
from inspect import CO_NEWLOCALS
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from onnx import defs

from gradcheck.protos import plain_attribute

SIGNS = {ast.Add: ast.Sub, ast.Sub: ast.Add}
OPERATORS = {
    **dict.fromkeys((ast.Div, ast.FloorDiv, ast.Pow), ast.Mult),
    ast.Mult: ast.Add,
    ast.Mod: ast.FloorDiv,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
}
ORDERED = (ast.Sub, ast.Div, ast.MatMult, ast.Pow)
BOUNDARIES = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
OPPOSITES = {ast.Lt: ast.Gt, ast.Gt: ast.Lt, ast.LtE: ast.GtE, ast.GtE: ast.LtE}
SUMS = {"collapse_sum_like", "collapse_sum_to", "sum", "ReduceSum", "CumSum"}
STEPS = {
    *(
        "transpose",
        "Transpose",
        "move_axis",
        "expand_like",
        "Pad",
        "Clip",
        "Trilu",
        "abs",
        "reversed",
        "sorted",
    ),
    *("Sqrt", "Exp", "Log", "Sign", "Tanh", "Sigmoid", "Softplus", "Softmax", "Erf", "Round", "Reciprocal"),
}
_TWINS = (
    "Sin Cos, Sinh Cosh, Min Max, minimum maximum, min max, Floor Ceil, ReduceMin ReduceMax, stride dilation"
)
TWINS = {a: b for pair in map(str.split, _TWINS.split(",")) for a, b in (pair, pair[::-1])}
FLAGS = {"transA", "transB", "keepdims", "exclusive", "reverse", "inverse", "onesided", "allowzero"}
PADS = {"before": "after", "after": "before"}

CONTEXT, LONGEST_CHANGE = 18, 44
"""Characters of a mutant's name: enough to find it, few enough that an edit nearby leaves it alone."""

Change = tuple[str, ast.AST]


@dataclass(frozen=True)
class Mutant:
    name: str
    """`module.function: text [old => new] text`, with no line number, so that it survives edits elsewhere."""
    kind: str
    path: str
    lines: range
    source: "Source" = field(repr=False)
    statement: ast.stmt = field(repr=False)
    old: ast.AST = field(repr=False)
    new: ast.AST = field(repr=False)

    def swaps(self) -> list[tuple[FunctionType, CodeType]]:
        """The loaded functions that this mutant changes, each with its new code."""
        before = self.source.compile(self.statement)
        after = self.source.compile(_replaced(self.statement, self.old, self.new))
        pairs = [(old, new) for old, new in zip(before, after, strict=True) if old != new]
        if not all(self.source.functions[old] for old, _ in pairs):
            raise RuntimeError(f"{self.path} is not the code that was imported; run again")
        return [(function, new) for old, new in pairs for function in self.source.functions[old]]


@contextmanager
def applied(swaps: list[tuple[FunctionType, CodeType]]) -> Iterator[None]:
    """Changing a function's code in place reaches the registry and every module that imported it."""
    originals = [(function, function.__code__) for function, _ in swaps]
    for function, code in swaps:
        function.__code__ = code
    try:
        yield
    finally:
        for function, code in originals:
            function.__code__ = code


class Source:
    """One imported module of rules."""

    def __init__(self, module: ModuleType) -> None:
        self.module, self.path = module, str(module.__file__)
        self.tree = ast.parse(Path(self.path).read_text(encoding="utf-8"))
        self.functions: dict[CodeType, list[FunctionType]] = defaultdict(list)
        for found in gc.get_referrers(vars(module)):
            if isinstance(found, FunctionType):
                self.functions[found.__code__].append(found)
        vars(module).update(_default=_default, _single=_single)

    def compile(self, statement: ast.stmt) -> list[CodeType]:
        """The code of the statement's outermost functions. Imports are kept because they affect bytecode."""
        imports = [node for node in self.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        tree = ast.fix_missing_locations(ast.Module([*imports, statement], []))
        return list(_functions(compile(tree, self.path, "exec", dont_inherit=True)))

    def mutants(self) -> list[Mutant]:
        found, seen = [], Counter[str]()
        for statement in self.tree.body:
            for owner, node, line in _sites(statement, (), None):
                for kind, new in self._changes(node):
                    text = _difference(line, node, new)
                    name = f"{Path(self.path).stem}.{'.'.join(owner)}: {text}"
                    seen[name] += 1
                    name += f" #{seen[name]}" if seen[name] > 1 else ""
                    lines = range(line.lineno, line.end_lineno + 1)
                    found.append(Mutant(name, kind, self.path, lines, self, statement, node, new))
            if isinstance(statement, ast.FunctionDef):
                for attribute, new in _ignored_parameters(statement):
                    name = f"{Path(self.path).stem}.{statement.name}: [{attribute} => its default]"
                    lines = range(statement.body[0].lineno, statement.end_lineno + 1)
                    found.append(
                        Mutant(name, "ignored attribute", self.path, lines, self, statement, statement, new)
                    )
        return found

    def _changes(self, node: ast.AST) -> Iterator[Change]:
        if self._is_inexact_constant(node):
            yield "float32 constant", _call("_single", node)
        match node:
            case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                yield "constant off by one", ast.Constant(value + 1)
            case ast.UnaryOp(op=ast.USub() | ast.Invert()):
                yield "sign", node.operand
            case ast.BinOp() | ast.AugAssign():
                yield from _arithmetic(node)
            case ast.Compare(ops=[op]) if type(op) in BOUNDARIES:
                yield "boundary", _with(node, ops=[BOUNDARIES[type(op)]()])
                yield "condition", _with(node, ops=[OPPOSITES[type(op)]()])
            case ast.Compare(ops=[ast.Eq() | ast.NotEq() as op]):
                yield "condition", _with(node, ops=[ast.NotEq() if isinstance(op, ast.Eq) else ast.Eq()])
            case ast.Call():
                yield from _calls(node)
            case ast.Attribute(ctx=ast.Load(), attr=name) if name in PADS:
                yield "shifted pad", _with(node, attr=PADS[name])
            case ast.Attribute(ctx=ast.Load(), attr=name) if name in TWINS:
                yield "wrong operator", _with(node, attr=TWINS[name])
            case ast.Assign(targets=[ast.Name(id=name)]) if name in _names(node.value):
                yield "dropped step", ast.Pass()

    def _is_inexact_constant(self, node: ast.AST) -> bool:
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id="math"), attr="sqrt" | "log")):
                return True
            case ast.Constant(value=value):
                pass
            case ast.Name(id=name, ctx=ast.Load()):
                value = vars(self.module).get(name)
            case _:
                return False
        return isinstance(value, float) and _single(value) != value


def _arithmetic(node: ast.BinOp | ast.AugAssign) -> Iterator[Change]:
    operands = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.value,)
    if any(isinstance(x, ast.List | ast.Tuple | ast.ListComp | ast.Dict | ast.Set) for x in operands):
        return  # On a list any other operator is only a TypeError.
    if (op := type(node.op)) in SIGNS:
        yield "sign", _with(node, op=SIGNS[op]())
    elif op in OPERATORS:
        yield "wrong operator", _with(node, op=OPERATORS[op]())
    if isinstance(node, ast.AugAssign) and op is ast.Add:
        yield "assignment for accumulation", ast.Assign([node.target], node.value)
    if isinstance(node, ast.BinOp) and op in ORDERED:
        yield "swapped operands", _with(node, left=node.right, right=node.left)


def _calls(node: ast.Call) -> Iterator[Change]:
    name, args = getattr(node.func, "attr", getattr(node.func, "id", "")), node.args
    method = isinstance(node.func, ast.Attribute)
    if any(isinstance(arg, ast.Starred) for arg in args):
        return
    if args and ((name in SUMS and method) or name in STEPS):
        yield "dropped sum" if name in SUMS else "dropped step", args[0]
    if name in TWINS and not method:
        yield "wrong operator", _with(node, func=ast.Name(TWINS[name], ast.Load()))
    if name == "Where":
        yield "swapped operands", _with(node, args=[args[0], args[2], args[1]])
        for kept, other in (args[1:], args[:0:-1]):
            if _is_number(other) and not _is_number(kept):
                yield "dropped guard", kept
    if name == "attr" and isinstance(node.func, ast.Attribute):
        yield "ignored attribute", _call("_default", node.func.value, *args)
    if method and name[:1].isupper():
        for keyword in node.keywords:
            kind = "assignment for accumulation" if keyword.arg == "reduction" else "ignored attribute"
            yield kind, _with(node, keywords=[other for other in node.keywords if other is not keyword])


def _ignored_parameters(function: ast.FunctionDef) -> Iterator[tuple[str, ast.FunctionDef]]:
    """A `@slope` gets its operator's attributes as parameters."""
    for decorator in function.decorator_list:
        match decorator:
            case ast.Call(func=ast.Name(id="slope"), args=[ast.Constant(value=op), *_]) if defs.has(op):
                for name, entry in defs.get_schema(op).attributes.items():
                    value = ast.Constant(plain_attribute(entry.default_value))
                    reset = ast.Assign([ast.Name(name, ast.Store())], value)
                    yield name, _with(function, body=[reset, *function.body])


def _sites(node: Any, owner: tuple[str, ...], line: Any) -> Iterator[tuple[tuple[str, ...], Any, Any]]:
    """Each node inside a function, with the function's name and the statement or header that holds it."""
    match node:
        case ast.Raise() | ast.Assert() | ast.JoinedStr():
            return
        case ast.FunctionDef(name=name, body=body):
            for child in body:
                yield from _sites(child, (*owner, name), child)
            return
        case ast.ClassDef(name=name, body=body):
            for child in body:
                if isinstance(child, ast.FunctionDef):
                    yield from _sites(child, (*owner, name), None)
            return
        case ast.Lambda(body=body):
            yield from _sites(body, owner or ("lambda",), body)
            return
    if line is not None:
        yield owner, node, line
    for child in _children(node):
        starts_line = isinstance(child, ast.stmt) or (isinstance(node, ast.stmt) and hasattr(node, "body"))
        yield from _sites(child, owner, child if line and starts_line and hasattr(child, "lineno") else line)


def _children(node: ast.AST) -> list[ast.AST]:
    """Without types, shape hints, positions in Python lists, and flags, for which 2 means the same as 1."""
    match node:
        case ast.AnnAssign(value=value):
            return [value] if value else []
        case ast.Subscript(value=value, slice=ast.Constant() | ast.Slice() | ast.UnaryOp()):
            return [value]
        case ast.keyword(arg=name, value=ast.Constant()) if name in FLAGS:
            return []
        case ast.Call(func=ast.Attribute(attr="hint"), args=[value, *_]):
            return [value]
        case ast.Call(func=ast.Attribute(attr="wants" | "input" | "cotangent_of" | "require_output")):
            return []
        case ast.Call(func=ast.Name(id="isinstance" | "Type")) | ast.match_case():
            return list(getattr(node, "body", ()))
    return list(ast.iter_child_nodes(node))


def _difference(line: ast.AST, old: ast.AST, new: ast.AST) -> str:
    """`text [old => new] text`. Where a node is edited rather than replaced, only the words that differ."""
    head, tail = _text(_replaced(line, old, ast.Name("\0"))).split("\0")
    if head + _text(old) + tail != _text(line):
        head, tail = f"{head}(", f"){tail}"
    before, after = (re.findall(r"\w+|[<>=!]=|//|\*\*|.", _text(node)) for node in (old, new))
    if _position(old) == _position(new):
        while before and after and before[0] == after[0]:
            head, before, after = head + before[0], before[1:], after[1:]
        while before and after and before[-1] == after[-1]:
            tail, before, after = before[-1] + tail, before[:-1], after[:-1]
    return f"{head[-CONTEXT:]}[{_abridged(before)} => {_abridged(after)}]{tail[:CONTEXT]}".strip()


def _position(node: ast.AST) -> list[int | None]:
    return [getattr(node, name, None) for name in node._attributes]


def _text(node: ast.AST) -> str:
    return ast.unparse(ast.fix_missing_locations(copy(node)))


def _abridged(words: list[str]) -> str:
    text, half = "".join(words), LONGEST_CHANGE // 2
    return text if len(text) <= LONGEST_CHANGE else f"{text[:half]}...{text[-half:]}"


def _replaced(tree: Any, old: ast.AST, new: ast.AST) -> Any:
    """A copy of the tree with one node replaced."""
    if tree is old:
        return new if hasattr(new, "lineno") else ast.copy_location(copy(new), old)
    if isinstance(tree, list):
        return [_replaced(item, old, new) for item in tree]
    if not isinstance(tree, ast.AST):
        return tree
    return _with(tree, **{name: _replaced(value, old, new) for name, value in ast.iter_fields(tree)})


def _with(node: Any, **fields: Any) -> Any:
    changed = copy(node)
    vars(changed).update(fields)
    return changed


def _functions(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from [constant] if constant.co_flags & CO_NEWLOCALS else _functions(constant)


def _names(node: ast.AST) -> set[str]:
    return {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}


def _is_number(node: ast.AST) -> bool:
    return _names(node) <= {"math"}


def _call(name: str, *args: Any) -> ast.Call:
    return ast.Call(ast.Name(name, ast.Load()), list(args), [])


def _default(op: Any, name: str, default: Any = None) -> Any:
    """What `op.attr` would give if the node did not set the attribute."""
    attrs = op.node.attrs
    op.node.attrs = {key: value for key, value in attrs.items() if key != name}
    try:
        return op.attr(name, default)
    finally:
        op.node.attrs = attrs


def _single(value: float) -> float:
    return float(np.float32(value))
