"""The optimizers that `training_model` can add."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real

import numpy as np
from onnx import TensorProto, helper

from gradcheck.errors import InputError
from gradcheck.graph import find_schema, tensor_type
from gradcheck.protos import TRAINING_DOMAIN
from gradcheck.training.algorithm import Algorithm

Options = Mapping[str, float | str]


@dataclass(frozen=True)
class Optimizer:
    op_type: str | None
    """None for plain gradient descent, for which ONNX has no operator."""
    states: tuple[str, ...] = ()
    first_count: int = 0
    attributes: Options = field(default_factory=dict)


OPTIMIZERS = {
    "sgd": Optimizer(None),
    # ONNX gives Momentum no defaults. These make it PyTorch's SGD(momentum=0.9).
    "momentum": Optimizer(
        "Momentum", ("velocity",), 0, {"alpha": 0.9, "beta": 1.0, "mode": "standard", "norm_coefficient": 0.0}
    ),
    "adagrad": Optimizer("Adagrad", ("squares",)),
    # At a count of 0, ONNX's Adam leaves out its bias correction.
    "adam": Optimizer("Adam", ("velocity", "squares"), 1),
}


def plan_optimizer(name: str, learning_rate: float, options: Options | None) -> Optimizer:
    if not isinstance(name, str) or name not in OPTIMIZERS:
        raise InputError(f"unknown optimizer {name!r}: choose {', '.join(OPTIMIZERS)}")
    if not _is_amount(learning_rate):
        raise InputError(f"the learning rate must be a finite number from 0 up, not {learning_rate!r}")
    plain = OPTIMIZERS[name]
    schema = find_schema(plain.op_type, 1, TRAINING_DOMAIN) if plain.op_type else None
    known, attributes = sorted(schema.attributes) if schema else [], dict(plain.attributes)
    for key, value in (options or {}).items():
        if key not in known:
            raise InputError(f"{name} has no option {key!r}. It has: {', '.join(known) or 'none'}")
        if key == "mode" and value not in ("standard", "nesterov"):
            raise InputError(f"the option mode must be 'standard' or 'nesterov', not {value!r}")
        if key != "mode" and not _is_amount(value):
            raise InputError(f"the option {key} must be a finite number from 0 up, not {value!r}")
        if name == "adam" and key in ("alpha", "beta") and np.float32(value) >= 1:
            raise InputError(f"adam's option {key} must be below 1, not {value!r}")
        attributes[key] = value if key == "mode" else float(value)
    return Optimizer(plain.op_type, plain.states, plain.first_count, attributes)


def _is_amount(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value) and float(value) >= 0


def clip_gradients(
    algorithm: Algorithm, weights: Sequence[TensorProto], gradients: Mapping[str, str], max_norm: float
) -> dict[str, str]:
    """Scale the gradients down, if need be, until the norm of them all is `max_norm`. Gives the results."""
    if not _is_amount(max_norm) or not max_norm:
        raise InputError(f"`max_norm` must be a finite number above 0, not {max_norm!r}")
    node, widest = algorithm.node, max(weight.data_type for weight in weights)
    limit = algorithm.initializer("max_norm", np.array(max_norm, helper.tensor_dtype_to_np_dtype(widest)))
    squares = [
        node("ReduceSumSquare", [gradient], f"{gradient}_square", keepdims=0)
        for gradient in gradients.values()
    ]
    total = node(
        "Sum", [node("Cast", [square], f"{square}_wide", to=widest) for square in squares], "gradient_square"
    )
    norm = node("Sqrt", [total], "gradient_norm")
    factor = node("Div", [limit, node("Max", [norm, limit], "larger_norm")], "clip_factor")
    factors = {
        kind: node("Cast", [factor], factor, to=kind)
        for kind in sorted({weight.data_type for weight in weights})
    }
    return {
        weight.name: node(
            "Mul", [gradients[weight.name], factors[weight.data_type]], f"{weight.name}_clipped"
        )
        for weight in weights
    }


def add_optimizer(
    algorithm: Algorithm,
    optimizer: Optimizer,
    learning_rate: float,
    weights: Sequence[TensorProto],
    gradients: Mapping[str, str],
) -> None:
    """Add the optimizer's nodes and state, and bind the new weights."""
    kinds = sorted({weight.data_type for weight in weights})
    rate = algorithm.initializer(
        "learning_rate", np.array(learning_rate, helper.tensor_dtype_to_np_dtype(kinds[-1]))
    )
    count = algorithm.initializer("step_count", np.int64(optimizer.first_count))
    for kind in kinds:  # One node takes one dtype.
        alike = [weight for weight in weights if weight.data_type == kind]
        own_rate = rate if kind == kinds[-1] else algorithm.node("Cast", [rate], "rate", to=kind)
        if optimizer.op_type:
            _add_operator(algorithm, optimizer, [own_rate, count], alike, gradients)
            continue
        for weight in alike:
            step = algorithm.node("Mul", [own_rate, gradients[weight.name]], f"{weight.name}_step")
            new = algorithm.node("Sub", [weight.name, step], f"{weight.name}_new")
            algorithm.assign(weight.name, new, tensor_type(weight))
    one = algorithm.node("Constant", [], "one", value=helper.make_tensor("", TensorProto.INT64, [], [1]))
    following = algorithm.node("Add", [count, one], f"{count}_new")
    algorithm.assign(count, following, helper.make_tensor_type_proto(TensorProto.INT64, []))


def _add_operator(
    algorithm: Algorithm,
    optimizer: Optimizer,
    scalars: list[str],
    weights: list[TensorProto],
    gradients: Mapping[str, str],
) -> None:
    dtype = helper.tensor_dtype_to_np_dtype(weights[0].data_type)
    names = [weight.name for weight in weights]
    states = [
        algorithm.initializer(f"{weight.name}_{state}", np.zeros(tuple(weight.dims), dtype))
        for state in optimizer.states
        for weight in weights
    ]
    outputs = [algorithm.name(f"{name}_new") for name in (*names, *states)]
    inputs = [*scalars, *names, *(gradients[name] for name in names), *states]
    node = helper.make_node(str(optimizer.op_type), inputs, outputs, domain=TRAINING_DOMAIN)
    node.attribute.extend(helper.make_attribute(*entry) for entry in sorted(optimizer.attributes.items()))
    algorithm.graph.node.append(node)
    for index, (key, value) in enumerate(zip((*names, *states), outputs, strict=True)):
        algorithm.assign(key, value, tensor_type(weights[index % len(weights)]))
