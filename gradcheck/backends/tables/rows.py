"""Calling a row: the node's inputs by position, and its attributes by keyword."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from gradcheck.backends.signatures import input_names, schema_of
from gradcheck.backends.tables.graph import TableNode
from gradcheck.errors import InputError
from gradcheck.oracle import KERNELS
from gradcheck.phrases import did_you_mean

Tensor = Any
Row = Callable[..., Any]
Table = dict[str, Row]
Ints = Sequence[int]

VARIES = "varies"
"""A keyword that a row may name, to learn of each input whether it depends on a variable."""

_Parameter = inspect.Parameter
_BY_POSITION = (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD)
_BY_KEYWORD = (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY)


def require(condition: object, use: str) -> None:
    """In a row: the node is `unsupported` unless the condition holds. `use` is what it does otherwise."""
    if not condition:
        raise NotImplementedError(f"no faithful counterpart for {use}")


def unary(function: Row) -> Row:
    """The row for a function whose further parameters are none of ONNX's."""
    return lambda x: function(x)


def binary(function: Row) -> Row:
    return lambda a, b: function(a, b)


def check_rows(rows: object) -> Table:
    """The rows as a dict, or an `InputError` that names the first mistake in them."""
    if not isinstance(rows, Mapping) or not rows:
        raise InputError('a table needs rows, as in {"Sin": engine.sin}')
    for op, row in rows.items():
        if not isinstance(op, str) or not ("." in op or schema_of(op) or ("", op) in KERNELS):
            hint = did_you_mean(op, [name for domain, name in KERNELS if not domain])
            raise InputError(f"the table has a row for {op!r}, which is no operator of ONNX.{hint}")
        if not callable(row):
            raise InputError(f"the row for {op} must be a function, not {type(row).__name__}")
        if schema := schema_of(op):
            _check_keywords(op, row, [*schema.attributes])
    return dict(rows)


def _check_keywords(op: str, row: Row, attributes: Sequence[str]) -> None:
    for name, parameter in (_parameters(row) or {}).items():
        is_needed = parameter.kind == _Parameter.KEYWORD_ONLY and parameter.default is _Parameter.empty
        if is_needed and name not in (*attributes, VARIES):
            hint = did_you_mean(name, attributes) or f" Its attributes: {', '.join(attributes) or 'none'}"
            if name in input_names(op):
                hint = " It is an input, and comes by position"
            raise InputError(
                f"the row for {op} needs {name!r}, which is no attribute in the newest opset.{hint}"
            )


def call_row(row: Row, node: TableNode, inputs: Sequence[Any], varies: Sequence[bool]) -> Sequence[Tensor]:
    """The results. A node with an input or a changed attribute that the row does not take is unsupported."""
    parameters, node = _parameters(row), deepcopy(node)  # A row may change the lists that it gets.
    inputs = [x if setting is None else setting for x, setting in zip(inputs, node.settings, strict=True)]
    if parameters is None:
        _refuse(node.changed)
        try:
            results = row(*inputs)
        except TypeError as error:
            # Only a compiled function's refusal of its arguments has no frame below this one.
            require(error.__traceback__ and error.__traceback__.tb_next, f"these {len(inputs)} inputs")
            raise
    else:
        arguments, keywords = _fitted(parameters, node, inputs)
        results = row(*arguments, **keywords, **({VARIES: list(varies)} if VARIES in parameters else {}))
    if results is None:
        raise TypeError(f"the row for {node.op} returns None")
    return results if isinstance(results, tuple | list) else [results]


def _fitted(
    parameters: Mapping[str, _Parameter], node: TableNode, inputs: Sequence[Any]
) -> tuple[list[Any], dict[str, Any]]:
    kinds = {parameter.kind for parameter in parameters.values()}
    places = [name for name, parameter in parameters.items() if parameter.kind in _BY_POSITION]
    taken = [name for name in places if name not in node.attributes]
    require(len(inputs) <= len(taken) or _Parameter.VAR_POSITIONAL in kinds, f"{len(inputs)} inputs")
    needed = [name for name in taken if parameters[name].default is _Parameter.empty]
    require(len(needed) <= max(len(inputs), len(input_names(node.op))), f"only {len(inputs)} inputs")
    keywords = {}
    for name, value in node.attributes.items():
        parameter = parameters.get(name)
        if parameter and parameter.kind in _BY_KEYWORD:
            if value is not None or parameter.default is _Parameter.empty:
                keywords[name] = value
        elif _Parameter.VAR_KEYWORD in kinds and value is not None:
            keywords[name] = value
    _refuse([name for name in node.changed if name not in keywords])
    return [*inputs, *[None] * (len(needed) - len(inputs))], keywords


def _refuse(attributes: Sequence[str]) -> None:
    require(not attributes, f"the attribute {', '.join(attributes)}")


def _parameters(row: Row) -> Mapping[str, _Parameter] | None:
    """`None` if they are hidden, as those of a compiled function or behind (*args, **kwargs)."""
    try:
        parameters = inspect.signature(row).parameters
    except ValueError:
        return None
    kinds = [parameter.kind for parameter in parameters.values()]
    return None if kinds == [_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD] else parameters
