"""Which operator has which gradient. Every other module in this package adds its family here."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Literal, TypeVar

import onnx

from gradcheck.errors import InputError
from gradcheck.graph import Value, allowed_types, find_schema
from gradcheck.protos import canonical_domain, has_body
from gradcheck.rules.context import Builder, Gradients, Op, Update

# The rules were written against the operator definitions up to this opset. Raise it after reading what a
# newer onnx changed; until then an operator with a newer definition is refused by name.
REVIEWED_OPSET = 29

RuleFunction = Callable[[Builder, Op], Gradients | Update]
RuleKind = Literal["rule", "body", "definition", "zero", "none", "missing"]
_Rule = TypeVar("_Rule", bound=RuleFunction)
_Slope = TypeVar("_Slope", bound=Callable[..., Value])


@dataclass(frozen=True)
class Rule:
    """How an operator is differentiated, for the schema versions `since` to `until`.

    `text` is the formula, or the reason why there is none. `inputs` are those that carry a gradient; None
    means every float input.
    """

    kind: RuleKind
    text: str
    function: RuleFunction | None = None
    inputs: tuple[int, ...] | None = None
    since: int = 1
    until: int | None = None


_RULES: dict[tuple[str, str], list[Rule]] = {}


def rule(
    *names: str,
    domain: str = "",
    inputs: Iterable[int] | None = None,
    since: int = 1,
    until: int | None = None,
) -> Callable[[_Rule], _Rule]:
    """Register `function(b, op)` as the gradient of these operators. Its docstring gives the formula.

    `inputs` lists the inputs that carry a gradient, where some float input is only a setting. `since` and
    `until` bound the schema versions, or for a domain of your own the imported versions.
    """
    carrying = None if inputs is None else tuple(inputs)
    for name in names:
        if isinstance(name, str) and not _gives_floats(name, domain):
            raise InputError(
                f"a rule for {name} would never run, because none of its outputs can carry a gradient; "
                "to pass one through quantisation, use straight_through=True"
            )

    def register(function: _Rule) -> _Rule:
        _add(names, domain, Rule("rule", inspect.getdoc(function) or "", function, carrying, since, until))
        return function

    return register


def _gives_floats(name: str, domain: str) -> bool:
    schema = find_schema(name, onnx.defs.onnx_opset_version(), domain)
    outputs = (
        "".join(type_ for formal in schema.outputs for type_ in allowed_types(schema, formal))
        if schema
        else ""
    )
    return schema is None or bool(re.search(r"\((b?float16|float|double)\)", outputs))


def slope(*names: str, domain: str = "") -> Callable[[_Slope], _Slope]:
    """Register `function(b, x, y, **attributes)`, which gives dy/dx, for an elementwise operator."""

    def register(function: _Slope) -> _Slope:
        def gradient(b: Builder, op: Op) -> Gradients:
            return op.cotangent * function(b, op.inputs[0], op.output, **op.attrs)

        gradient.__doc__, gradient.__module__ = function.__doc__, function.__module__
        rule(*names, domain=domain)(gradient)
        return function

    return register


def zero_gradient(*names: str, why: str, domain: str = "") -> None:
    """Declare operators whose derivative is zero wherever it exists."""
    _add(names, domain, Rule("zero", why))


def no_gradient(*names: str, why: str, domain: str = "") -> None:
    """Declare operators that have nothing to differentiate. Their outputs count as constants."""
    _add(names, domain, Rule("none", why, inputs=()))


def _add(names: Sequence[str], domain: str, entry: Rule) -> None:
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError('a rule needs the name of its operator: write @rule("Name")')
    _load_families()  # So that a user's rule comes after ours, and wins.
    for name in names:
        _RULES.setdefault((canonical_domain(domain), name), []).insert(0, entry)
    find_rule.cache_clear()


_loaded = False


def _load_families() -> None:
    global _loaded
    if not _loaded:
        _loaded = True
        for module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
            import_module(module.name)


@cache
def find_rule(name: str, opset: int, domain: str = "") -> Rule:
    """How an operator is differentiated at an opset. The kind is "missing" if it cannot be."""
    _load_families()
    schema = find_schema(name, opset, domain)
    version = schema.since_version if schema else opset
    entries = _RULES.get((canonical_domain(domain), name), [])
    for entry in entries:
        until = entry.until or (version if canonical_domain(domain) else REVIEWED_OPSET)
        if entry.since <= version <= until:
            return entry
    if entries:
        return Rule("missing", f"the rule does not cover version {version} of its definition")
    if schema and has_body(schema):
        return Rule("body", "Differentiated through its function body.")
    return Rule("missing", "no rule yet")


def has_rule(name: str, domain: str) -> bool:
    """Whether anything is registered for an operator."""
    _load_families()
    return (canonical_domain(domain), name) in _RULES


def differentiable_inputs(node: onnx.NodeProto, opset: int) -> list[int]:
    """The indices of the node's inputs through which a gradient flows, where they hold floats."""
    found = find_rule(node.op_type, opset, node.domain)
    schema = find_schema(node.op_type, opset, node.domain)
    indices = [i for i, name in enumerate(node.input) if name and (found.inputs is None or i in found.inputs)]
    if schema is None:
        return indices
    formal = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in indices]
    return [i for i, f in zip(indices, formal, strict=True) if "float" in "".join(allowed_types(schema, f))]


def own_operators() -> list[tuple[str, str, Rule]]:
    """The domain, name and latest rule of each registered operator outside the default domain."""
    _load_families()
    return [(domain, name, entries[0]) for (domain, name), entries in sorted(_RULES.items()) if domain]
