"""One stage of a training model as a plain model, from state and batch to loss and new state."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from onnx import ModelProto, NodeProto, TrainingInfoProto, TypeProto

from gradcheck.graph import combined, extract, initializers_of, is_float, load_model, tensor_type, value_types
from gradcheck.protos import is_gradient, named_by, required_inputs


@dataclass(frozen=True)
class Stage:
    model: ModelProto
    """It still holds the training operators. Each variable that it reads is a required input."""
    variables: Mapping[str, TypeProto]
    """The initializers, of those that this stage can see, that training changes."""
    updates: Mapping[str, str]
    """The output that each variable of this stage takes."""
    loss: str | None

    @cached_property
    def gradient_nodes(self) -> list[NodeProto]:
        return list(filter(is_gradient, self.model.graph.node))

    @cached_property
    def gradients(self) -> dict[str, str]:
        """The value that holds the gradient of each variable."""
        pairs = (zip(named_by(node, "xs"), node.output, strict=False) for node in self.gradient_nodes)
        return {x: y for found in pairs for x, y in found if y and x in self.variables}

    @cached_property
    def outputs(self) -> dict[str, TypeProto]:
        return {value.name: value.type for value in self.model.graph.output}

    @cached_property
    def batch(self) -> dict[str, TypeProto]:
        """What is fed to a step, except scalars such as a learning rate."""
        fed = set(required_inputs(self.model)) - self.variables.keys()
        inputs = self.model.graph.input
        return {
            info.name: info.type for info in inputs if info.name in fed and info.type.tensor_type.shape.dim
        }

    def loss_model(self) -> ModelProto:
        """The forward pass alone."""
        assert self.loss is not None
        return extract(self.model, {self.loss: self.outputs[self.loss]})


def stages_of(model: ModelProto) -> list[Stage]:
    """The stages of a model with valid bindings, without those that do nothing."""
    inference = {tensor.name for tensor in model.graph.initializer}
    shared = {entry.key for info in model.training_info for entry in info.update_binding} & inference
    stages = (_stage(model, info, shared) for info in model.training_info)
    return [stage for stage in stages if stage is not None]


def _stage(model: ModelProto, info: TrainingInfoProto, shared: set[str]) -> Stage | None:
    updates = {entry.key: entry.value for entry in info.update_binding}
    if not updates and not info.algorithm.output:
        return None
    tensors = initializers_of(model, info)
    variables = {
        name: tensor_type(tensor) for name, tensor in tensors.items() if name in shared or name in updates
    }
    whole = load_model(combined(model, [info.algorithm]))
    types = value_types(whole)
    outputs = {value: types.get(value, variables[key]) for key, value in updates.items()}
    if (loss := _find_loss(whole, info, types)) is not None:
        outputs = {loss: types.get(loss, TypeProto())} | outputs
    return Stage(extract(whole, outputs, variables), variables, updates, loss) if outputs else None


def _find_loss(whole: ModelProto, info: TrainingInfoProto, types: Mapping[str, TypeProto]) -> str | None:
    """ONNX does not mark the loss. It is the output so named, a Gradient's `y`, or an unbound output."""
    bound = {entry.value for entry in info.update_binding}
    outputs = [value.name for value in info.algorithm.output]
    candidates = [name for name in outputs if name == "loss"]
    for nodes in (info.algorithm.node, whole.graph.node):
        candidates += [name for node in nodes if is_gradient(node) for name in named_by(node, "y")]
    floats = [
        x for x in outputs if x not in bound and x in types and is_float(types[x].tensor_type.elem_type)
    ]
    candidates += sorted(floats, key=lambda name: len(types[name].tensor_type.shape.dim))
    return next(iter(candidates), None)
