"""Arithmetic on the lengths of axes, as a `[[sizes]]` table writes it: `"4 * hidden"`."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from gradcheck.errors import InputError
from gradcheck.phrases import suggestion

Formula = str | int | float
"""A number stands for itself."""

_FUNCTIONS: Mapping[str, Callable[[Any], Any]] = {"sqrt": np.sqrt, "trunc": np.trunc}
_OPERATORS: Mapping[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def evaluate(formula: Formula, names: Mapping[str, Any]) -> Any:
    """Its value, given a number or an array for each name."""
    if not isinstance(formula, str):
        return formula
    return names[formula] if formula in names else _value(_parse(formula), names)


@cache
def _parse(formula: str) -> ast.expr:
    try:
        return ast.parse(formula, mode="eval").body
    except SyntaxError:
        raise InputError(f"{formula!r} is not a formula") from None


def _value(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(name):
            if name not in names:
                raise InputError(f"unknown axis {name!r}.{suggestion(name, names)}")
            return names[name]
        case ast.Constant(int() | float() as number):
            return number
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left, names), _value(right, names))
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, names)
        case ast.Compare(left, [ast.NotEq()], [right]):
            return _value(left, names) != _value(right, names)
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_value(argument, names))
    raise InputError(f"a formula has + - * / // % != sqrt() and trunc(), and not {ast.unparse(node)!r}")
