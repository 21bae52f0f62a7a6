"""Small models on which other differentiators go wrong, with gradients that owe nothing to the oracle.

The values in known_gradients.jsonl are model-derived, on paper, and were confirmed by central differences.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from gradcheck import differentiate
from gradcheck.backends import open_backend

ROWS = [
    json.loads(line) for line in Path(__file__).with_name("known_gradients.jsonl").read_text().splitlines()
]

# The file's values are written to six or seven digits, and the models are float32.
TOLERANCE = 1e-5


@pytest.mark.parametrize("backend", ["precise", "onnxruntime"])
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["name"])
def test_the_gradient_graph_gives_the_known_gradient(row, backend):
    model = differentiate(
        onnx.parser.parse_model(row["model"]), list(row["gradients"]), list(row["cotangents"])
    )
    feeds = row["inputs"] | {f"{name}_grad": value for name, value in row["cotangents"].items()}
    with open_backend(backend) as engine:
        results = engine.run(model, {name: np.array(value, np.float32) for name, value in feeds.items()})
    for name, expected in row["gradients"].items():
        np.testing.assert_allclose(
            results[f"{name}_grad"], np.array(expected, np.float32), rtol=TOLERANCE, strict=True
        )
