"""What the engines that compute with PyTorch's tensors share."""

from collections.abc import Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import torch

from gradcheck.backends.values import Values


def as_tensor(array: np.ndarray) -> Any:
    if array.dtype == ml_dtypes.bfloat16:
        return torch.tensor(array.astype(np.float32)).bfloat16()
    if array.dtype.kind not in "biuf" or array.dtype.type.__module__ != "numpy":
        raise NotImplementedError(f"it cannot be given an array of {array.dtype}")
    return torch.tensor(array)


def as_array(tensor: Any) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.float().numpy(force=True).astype(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def pulled_back(
    outputs: Mapping[str, Any], cotangents: Values, wrt: Sequence[str], variables: Sequence[Any]
) -> tuple[Values, Values]:
    """The outputs and, by autograd, the gradients. A variable that it does not reach gets zeros."""
    arrays = {name: as_array(it) for name, it in outputs.items()}
    if any(arrays[name].shape != it.shape for name, it in cotangents.items()):
        return arrays, {}  # The forward pass is wrong: show that.
    reached = [name for name in cotangents if outputs[name].requires_grad]
    seeds = [as_tensor(cotangents[name]) for name in reached]
    found = [torch.zeros_like(it) for it in variables]
    if reached:
        found = torch.autograd.grad([outputs[it] for it in reached], variables, seeds, materialize_grads=True)
    return arrays, dict(zip(wrt, map(as_array, found), strict=True))
