"""A request to a program that takes a normalised graph in place of a model."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx

from gradcheck.backends.builtin import Scope
from gradcheck.backends.isolation import protocol
from gradcheck.backends.tables.graph import normalised
from gradcheck.backends.values import RuntimeValues
from gradcheck.errors import UnsupportedError
from gradcheck.protos import FLOATS


class GraphRequest:
    """`parts` are those of the same request with a model."""

    def __init__(self, kind: str, model: onnx.ModelProto, parts: Mapping[str, Any], scope: Scope) -> None:
        inputs = parts["inputs"]
        floats = [name for name, x in inputs.items() if getattr(x, "dtype", None) in FLOATS]
        wrt = list(parts.get("wrt") or parts.get("tangents") or floats)
        self._kind, self._graph = kind, normalised(model, inputs, wrt, scope)
        graph, sent = self._graph, {**parts, "inputs": self._graph.inputs}
        if kind == "vjp":
            sent["cotangents"] = {y: seed for y, seed in parts["cotangents"].items() if y in graph.outputs}
            if not sent["cotangents"]:
                raise UnsupportedError("no gradient flows through any of its operators")
        gradients = graph.inner.gradients.values() if graph.inner else ()
        form = {
            "nodes": [asdict(node) for node in graph.nodes],
            "outputs": [name for name in graph.outputs if name not in gradients],
        }
        try:
            json.dumps(form, allow_nan=False)
        except (TypeError, ValueError):
            raise UnsupportedError("an attribute or a setting has a value that JSON cannot hold") from None
        self.message = protocol.request(kind, None, graph.inner, **sent) | {"graph": form}

    def completed(self, answer: list[RuntimeValues]) -> list[RuntimeValues]:
        """The program's answer, with what gradcheck has worked out."""
        outputs, *derivatives = answer
        if self._kind == "jvp":
            derivatives[0] |= {name: np.zeros_like(y) for name, y in self._graph.known.items()}
        return [self._graph.completed(outputs), *derivatives]
