"""Native mode for a backend without a `vjp`: a graph with ONNX's own Gradient operator.

Gradient differentiates one scalar, so the outputs are wrapped in ReduceSum(Mul(y, cotangent)).
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import onnx
from onnx import helper

from gradcheck.backends.values import RuntimeValues
from gradcheck.errors import BackendError, InputError, UnsupportedError
from gradcheck.protos import (
    TRAINING_DOMAIN,
    GradientGraph,
    canonical_domain,
    copy_of,
    declaration,
    initializer_types,
    make_gradient,
    namer,
    opsets_of,
    required_inputs,
    upstream,
)

_WRAPPER = "the wrapper around every case, Gradient of ReduceSum(Mul(y, cotangent))"
# The wrapper's gradient is 1 × cotangent, which is exact. This leaves room for an engine that works at
# float32 whatever the dtype: that is the judge's to report, as `imprecise`.
_WRAPPER_TOLERANCE = 4 * float(np.finfo(np.float32).eps)
# The wrapper's operators first take their present form here; it serves for models without default domain.
_DEFAULT_OPSET = 13


def with_loss(
    model: onnx.ModelProto, cotangents: RuntimeValues
) -> tuple[onnx.ModelProto, dict[str, str], str]:
    """A copy that computes the scalar, the input that takes each cotangent, and the scalar's name."""
    if sequences := [name for name, value in cotangents.items() if not isinstance(value, np.ndarray)]:
        raise UnsupportedError(f"only tensors can be summed into a scalar loss, not {sequences[0]!r}")
    wrapped = copy_of(model)
    graph = wrapped.graph
    fresh = namer(graph)
    if "" not in opsets_of(wrapped):
        wrapped.opset_import.append(helper.make_opsetid("", _DEFAULT_OPSET))

    def emit(op_type: str, *inputs: str, **attributes: int) -> str:
        output = fresh(f"loss_{op_type.lower()}")
        graph.node.append(helper.make_node(op_type, inputs, [output], name=output, **attributes))  # type: ignore[arg-type]
        return output

    dtypes = {value.dtype for value in cotangents.values()}
    common = (
        dtypes.pop() if len(dtypes) == 1 else np.result_type("float32", *(d for d in dtypes if d == "f8"))
    )
    seeds, loss = {}, ""
    for name, value in cotangents.items():
        seeds[name] = fresh(f"{name}_grad")
        graph.input.append(declaration(seeds[name], value))
        term = emit("ReduceSum", emit("Mul", name, seeds[name]), keepdims=0)
        if value.dtype != common:
            term = emit("Cast", term, to=helper.np_dtype_to_tensor_dtype(common))
        loss = emit("Add", loss, term) if loss else term
    graph.value_info.append(declaration(loss, np.zeros((), common)))
    return wrapped, seeds, loss


def wrap(model: onnx.ModelProto, cotangents: RuntimeValues, wrt: Sequence[str]) -> GradientGraph:
    """A copy of the model that also computes the gradients, with Gradient nodes."""
    types = _types(model, wrt)
    wrapped, seeds, loss = with_loss(model, cotangents)
    graph = wrapped.graph
    fresh = namer(graph)
    # Gradient holds its variables independent of each other, so each intermediate one gets its own node.
    computed = {name for node in graph.node for name in node.output}
    groups = [[name for name in wrt if name not in computed], *([name] for name in wrt if name in computed)]
    gradients = {name: fresh(f"{name}_grad") for name in wrt}
    for xs in filter(None, groups):
        reached = upstream(graph.node, [loss], xs)
        zs = [name for name in required_inputs(wrapped) if name in reached and name not in xs]
        outputs = [gradients[name] for name in xs]
        graph.node.append(make_gradient(xs, zs, loss, outputs, fresh("gradient")))
    graph.output.extend(helper.make_value_info(gradients[name], types[name]) for name in wrt)
    if TRAINING_DOMAIN not in opsets_of(wrapped):
        wrapped.opset_import.append(helper.make_opsetid(TRAINING_DOMAIN, 1))
    return GradientGraph(wrapped, seeds, gradients)


class Wrapper:
    """A way to differentiate ReduceSum(Mul(y, cotangent)), which has to prove itself before it is used.

    Otherwise one fault in ReduceSum or Mul would be blamed on every operator. `gradients` takes a model,
    its inputs, the cotangents and the variables.
    """

    def __init__(
        self, gradients: Callable[[onnx.ModelProto, RuntimeValues, RuntimeValues, list[str]], RuntimeValues]
    ) -> None:
        self._gradients = gradients
        self._sound: set[object] = set()

    def prove(self, like: onnx.ModelProto, cotangents: RuntimeValues) -> None:
        """Raise unless the bare wrapper gets the right gradient at these shapes and dtypes."""
        opset = opsets_of(like).get("")
        signature = opset, tuple((seed.dtype, seed.shape) for seed in cotangents.values())
        if signature not in self._sound:
            _check_wrapper(self._gradients, like, cotangents)
            self._sound.add(signature)


def _check_wrapper(
    gradients: Callable[..., RuntimeValues], like: onnx.ModelProto, cotangents: RuntimeValues
) -> None:
    seeds = {f"y{index}": value for index, value in enumerate(cotangents.values())}
    graph = helper.make_graph([], "wrapper", [declaration(name, value) for name, value in seeds.items()], [])
    opsets = [entry for entry in like.opset_import if not canonical_domain(entry.domain)]
    bare = helper.make_model(graph, opset_imports=opsets, ir_version=like.ir_version)
    feeds = {name: np.full_like(value, 0.5) for name, value in seeds.items()}  # not 1, which hides a factor
    try:
        results = gradients(bare, feeds, seeds, list(seeds))
    except (NotImplementedError, BackendError) as error:
        raise type(error)(f"in {_WRAPPER}: {error}") from error
    for name, expected in seeds.items():
        actual = results.get(name)
        if not isinstance(actual, np.ndarray) or actual.shape != expected.shape:
            fault = f"no gradient of shape {list(expected.shape)}"
        elif not np.allclose(actual.astype("f8"), expected.astype("f8"), _WRAPPER_TOLERANCE, 0):
            worst = np.argmax(np.abs(actual.astype("f8") - expected.astype("f8")))
            fault = (
                f"{float(actual.flat[worst]):.6g} where the cotangent is {float(expected.flat[worst]):.6g}"
            )
        else:
            continue
        raise BackendError(
            f"{_WRAPPER}, gives {fault}. The model's own gradients cannot be judged through it"
        )


def _types(model: onnx.ModelProto, names: Collection[str]) -> dict[str, onnx.TypeProto]:
    types = initializer_types(model.graph) | {value.name: value.type for value in model.graph.input}
    if not types.keys() >= set(names):
        from gradcheck.graph import value_types

        types = value_types(model) | types
    if unknown := [name for name in names if name not in types]:
        raise InputError(f"the model has no value of known type named {unknown[0]!r}")
    return types
