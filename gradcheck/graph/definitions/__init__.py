"""Operators from outside ONNX's default domain, each written once in standard ones.

A definition says what an operator computes, and nothing of its gradient. The sweep differentiates it, the
oracle evaluates it, and the tests hold it against onnxruntime's own kernel.
"""

from gradcheck.graph.definitions import (  # noqa: F401 - they register
    attention,
    classical,
    decoders,
    dynamic,
    fused,
    packed,
    quantized,
)
from gradcheck.graph.definitions.attention import inverse_root, unpack_heads
from gradcheck.graph.definitions.registry import DEFINITIONS

__all__ = ["DEFINITIONS", "inverse_root", "unpack_heads"]
