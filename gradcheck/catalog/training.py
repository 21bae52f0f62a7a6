"""The `Training/*` cases: small networks, each trained for a few steps with each optimizer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from gradcheck.catalog.case import DEFAULT_OPSET, STATIC, case_id
from gradcheck.catalog.schemas import ONNX_TYPE_NAMES
from gradcheck.catalog.values import Array, derive_seed

STEPS = 3
"""The first step starts from an empty state, the second from one gradient, and the third from a blend."""

# Large, so that an error of 1 % in a step stands well clear of the rounding of the weight that it moves.
_LEARNING_RATE = 0.1


@dataclass(frozen=True)
class Network:
    signature: str
    """The inputs and outputs in ONNX text, with T for the dtype under test."""
    nodes: str
    weights: Mapping[str, tuple[int, ...]]
    """Drawn around 0, but around 1 if the name ends in `scale` or `var`."""
    loss: str
    classes: int = 0
    """How many values an integer input may take."""
    class_axis: int | None = None
    constants: Mapping[str, object] = field(default_factory=dict)


_NETWORKS = {
    "mlp": Network(
        "(T[6,4] x) => (T[6,3] y)",
        """h = Gemm<transB = 1>(x, w1, b1)
        a = Relu(h)
        y = Gemm(a, w2, b2)""",
        {"w1": (5, 4), "b1": (5,), "w2": (5, 3), "b2": (3,)},
        "mse",
    ),
    # The gradient of `bias` is zero, since the normalisation takes the mean off again.
    "cnn": Network(
        "(T[4,2,4,5] x) => (T[4,3] y)",
        """c = Conv<pads = [1, 0, 0, 1]>(x, kernel, bias)
        n, mean2, var2 = BatchNormalization<training_mode = 1, momentum = 0.75>(c, scale, shift, mean, var)
        a = Relu(n)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a)
        f = Flatten(p)
        scores = Gemm(f, w, b)
        y = Softmax(scores)""",
        {"kernel": (3, 2, 2, 2), "w": (12, 3), "b": (3,)}
        | dict.fromkeys(("bias", "scale", "shift", "mean", "var"), (3,)),
        "cross-entropy",
        classes=3,
    ),
    # One causal block with two heads, whose embedding also scores the next token.
    "transformer": Network(
        "(int64[3,3] tokens) => (T[3,3,5] y)",
        """embedded = Gather(embedding, tokens)
        x = Add(embedded, positions)
        n1 = LayerNormalization(x, first_scale, first_shift)
        qkv = MatMul(n1, w_qkv)
        heads = Reshape(qkv, by_head)
        stacked = Transpose<perm = [0, 2, 1, 3]>(heads)
        q, k, v = Split<axis = 1, num_outputs = 3>(stacked)
        kt = Transpose<perm = [0, 1, 3, 2]>(k)
        products = MatMul(q, kt)
        scaled = Mul(products, temperature)
        masked = Where(causal, scaled, hidden)
        attention = Softmax(masked)
        mixed = MatMul(attention, v)
        by_token = Transpose<perm = [0, 2, 1, 3]>(mixed)
        joined = Reshape(by_token, by_width)
        attended = MatMul(joined, w_out)
        r1 = Add(x, attended)
        n2 = LayerNormalization(r1, second_scale, second_shift)
        up = MatMul(n2, w_up)
        gate = Sigmoid(up)
        gated = Mul(up, gate)
        down = MatMul(gated, w_down)
        r2 = Add(r1, down)
        table = Transpose(embedding)
        y = MatMul(r2, table)""",
        {"embedding": (5, 4), "positions": (3, 4), "w_qkv": (4, 12), "w_out": (4, 4)}
        | {"w_up": (4, 3), "w_down": (3, 4)}
        | dict.fromkeys(("first_scale", "first_shift", "second_scale", "second_shift"), (4,)),
        "cross-entropy",
        classes=5,
        class_axis=-1,
        constants={
            "by_head": [3, 3, 6, 2],
            "by_width": [3, 3, 4],
            "temperature": 0.5**0.5,
            "hidden": -1e4,
            "causal": np.tri(3, dtype=bool),
        },
    ),
}

# Each optimizer runs with its defaults, and with every attribute moved off them by enough to be seen.
_OPTIONS: dict[str, dict[str, dict[str, float | str]]] = {
    "sgd": {},
    "momentum": {
        "cnn": {"alpha": 0.75, "beta": 0.5, "norm_coefficient": 0.125},
        "transformer": {"mode": "nesterov"},
    },
    "adagrad": {"transformer": {"decay_factor": 0.25, "epsilon": 0.01, "norm_coefficient": 0.125}},
    "adam": {
        "transformer": {
            "alpha": 0.75,
            "beta": 0.875,
            "epsilon": 0.01,
            "norm_coefficient": 0.125,
            "norm_coefficient_post": 0.0625,
        }
    },
}


@dataclass(frozen=True)
class TrainingCase:
    network: str
    optimizer: str
    op: str = "Training"
    opset: int = DEFAULT_OPSET
    added: int = 1
    dtypes: tuple[str, ...] = ("float32", "float64")
    """ONNX's optimizers take no other."""
    imports: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.network}-{self.optimizer}"

    def poses(self, native: bool = False) -> tuple[str, ...]:
        return (STATIC,)

    def edition(self, pose: str) -> int:
        return self.added

    def instantiate(self, dtype: str, seed: int = 0) -> tuple[onnx.ModelProto, list[dict[str, Array]]]:
        """The training model, and a batch for each step."""
        from gradcheck.training import training_model

        network = _NETWORKS[self.network]
        rng = np.random.default_rng(derive_seed(case_id(self, dtype), seed))
        signature = network.signature.replace("T[", f"{ONNX_TYPE_NAMES[dtype]}[")
        header = f'<ir_version: 8, opset_import: ["": {self.opset}]>'
        model = onnx.parser.parse_model(f"{header} {self.network} {signature} {{ {network.nodes} }}")
        values = {name: np.asarray(value) for name, value in network.constants.items()}
        for name, shape in network.weights.items():
            values[name] = rng.uniform(-0.5, 0.5, shape) + name.endswith(("scale", "var"))
        for name, value in values.items():
            typed = value.astype(dtype) if value.dtype.kind == "f" else value
            model.graph.initializer.append(onnx.numpy_helper.from_array(typed, name))
        model = training_model(
            model,
            loss=network.loss,
            optimizer=self.optimizer,
            learning_rate=_LEARNING_RATE,
            optimizer_options=_OPTIONS[self.optimizer].get(self.network),
            class_axis=network.class_axis,
        )

        def draw(value: onnx.ValueInfoProto) -> Array:
            shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            if value.type.tensor_type.elem_type == onnx.TensorProto.INT64:
                return rng.integers(network.classes, size=shape, dtype=np.int64)
            return rng.standard_normal(shape).astype(dtype)

        inputs = [*model.graph.input, *model.training_info[0].algorithm.input]
        return model, [{value.name: draw(value) for value in inputs} for _ in range(STEPS)]


def training_cases() -> list[TrainingCase]:
    return [TrainingCase(network, optimizer) for network in _NETWORKS for optimizer in _OPTIONS]
