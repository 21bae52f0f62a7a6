"""`gradcheck()`."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import onnx

from gradcheck.autodiff import EditableModel, lower, warn_of_cuts
from gradcheck.backends import Engine, load, open_backend
from gradcheck.backends.tables import OperatorTable
from gradcheck.backends.weights import with_initializers
from gradcheck.check.calls import point_nearby
from gradcheck.check.dtypes import Types
from gradcheck.check.evidence import Culprit, Evidence
from gradcheck.check.examination import examine
from gradcheck.check.functions.api import check_function
from gradcheck.check.inputs import complete_inputs, take_inputs
from gradcheck.check.kernels import KernelCheck, against_kernels
from gradcheck.check.model_subject import ModelSubject
from gradcheck.check.pieces import label
from gradcheck.check.problem import Problem, RuntimeValues
from gradcheck.check.verdict import decide
from gradcheck.errors import GradcheckError, InputError, UnsupportedError
from gradcheck.graph import ModelSource, expanded, holding_model, opsets_of, required_inputs, without_maps
from gradcheck.numeric import Accepted, is_float_dtype
from gradcheck.oracle import has_kernel
from gradcheck.phrases import did_you_mean
from gradcheck.progress import announce
from gradcheck.protos import ML_DOMAIN, TRAINING_DOMAIN, initializer_names
from gradcheck.result import Result
from gradcheck.rules import has_rule


def gradcheck(
    model: ModelSource | Callable[..., Any],
    inputs: Any = None,
    *,
    wrt: str | Iterable[str] | Iterable[int] | None = None,
    weights: bool = False,
    backend: object = "onnxruntime",
    mode: str | None = None,
    order: int = 1,
    seed: int = 0,
    raise_exception: bool = True,
    vjp: Callable[..., Any] | None = None,
    dims: Mapping[str, int] | None = None,
    save_case: str | os.PathLike[str] | None = None,
    jvp: Callable[..., Any] | None = None,
    forward_ad: bool = False,
    reference: Callable[..., Any] | None = None,
    rtol: float = 0.0,
    atol: float = 0.0,
) -> Result:
    """Check gradients against finite differences.

    For an ONNX model (a proto, an `onnx_ir.Model`, a path or text), `inputs` maps names to arrays, and
    missing ones are generated with the symbolic sizes in `dims`. `wrt` names inputs, initializers or
    intermediate values and defaults to the float inputs; `weights` adds the initializers. `order=2` also
    checks second derivatives. If one node is at fault, `save_case` is the case file to write it to.

    For a function or a torch module, `inputs` is the tuple of its arguments, which may be nested. With
    torch, JAX or MLX tensors the framework's own autodiff is judged, and `forward_ad` adds its forward mode.
    Another engine is described by an `OperatorTable` as `backend`.
    Otherwise `vjp(cotangent, *inputs)` returns one gradient for each, or `jvp(tangent, *inputs)` the
    outputs' tangents. `weights` adds a module's parameters. With a `reference`, differences are taken on that
    function, which gets the arguments in float64.

    Each partial derivative may be off by `atol + rtol * abs(its value)`, on top of what rounding explains.

    Raises `GradcheckError` unless the check passes or `raise_exception` is false, and `InputError`, a
    `ValueError`, for bad arguments.
    """
    __tracebackhide__ = True
    if order not in (1, 2):
        raise InputError(f"`order` must be 1 or 2, not {order!r}")
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError(f"`seed` must be a whole number from 0 up, not {seed!r}")
    for name, value in (("rtol", rtol), ("atol", atol)):
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise InputError(f"`{name}` must be a finite number from 0 up, not {value!r}")
    accepted = Accepted(float(rtol), float(atol))
    if callable(model):
        if reference is not None and not callable(reference):
            raise InputError("`reference` must be a function of the same arguments")
        if not all(derivative is None or callable(derivative) for derivative in (vjp, jvp)):
            raise InputError("`vjp` and `jvp` must be functions: pass vjp=lambda g, *inputs: gradients")
        named = load(backend)[0] if isinstance(backend, str) and backend != "onnxruntime" else backend
        table = named if isinstance(named, OperatorTable) else None
        if mode or dims or save_case or not (table or backend == "onnxruntime"):
            raise InputError(
                "`mode`, `dims` and `save_case` are for ONNX models, and so is a `backend` that is no table"
            )
        options: dict[str, Any] = {
            "table": table,
            "wrt": wrt,
            "weights": weights,
            "vjp": vjp,
            "jvp": jvp,
            "reference": reference,
        }
        result = check_function(
            model, inputs, order=order, forward_ad=forward_ad, seed=int(seed), accepted=accepted, **options
        )
    else:
        if vjp is not None:
            raise InputError("`vjp` goes with a function; for a model, pass a backend that has a vjp method")
        if jvp is not None or forward_ad:
            raise InputError("`jvp` and `forward_ad` go with a function; for a model, pass mode='forward'")
        if reference is not None:
            raise InputError("`reference` goes with a function; a model is always run in float64")
        options = {"wrt": wrt, "weights": weights, "dims": dims or {}, "save_case": save_case}
        with ExitStack() as stack:
            loaded = stack.enter_context(holding_model(model))  # Its files cannot be written over meanwhile.
            engine = (
                backend if isinstance(backend, Engine) else stack.enter_context(open_backend(backend, mode))
            )
            result = _check_model(
                loaded, inputs, engine, order=order, seed=int(seed), accepted=accepted, **options
            )
    if result.status == "fail":
        result = replace(result, message=f"{result.message}\nrerun with the same arguments and seed={seed}")
    if raise_exception and not result:
        raise GradcheckError(result)
    return result


def _check_model(
    model: onnx.ModelProto,
    inputs: object,
    engine: Engine,
    *,
    wrt: object,
    weights: bool,
    dims: Mapping[str, int],
    save_case: str | os.PathLike[str] | None,
    order: int,
    seed: int,
    accepted: Accepted,
) -> Result:
    posed, given = _posed(model, inputs)
    standard = _standard(posed)
    variables, cut = _variables(standard, wrt, weights)
    announce("choosing inputs")
    problem = Problem(
        standard, complete_inputs(standard, given, dims, seed), variables, seed, accepted=accepted
    )
    kernels = KernelCheck() if standard is posed else against_kernels(problem, posed)
    culprits: list[Culprit] = []
    if kernels.difference:
        result = decide(Evidence(invalid=kernels.difference))
    else:
        asked = standard if engine.mode == "lowered" else posed
        other = None if engine.mode == "forward" else point_nearby(problem)
        result = examine(ModelSubject(problem, engine, asked, on_culprit=culprits.append, other=other), order)
    lines = [result.message, kernels.note, cut and f"warning: {cut}"]
    if save_case is not None and culprits and culprits[0].alone:
        lines.append(_save(culprits[0].node, culprits[0].alone, save_case))
    return replace(result, message="\n".join(filter(None, lines)))


def _posed(model: onnx.ModelProto, inputs: object) -> tuple[onnx.ModelProto, RuntimeValues]:
    """The model that a backend is asked about, and the inputs that were given for it."""
    if TRAINING_DOMAIN in opsets_of(model):
        model = lower(model)
    if ML_DOMAIN in opsets_of(model):
        model = without_maps(model)
    given = take_inputs(model, inputs)
    if overrides := {name: given.pop(name) for name in given.keys() & initializer_names(model.graph)}:
        model = with_initializers(model, overrides)
    return model, given


def _standard(model: onnx.ModelProto) -> onnx.ModelProto:
    """With definitions written out, so that the branches inside them can be followed."""
    try:
        return expanded(model, lambda name, domain: has_rule(name, domain) or has_kernel(name, domain))
    except UnsupportedError:  # The check itself reports the operator that has no forward.
        return model


def _variables(model: onnx.ModelProto, wrt: Any, weights: bool) -> tuple[list[str], str]:
    """The values to differentiate by, and the warning if their gradients are cut."""
    names = None if wrt is None else _named(model, wrt)
    try:
        editable = EditableModel(model)
    except InputError:
        if names and not weights:  # An engine with its own gradients may differentiate what we cannot read.
            return list(dict.fromkeys(names)), ""
        raise
    variables = editable.variables(names, outputs := editable.outputs(), weights)
    if not variables:
        floats = "`wrt` is empty" if wrt is not None else "the model has no float input"
        raise InputError(f"there is nothing to differentiate by: {floats}; try the weights")
    return list(variables), warn_of_cuts(editable, variables, outputs, callers=3)


def _named(model: onnx.ModelProto, wrt: Any) -> list[str]:
    names = list(wrt) if isinstance(wrt, Iterable) and not isinstance(wrt, str) else [wrt]
    values = {*required_inputs(model), *initializer_names(model.graph)}
    values.update(name for node in model.graph.node for name in node.output if name)
    types = Types(model)
    for name in names:
        if not isinstance(name, str) or name not in values:
            hint = did_you_mean(name, values)
            raise InputError(f"`wrt` names {name!r}, which is not a value of the model.{hint}")
        if (dtype := types[name]) is not None and not is_float_dtype(dtype):
            raise InputError(f"`wrt` names {name!r}, which holds {dtype} and so has no gradient")
    return names


def _save(node: onnx.NodeProto, alone: Problem, path: str | os.PathLike[str]) -> str:
    """Write the node at fault as a case file, and say so. A failure to write does not cost the verdict."""
    from gradcheck.catalog import case_from_model, write_cases

    name = re.sub(r"[^A-Za-z0-9_.+]+", "-", label(node)).strip("-.") or "node"
    try:
        why = "A node of a larger model, at its real inputs."
        case = case_from_model(alone.model, alone.inputs, alone.wrt, op=node.op_type, name=name, why=why)
        write_cases(Path(path), [case])
    except InputError as error:
        return f"the node was not saved: {error}"
    return f"the node is saved as a case in {os.fspath(path)}"
