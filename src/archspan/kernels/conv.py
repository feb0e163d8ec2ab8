"""Mamba's depthwise causal convolution and its SiLU, over packed documents.

Shape letters: C channels, K taps. The last tap weighs a row itself.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from archspan.kernels.dispatch import kernel


@kernel
def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
    """`x` [T, C] may be some columns of a wider matrix. No tap reaches before its document, or before the first row."""
    return silu(_convolved(_windows(x, weight.shape[1], positions), weight, bias)).to(x.dtype)


@kernel
def causal_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradient of `x`, and in fp32 those of the weight [C, K] and the bias."""
    taps = weight.shape[1]
    windows = _windows(x, taps, positions)
    total = _convolved(windows, weight, bias)
    sigmoid = torch.sigmoid(total)
    grad_total = grad * sigmoid * (1 + total * (1 - sigmoid))
    grad_x = torch.zeros_like(grad_total)
    for back in range(taps):
        grad_x[: len(x[back:])] += (grad_total * weight[:, -1 - back] * (positions[:, None] >= back))[back:]
    return grad_x.to(x.dtype), (grad_total[..., None] * windows).sum(0), None if bias is None else grad_total.sum(0)


def _windows(x: Tensor, taps: int, positions: Tensor) -> Tensor:
    """[T, C, K]: what each tap sees."""
    back = torch.arange(taps - 1, -1, -1, device=x.device)
    return pad(x.float(), (0, 0, taps - 1, 0)).unfold(0, taps, 1).where(positions[:, None, None] >= back, 0.0)


def _convolved(windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    total = (windows * weight).sum(2)
    return total if bias is None else total + bias
