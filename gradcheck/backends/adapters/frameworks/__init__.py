"""PyTorch, JAX and MLX: for each its autodiff, and its own function for each operator."""

__all__ = ["jax_autodiff", "mlx_autodiff", "torch_autodiff"]
