"""Checking a Python function, on NumPy's, PyTorch's or JAX's arrays."""
