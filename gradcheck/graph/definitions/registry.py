"""The definitions, by domain and operator name."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gradcheck.errors import InputError
from gradcheck.graph.builder import GraphBuilder
from gradcheck.graph.values import FLOAT32, Node, Value
from gradcheck.protos import RUNTIME_DOMAIN

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Definition:
    """`function(b, *inputs, **attributes)` gives the outputs. It raises InputError for a form that it lacks.

    Its keyword-only parameters are the attributes that it knows, and `node` if it asks for the node itself.
    If `widened`, it computes in at least float32, as onnxruntime's kernels do, and its float outputs are
    rounded once: those in `statistics` to float32, and the others to the type of the first float input.
    `opset` is given if it needs a newer one than the rules do.
    """

    function: Callable[..., Value | Sequence[Value]]
    widened: bool
    statistics: tuple[int, ...] = ()
    opset: int = 0

    @property
    def text(self) -> str:
        return inspect.getdoc(self.function) or ""

    def emit(self, b: GraphBuilder, node: Node) -> list[Value]:
        """A value for each of the node's outputs, and perhaps for some that it omits."""
        inputs = list(node.inputs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        floats = [x for x in inputs if x is not None and x.is_float] if self.widened else []
        inputs = [b.widen(x) if x is not None and x in floats else x for x in inputs]
        signature = inspect.signature(self.function)
        known = {name for name, formal in signature.parameters.items() if formal.kind == formal.KEYWORD_ONLY}
        refuse(**{f"the attribute {name!r}": name not in known - {"node"} for name in node.attrs})
        keywords = node.attrs | ({"node": node} if "node" in known else {})
        try:
            signature.bind(b, *inputs, **keywords)
        except TypeError as error:
            raise InputError(f"its definition does not cover this form: {error}") from None
        found = self.function(b, *inputs, **keywords)
        results = [found] if isinstance(found, Value) else list(found)
        if any(y is not None for y in node.outputs[len(results) :]):
            raise InputError(f"its definition has no output {len(results)}")
        return [
            b.cast(y, FLOAT32 if index in self.statistics else floats[0]) if floats and y.is_float else y
            for index, y in enumerate(results)
        ]


DEFINITIONS: dict[tuple[str, str], Definition] = {}


def define(
    *names: str,
    domain: str = RUNTIME_DOMAIN,
    widened: bool = True,
    statistics: tuple[int, ...] = (),
    opset: int = 0,
) -> Callable[[_Function], _Function]:
    """Register a definition. Its docstring says what the operator computes, for the manual."""

    def register(function: _Function) -> _Function:
        for name in names:
            DEFINITIONS[domain, name] = Definition(function, widened, statistics, opset)
        return function

    return register


def refuse(**features: object) -> None:
    """Raise for the first of these inputs or attributes that the node uses."""
    for name, given in features.items():
        if isinstance(given, Value) or given:
            raise InputError(f"its definition does not cover {name}")


def plus(x: Value, *terms: Value | None) -> Value:
    """`x` and those of the terms that are given, added up."""
    return sum((term for term in terms if term is not None), x)
