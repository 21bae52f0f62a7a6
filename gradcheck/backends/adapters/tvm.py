"""Apache TVM: the Relax importer, Relax's Gradient pass in native mode, and LLVM."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from gradcheck.backends.adapters.common import (
    Prepared,
    per_shape,
    quietly,
    refusals,
    require_tensors,
    with_static_shapes,
    with_variables,
)
from gradcheck.backends.excerpt import EngineCall, Excerpt, ExcerptWriter
from gradcheck.backends.gradient_node import Wrapper, with_loss
from gradcheck.backends.values import RuntimeValue, RuntimeValues
from gradcheck.protos import all_nodes, required_inputs, uses_batch_statistics

_MISSING = (
    "FPrimalGradient has not been registered",
    "cannot handle ShapeExpr",
    r"\bOnly constant\b",
    "Only Tensors of floating point dtype",
    "target must be a float scalar",
    r"must be (?:a constant|\w+ for Relax frontend)",
    "requires the input new shape to be Shape",
    "Missing outputs during conversion",
    "CodeGenVM cannot emit this Relax operator",
)

_SCRIPT = """\
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

module = relax.transform.DecomposeOpsFor{phase}()(from_onnx(model))
"""
_RUN_SCRIPT = """\
machine = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())


def run(inputs):
    results = machine["main"](*map(tvm.runtime.tensor, inputs.values()))
    results = [results] if len(model.graph.output) == 1 else results
    return [y.numpy() if hasattr(y, "numpy") else np.array(y) for y in results]
"""
_VJP_SCRIPT = """\
# The last output is the loss. Gradient wants a tuple of variables, and not a variable that holds a tuple.
*bindings, last = (binding for block in module["main"].body.blocks for binding in block.bindings)
builder = relax.BlockBuilder()
with builder.function("main", list(module["main"].params)):
    with builder.dataflow():
        for binding in bindings:
            builder.emit_normalized(binding)
        results = [builder.emit_output(field) for field in last.value.fields]
    builder.emit_func_output(results)
module = builder.get()
variables = [module["main"].params[list(inputs).index(name)] for name in wrt]
module = relax.transform.Gradient("main", variables, len(results) - 1)(module)
del module["main"]
machine = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())
results, found = machine["main_adjoint"](*map(tvm.runtime.tensor, inputs.values()))
outputs = {value.name: y.numpy() for value, y in zip(model.graph.output, results) if hasattr(y, "numpy")}
gradients = {name: gradient.numpy() for name, gradient in zip(wrt, found)}
"""


class Tvm:
    version = tvm.__version__

    def __init__(self) -> None:
        self._wrapper = Wrapper(_of_bare_loss)

    def prepare(self, model: onnx.ModelProto) -> Prepared:
        require_tensors(model)
        return per_shape(model, _build)

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[Any, Any]:
        model, feeds = with_variables(model, inputs, wrt)
        self._wrapper.prove(model, cotangents)
        return _through_loss(model, feeds, cotangents, wrt)

    def excerpt(self, call: EngineCall, draft: ExcerptWriter) -> Excerpt:
        is_run = call.kind == "run"
        source = _SCRIPT.format(phase="Training" if _trains(call.model, not is_run) else "Inference")
        if is_run:
            return Excerpt(source + _RUN_SCRIPT, with_static_shapes(call.model, call.inputs), call.inputs)
        model, feeds = with_variables(call.model, call.inputs, call.wrt)
        return Excerpt(source + _VJP_SCRIPT, *_ending_in_loss(model, feeds, call.seeds))


def _of_bare_loss(
    model: onnx.ModelProto, feeds: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
) -> RuntimeValues:
    """The importer returns a tuple only if the loss is not the only output."""
    model.graph.output.extend(model.graph.input)
    return _through_loss(model, feeds, cotangents, wrt)[1]


def _ending_in_loss(
    model: onnx.ModelProto, feeds: RuntimeValues, cotangents: RuntimeValues
) -> tuple[onnx.ModelProto, RuntimeValues]:
    """And its inputs in order."""
    model, seeds, loss = with_loss(with_static_shapes(model, feeds), cotangents)
    feeds = feeds | {seeds[name]: value for name, value in cotangents.items()}
    model.graph.output.extend(value for value in model.graph.value_info if value.name == loss)
    return model, {name: feeds[name] for name in required_inputs(model)}


def _through_loss(
    model: onnx.ModelProto, feeds: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
) -> tuple[Any, RuntimeValues]:
    model, feeds = _ending_in_loss(model, feeds, cotangents)
    names = list(feeds)
    with _calling():
        module = _returning_each(_import(model, for_gradient=True)["main"])
        variables = [module["main"].params[names.index(name)] for name in wrt]
        module = relax.transform.Gradient("main", variables, len(model.graph.output) - 1)(module)
        del module["main"]
        outputs, gradients = _compile(module, "main_adjoint")([feeds[name] for name in names])
    return outputs[:-1], dict(zip(wrt, gradients, strict=True))


def _build(model: onnx.ModelProto) -> Callable[[Sequence[RuntimeValue]], list[RuntimeValue]]:
    with _calling():
        function = _compile(_import(model), "main")

    def run(inputs: Sequence[RuntimeValue]) -> list[RuntimeValue]:
        with _calling():
            results = function(inputs)
        return [results] if len(model.graph.output) == 1 else results

    return run


def _import(model: onnx.ModelProto, *, for_gradient: bool = False) -> Any:
    """Import and decompose."""
    if any(node.op_type == "Attention" and not node.domain for node in all_nodes(model.graph)):
        raise NotImplementedError("the Attention that it imports is com.microsoft's, not the standard's")
    if _trains(model, for_gradient):
        return relax.transform.DecomposeOpsForTraining()(from_onnx(model))
    return relax.transform.DecomposeOpsForInference()(from_onnx(model))


def _trains(model: onnx.ModelProto, for_gradient: bool) -> bool:
    """The choice of pass, not the node, decides which statistics a batch norm uses."""
    modes = {
        uses_batch_statistics(node) for node in all_nodes(model.graph) if node.op_type == "BatchNormalization"
    }
    if len(modes) > 1:
        raise NotImplementedError("it cannot mix training and inference BatchNormalization in one model")
    return modes.pop() if modes else for_gradient


def _returning_each(function: Any) -> Any:
    """The importer returns one variable that holds a tuple. Gradient wants a tuple of variables."""
    if not all(isinstance(block, relax.DataflowBlock) for block in function.body.blocks):
        raise NotImplementedError("its Gradient pass takes one dataflow block, so no control flow")
    *bindings, last = (binding for block in function.body.blocks for binding in block.bindings)
    if any(isinstance(binding, relax.MatchCast) for binding in bindings):
        raise NotImplementedError("its Gradient pass takes no shapes that are known only at run time")
    builder = relax.BlockBuilder()
    with builder.function("main", list(function.params)):
        with builder.dataflow():
            for binding in bindings:
                builder.emit_normalized(binding)
            results = [builder.emit_output(field) for field in last.value.fields]
        builder.emit_func_output(results)
    return builder.get()


def _compile(module: Any, name: str) -> Callable[[Sequence[RuntimeValue]], Any]:
    machine = relax.VirtualMachine(tvm.compile(module, target="llvm"), tvm.cpu())
    return lambda inputs: _from_tvm(machine[name](*map(tvm.runtime.tensor, inputs)))


def _from_tvm(value: Any) -> RuntimeValue:
    if hasattr(value, "numpy"):
        return value.numpy()
    if isinstance(value, int | float | tvm.runtime.ShapeTuple):  # Shape and Size give no tensors there
        return np.array(value)
    return [_from_tvm(item) for item in value]


@contextlib.contextmanager
def _calling() -> Iterator[None]:
    # The importer prints the operands of a node that it fails on.
    with quietly(), refusals(*_MISSING), contextlib.redirect_stdout(io.StringIO()):
        yield
