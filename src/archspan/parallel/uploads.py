"""Copies from the host to a GPU, for which the host does not wait."""

import numpy as np
import torch
from torch import Tensor


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """In any thread, so that the main one has only to queue the copy to that GPU."""
    with torch.cuda.device(device):
        copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    # PyTorch's own copy would start a team on all cores from each thread, and starve the one that launches kernels.
    np.copyto(copy.view(torch.uint8).numpy(), tensor.contiguous().view(torch.uint8).numpy())
    return copy


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the device."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
