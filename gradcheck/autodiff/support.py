"""How each standard operator of the installed onnx is differentiated."""

from dataclasses import dataclass

import onnx

from gradcheck.graph import OWN_DOMAIN
from gradcheck.graph.definitions import DEFINITIONS
from gradcheck.rules import RuleKind, find_rule, own_operators

LABELS: dict[RuleKind, str] = {
    "rule": "rule",
    "body": "through its function body",
    "definition": "through its definition in standard operators",
    "zero": "zero",
    "none": "none",
    "missing": "no rule yet",
}

# Deprecated operators, which the opset upgrade rewrites as their successors before any rule is looked up.
_SUCCESSORS = {"Scatter": "ScatterElements", "Upsample": "Resize"}


@dataclass(frozen=True)
class OperatorSupport:
    """One operator's gradient. `text` is the formula and the choice at kinks, or why there is no gradient."""

    name: str
    kind: RuleKind
    text: str
    domain: str = ""

    @property
    def label(self) -> str:
        """The kind, in words."""
        return LABELS[self.kind]

    @property
    def full_name(self) -> str:
        """The name, after the domain unless that is the default one."""
        return f"{self.domain}.{self.name}" if self.domain else self.name


def operator_support(opset: int | None = None) -> list[OperatorSupport]:
    """Every operator of the default domain at an opset (by default the newest), then those of others."""
    opset = opset or onnx.defs.onnx_opset_version()
    schemas = onnx.defs.get_all_schemas_with_history()
    operators = []
    for name in sorted({s.name for s in schemas if not s.domain and s.since_version <= opset}):
        found = find_rule(_SUCCESSORS.get(name, name), opset)
        text = f"Upgraded to {_SUCCESSORS[name]}. {found.text}" if name in _SUCCESSORS else found.text
        operators.append(OperatorSupport(name, found.kind, text))
    others = {
        key: OperatorSupport(key[1], "definition", definition.text, key[0])
        for key, definition in DEFINITIONS.items()
        if key[0]
    }
    others |= {
        (domain, name): OperatorSupport(name, found.kind, found.text, domain)
        for domain, name, found in own_operators()
        if domain != OWN_DOMAIN
    }
    return operators + [others[key] for key in sorted(others)]
