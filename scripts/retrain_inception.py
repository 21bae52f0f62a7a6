"""Re-train onnx's InceptionV2 on one small batch, and fail unless its loss falls.

python scripts/retrain_inception.py [--steps N] [--batch N] [--ranks N]
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from gradcheck import Trainer, training_model
from gradcheck.graph.editing import replace_nodes

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light/light_inception_v2.onnx"


def inception(rng: np.random.Generator) -> onnx.ModelProto:
    """The architecture with random weights for its ConstantOfShape nodes, and a symbolic batch size."""
    model = onnx.load(LIGHT)
    graph = model.graph
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    readers = {name: (node.op_type, i) for node in graph.node for i, name in enumerate(node.input)}
    unsqueezed = {node.input[0]: node.output[0] for node in graph.node if node.op_type == "Unsqueeze"}
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            name, shape = node.output[0], stored.pop(node.input[0])
            if len(shape) > 1:  # He's initialisation keeps the size of the activations.
                value = rng.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
            else:
                reader = readers[unsqueezed.get(name, name)]
                is_scale = reader[0] == "Mul" or reader in (
                    ("BatchNormalization", 1),
                    ("BatchNormalization", 4),
                )
                value = np.full(shape, float(is_scale))
            stored[name] = value.astype(np.float32)
        elif node.op_type == "Reshape":
            stored[node.input[1]] = np.array([-1, *stored[node.input[1]][1:]])
    replace_nodes(graph, [node for node in graph.node if node.op_type != "ConstantOfShape"])
    given = {tensor.name for tensor in graph.initializer}
    image = next(value for value in graph.input if value.name not in given)
    inputs = [onnx.helper.make_value_info(image.name, image.type)]
    for field in ("input", "initializer", "value_info"):
        graph.ClearField(field)
    graph.input.extend(inputs)
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in stored.items())
    for value in (*graph.input, *graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "N"
    model.ir_version = 4  # From this version on, initializers need not be inputs.
    return model


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--ranks", type=int, help="partition the gradients; the statistics then stay fixed")
    arguments = parser.parse_args()
    rng = np.random.default_rng(0)
    model = inception(rng)
    feeds = {
        model.graph.input[0].name: rng.standard_normal((arguments.batch, 3, 224, 224), np.float32),
        "target": rng.choice(1000, arguments.batch, replace=False),
    }
    start = time.process_time()
    model = training_model(model, optimizer="adam", learning_rate=1e-4, batch_statistics=not arguments.ranks)
    trainer = Trainer(model, ranks=arguments.ranks)
    print(f"prepared in {time.process_time() - start:.1f} CPU-s")
    losses = []
    for step in range(1, arguments.steps + 1):
        start = time.process_time()
        losses.append(trainer.step(feeds))
        print(f"step {step}: loss {losses[-1]:.4f}, {time.process_time() - start:.1f} CPU-s", flush=True)
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.1f} GiB")
    return 0 if losses[-1] < losses[0] else 1


if __name__ == "__main__":
    sys.exit(main())
