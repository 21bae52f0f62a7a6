"""PyTorch, JAX and MLX: for each its autodiff, and its own function for each operator."""
