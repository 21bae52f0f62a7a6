"""`gradcheck ops`."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gradcheck.cli import _options as options
from gradcheck.errors import InputError

if TYPE_CHECKING:
    from onnx import ModelProto

    from gradcheck.autodiff import Argument, OperatorSupport

# NumPy's limit on the number of axes.
_MAX_RANK = 64

_INPUT_HELP = (
    "The operator's next input: a rank (2), a shape (N,3 or 5,), either after a type (int32:2), "
    "a constant (=1,2 or =0.5), or - to omit it. Repeatable. Default: as in its first bundled case."
)


def command(
    op: Annotated[str | None, options.argument("[OP]", "An operator, in any letter case.")] = None,
    inputs: Annotated[list[str] | None, typer.Option("--input", metavar="SPEC", help=_INPUT_HELP)] = None,
    attributes: Annotated[
        list[str] | None,
        typer.Option("--attr", metavar="NAME=VALUE", help="Such as transB=1 or pads=1,0. Repeatable."),
    ] = None,
    outputs: Annotated[
        int, typer.Option(metavar="N", min=1, max=1024, help="With --input: how many outputs it has.")
    ] = 1,
    dtype: Annotated[str, typer.Option(metavar="T", help="The float type.")] = "float32",
    opset: Annotated[
        int | None, typer.Option(metavar="N", min=7, help="Default: 18, or the operator's first.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT", help="Write the gradient as a FunctionProto."),
    ] = None,
    imports: options.Imports = None,
) -> None:
    """List how every operator is differentiated, or show one operator's formula and gradient graph."""
    options.check_writable(output)
    import onnx

    from gradcheck.autodiff import gradient_function, operator_support
    from gradcheck.catalog import installed_opset, parse_dtype
    from gradcheck.graph import write_atomically
    from gradcheck.validation import choose

    options.import_all(imports)
    if opset and opset > installed_opset():
        raise InputError(f"the installed onnx stops at opset {installed_opset()}")
    operators = {support.full_name: support for support in operator_support()}
    if op is None:
        if output or inputs or attributes:
            raise InputError("name an operator, as in `gradcheck ops Gemm`")
        _list(operator_support(opset))
        return
    support = operators[choose(op, operators, "operator")]
    has_graph = support.kind in ("rule", "body", "zero") and not support.domain
    if not has_graph and output:
        cause = "use `gradcheck grad` on a model that calls it" if support.domain else support.text
        raise InputError(f"there is no gradient function to write for {support.full_name}: {cause}")
    print(f"{support.full_name}: {support.label}\n\n{support.text}")
    if not has_graph:
        return
    given = dict(map(_attribute, attributes or ()))
    model = _example(support.name, opset, parse_dtype(dtype), inputs or [], given, outputs)
    function = gradient_function(model, f"{support.name}Grad")
    print(
        f"\nFor\n\n{onnx.printer.to_text(model.graph)}\n\nthe gradient is\n\n{onnx.printer.to_text(function)}"
    )
    if output:
        as_text = output.suffix.lower() in (".onnxtxt", ".txt")
        write_atomically(output, onnx.printer.to_text(function) if as_text else function.SerializeToString())
        print(f"\nWrote {output}: the function {function.name} of the domain {function.domain!r}.")


def _list(operators: "list[OperatorSupport]") -> None:
    width = max(len(support.full_name) for support in operators)
    for support in operators:
        reason = f": {support.text}" if support.kind in ("zero", "none") else ""
        print(f"{support.full_name:{width}}  {support.label}{reason}")
    counts = Counter(support.label for support in operators).most_common()
    print(f"\n{len(operators)} operators. " + ", ".join(f"{label}: {count}" for label, count in counts) + ".")


def _example(
    name: str, opset: int | None, dtype: str, inputs: list[str], attributes: dict[str, Any], outputs: int
) -> "ModelProto":
    """The node that the flags describe, or else the operator's first bundled case with symbolic sizes."""
    import onnx

    from gradcheck.autodiff import set_attributes, single_node_model
    from gradcheck.catalog import DEFAULT_OPSET, bundled_cases, instantiate, numpy_type
    from gradcheck.graph import find_schema

    bundled = () if inputs else bundled_cases()
    if cases := [c for c in bundled if c.op == name and dtype in c.dtypes and opset in (None, c.opset)]:
        case = min(cases, key=lambda case: case.opset < DEFAULT_OPSET)
        drawn = instantiate(case, dtype, avoid_kinks=False)
        model = drawn.posed("symbolic" if "symbolic" in case.poses() else "static")
        for node in model.graph.node:
            if node.op_type == name:
                set_attributes(node, case.opset, attributes)
        return model
    if opset is None:
        history = [s for s in onnx.defs.get_all_schemas_with_history() if s.name == name and not s.domain]
        opset = max(DEFAULT_OPSET, min(schema.since_version for schema in history))
    schema = find_schema(name, opset)
    specs = inputs or ["2"] * (schema.min_input if schema else 0)
    return single_node_model(name, opset, numpy_type(dtype), list(map(_argument, specs)), attributes, outputs)


def _literal(text: str) -> Any:
    """A number or a word, or a list of them if there is a comma or a bracket."""
    text = text.strip()
    if "," in text or text.startswith("["):
        return [_literal(item) for item in text.strip("[]").split(",") if item.strip()]
    try:
        return json.loads(text)
    except ValueError:
        return text


def _attribute(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--attr wants NAME=VALUE, not {text!r}")
    return name.strip(), value if name.strip() == "equation" else _literal(value)


def _argument(spec: str) -> "Argument":
    import numpy as np

    from gradcheck.catalog import numpy_type, parse_type
    from gradcheck.graph import Type

    if spec == "-":
        return None
    if spec.startswith("="):
        try:
            return np.array(_literal(spec[1:]), np.float64)
        except (ValueError, TypeError):
            raise InputError(f"--input {spec}: a constant must be numbers") from None
    prefix, _, sizes = spec.rpartition(":")
    dtype = numpy_type(parse_type(prefix)) if prefix else None
    shape = _literal(sizes)
    if type(shape) is int and 0 <= shape <= _MAX_RANK:
        return Type(dtype, (None,) * shape)
    if isinstance(shape, list) and all(re.fullmatch(r"\d{1,18}|[A-Za-z_]\w*", str(size)) for size in shape):
        return Type(dtype, tuple(shape))
    raise InputError(
        f"--input {spec}: expected a rank such as 2, a shape such as N,3, a constant such as =1, or -"
    )
