"""SwiGLU and the cast for the next matmul, in one pass."""

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel
from archspan.kernels.fp8 import stored


@kernel
def swiglu(gate_up: Tensor, fp8: bool) -> Tensor:
    """[T, 2I] to [T, I]."""
    gate, up = gate_up.float().chunk(2, 1)
    return stored(torch.nn.functional.silu(gate) * up, gate_up.dtype, fp8)


@kernel
def swiglu_backward(grad: Tensor, gate_up: Tensor, fp8: bool) -> Tensor:
    gate, up = gate_up.float().chunk(2, 1)
    sigmoid = torch.sigmoid(gate)
    grad_gate = grad.float() * up * sigmoid * (1 + gate * (1 - sigmoid))
    return stored(torch.cat([grad_gate, grad * (gate * sigmoid)], 1), gate_up.dtype, fp8)
