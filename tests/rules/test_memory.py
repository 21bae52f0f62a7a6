"""No gradient graph holds a value out of proportion to the inputs and outputs of its forward pass."""

import numpy as np
import onnx
import pytest

from gradcheck import differentiate
from gradcheck.oracle import Evaluator
from gradcheck.oracle.program import Program

# No node here comes near the 27 copies that a rule may hold. A table of all taps would be hundreds.
MOST = 10
BOXES = np.float32(np.tile([[1, 2, 37, 38]], (100, 1)))
IMAGE, SIGNAL = (1, 2, 64, 64), (1, 2, 2000)

NODES = [
    *(
        (f"{pool}<{attrs}>", [image])
        for pool in ("MaxPool", "LpPool", "AveragePool")
        for attrs, image in [
            ("kernel_shape = [15, 15], pads = [7, 7, 7, 7]", IMAGE),
            ("kernel_shape = [60, 60]", IMAGE),
            ("kernel_shape = [12, 14], dilations = [4, 4], strides = [4, 4]", IMAGE),
            ("kernel_shape = [300], dilations = [3]", SIGNAL),
        ]
    ),
    ("Conv<pads = [7, 7, 7, 7]>", [IMAGE, (2, 2, 15, 15)]),
    ("Conv<group = 2, dilations = [3], strides = [2]>", [SIGNAL, (2, 1, 300)]),
    ("Conv<group = 2, strides = [16, 16]>", [IMAGE, (64, 1, 16, 16)]),
    ("ConvTranspose", [IMAGE, (2, 2, 15, 15)]),
    ("ConvTranspose<group = 2, strides = [8, 8]>", [(1, 2, 8, 8), (2, 1, 16, 16)]),
    ("Col2Im<dilations = [4, 4], strides = [4, 4]>", [(1, 144, 25), np.array([64, 64]), np.array([12, 12])]),
    ("MaxUnpool<kernel_shape = [50], strides = [50]>", [(1, 1, 40), np.arange(40).reshape(1, 1, 40) * 50]),
    ("LRN<size = 101>", [(1, 128, 4, 4)]),
    ("DeformConv", [(1, 64, 16, 16), (2, 64, 7, 7), (1, 98, 10, 10)]),
    ("RoiAlign<output_height = 2, output_width = 2>", [(1, 4, 40, 40), BOXES, np.zeros(100, np.int64)]),
    ('RoiAlign<mode = "max", sampling_ratio = 20>', [(1, 4, 40, 40), BOXES, np.zeros(100, np.int64)]),
    ("MaxRoiPool<pooled_shape = [2, 2]>", [(1, 4, 40, 40), np.pad(BOXES, [(0, 0), (1, 0)])]),
    ('Resize<mode = "linear">', [(1, 1, 4, 512), None, np.float32([1, 1, 128, 1 / 128])]),
    ('Resize<mode = "cubic", antialias = 1>', [IMAGE, None, np.float32([1, 1, 1 / 32, 1 / 32])]),
    ("Resize", [IMAGE, None, np.float32([1, 1, 1 / 32, 8])]),
    ("GridSample", [IMAGE, (1, 64, 64, 2)]),
    ("CausalConvWithState", [SIGNAL, (2, 1, 100)]),
]


@pytest.fixture
def sizes(monkeypatch):
    """The size of every value that the oracle computes, in subgraphs too."""
    found, execute = [], Program.execute

    def note(_, value):
        found.append(sum(x.size for x in value) if isinstance(value, list) else np.size(value))
        return value

    monkeypatch.setattr(Program, "execute", lambda self, steps, frame, *_: execute(self, steps, frame, note))
    return found


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize(("call", "given"), NODES, ids=[call for call, _ in NODES])
def test_a_large_window_gets_its_gradient_in_little_memory(call, given, symbolic, sizes):
    rng, opset = np.random.default_rng(0), 22 if "Causal" not in call else onnx.defs.onnx_opset_version()
    if not onnx.defs.has(call.partition("<")[0], opset):
        pytest.skip("this onnx lacks the operator")
    names = ['""' if operand is None else f"in{index}" for index, operand in enumerate(given)]
    feeds = {
        name: rng.normal(size=operand)
        for name, operand in zip(names, given, strict=True)
        if type(operand) is tuple
    }
    inputs = (
        f"float[{', '.join('?' if symbolic else str(n) for n in x.shape)}] {name}"
        for name, x in feeds.items()
    )
    outputs = "y, state" if "State" in call else "y"
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : {opset}]>
        g ({", ".join(inputs)}) => (float[] y) {{ {outputs} = {call}({", ".join(names)}) }}"""
    )
    stored = (
        (operand, name) for name, operand in zip(names, given, strict=True) if isinstance(operand, np.ndarray)
    )
    model.graph.initializer.extend(onnx.numpy_helper.from_array(*entry) for entry in stored)
    forward = Evaluator(model)
    g = rng.normal(size=forward.run(feeds)["y"].shape)
    gradients = Evaluator(differentiate(model)).run(feeds | {"y_grad": g})
    assert max(sizes) <= MOST * (g.size + sum(x.size for x in feeds.values()))
    for name, x in feeds.items():
        direction = 1e-8 * rng.normal(size=x.shape)
        up, down = (forward.run(feeds | {name: x + step})["y"] for step in (direction, -direction))
        assert 2 * np.vdot(gradients[f"{name}_grad"], direction) == pytest.approx(
            np.vdot(up - down, g), rel=1e-4
        )
