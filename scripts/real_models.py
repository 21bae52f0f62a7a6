"""Real networks for the benchmarks: a PyTorch export, one that ships with onnx, and a Hugging Face export."""

import io
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from gradcheck.backends.loading import switch_off_telemetry


def torch_resnet18():
    """ResNet-18 in evaluation mode, with random weights."""
    import torch
    from torch import nn

    def stage(inputs, outputs, size, stride):
        return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]

    class Block(nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = outputs // inputs
            self.body = nn.Sequential(
                *stage(inputs, outputs, 3, stride), nn.ReLU(), *stage(outputs, outputs, 3, 1)
            )
            self.skip = nn.Sequential(*(stage(inputs, outputs, 1, stride) if stride > 1 else []))

        def forward(self, x):
            return torch.relu(self.body(x) + self.skip(x))

    torch.manual_seed(0)
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(Block, widths, widths[1:])
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)]
    network = nn.Sequential(*stage(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *blocks, *head)
    with torch.no_grad():
        network(torch.randn(4, 3, 64, 64))  # Gives each batch normalisation statistics of its own.
    return network.eval()


def resnet18() -> onnx.ModelProto:
    """`torch_resnet18`, exported with a symbolic batch size."""
    import torch

    file = io.BytesIO()
    names = {"input_names": ["image"], "output_names": ["logits"]}
    axes = {"image": {0: "batch"}, "logits": {0: "batch"}}
    with warnings.catch_warnings(action="ignore"):
        example = (torch.randn(1, 3, 224, 224),)
        torch.onnx.export(torch_resnet18(), example, file, dynamic_axes=axes, dynamo=False, **names)
    return onnx.load_from_string(file.getvalue())


def inception_v2() -> onnx.ModelProto:
    """onnx's InceptionV2 at opset 9, with random weights in place of its constant ones."""
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_inception_v2.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    uses = {name: (node.op_type, slot) for node in graph.node for slot, name in enumerate(node.input)}
    uses |= {node.input[0]: uses[node.output[0]] for node in graph.node if node.op_type == "Unsqueeze"}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        name, shape = node.output[0], stored[node.input[0]]
        if len(shape) > 1:
            values = rng.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))
        elif uses[name] in (("BatchNormalization", 1), ("BatchNormalization", 4), ("Mul", 1)):
            values = rng.uniform(0.8, 1.2, shape)
        else:
            values = 0.1 * rng.standard_normal(shape)
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
        graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape.tolist()))
        graph.node.remove(node)
    return model


def minilm() -> onnx.ModelProto:
    """all-MiniLM-L6-v2, as exported by Xenova. It is downloaded with huggingface_hub."""
    from huggingface_hub import hf_hub_download

    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def optimised_minilm() -> onnx.ModelProto:
    """`minilm` after onnxruntime's transformer optimiser, which fuses nearly all of it."""
    switch_off_telemetry()
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    return optimize_by_fusion(minilm(), "bert", 12, 384).model


MODELS = {
    "all-MiniLM-L6-v2": minilm,
    "all-MiniLM-L6-v2, optimised": optimised_minilm,
    "ResNet-18": resnet18,
    "InceptionV2": inception_v2,
}
