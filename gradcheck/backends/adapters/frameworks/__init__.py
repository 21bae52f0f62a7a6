"""ONNX operators as calls of PyTorch's and JAX's own functions, whose gradients are under test.

A reproducer copies definitions out of these modules by name, so no two of one framework share a name.
"""
