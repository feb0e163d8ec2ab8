"""Mamba-2's scan over packed documents, a chunk of rows at a time.

Each head has a state [P, S], which is zero before a document's first row. With `step = clamp(softplus(dt + dt_bias))`,
a row does

    state = exp(-exp(a_log) * step) * state + step * outer(x, B)
    y = state @ C + skip * x

Within a chunk this is a masked attention with C as queries and B as keys; only the state passes between chunks.

Shape letters: N heads, P head size, G groups of heads that share B and C, S state size, Q a chunk's rows.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from archspan.kernels.dispatch import kernel

CHUNK = 64


class ScanShape(NamedTuple):
    head_dim: int
    groups: int
    state_size: int
    dt_min: float = 0.0
    dt_max: float = math.inf


@kernel
def scan(
    xbc: Tensor, dt: Tensor, dt_bias: Tensor, a_log: Tensor, skip: Tensor, positions: Tensor,
    shape: ScanShape, state: Tensor | None,
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:  # fmt: skip
    """`y` [T, N * P], the last row's state [N, P, S] in fp32, and what `scan_backward` needs.

    `xbc` [T, N * P + 2 * G * S] is x, B and C side by side. `dt` [T, N] may be some columns of a wider matrix. `state`
    continues the first row's document, and is left as it is.
    """
    y, last = _scanned([x.float() for x in (xbc, dt, dt_bias, a_log, skip)], positions, shape, state)
    return y.to(xbc.dtype), last, () if state is None else (state,)


@kernel
def scan_backward(
    grad: Tensor, xbc: Tensor, dt: Tensor, dt_bias: Tensor, a_log: Tensor, skip: Tensor, positions: Tensor,
    shape: ScanShape, kept: tuple[Tensor, ...],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """The gradients of `xbc` and `dt`, and in fp32 those of `dt_bias`, `a_log` and `skip`."""
    inputs = [x.detach().float().requires_grad_() for x in (xbc, dt, dt_bias, a_log, skip)]
    with torch.enable_grad():
        y, _ = _scanned(inputs, positions, shape, kept[0] if kept else None)
    grad_xbc, grad_dt, grad_dt_bias, grad_a_log, grad_skip = torch.autograd.grad(y, inputs, grad.float())
    return grad_xbc.to(xbc.dtype), grad_dt.to(dt.dtype), grad_dt_bias, grad_a_log, grad_skip


def _scanned(inputs: list[Tensor], positions: Tensor, shape: ScanShape, state: Tensor | None) -> tuple[Tensor, Tensor]:
    xbc, dt, dt_bias, a_log, skip = inputs
    (rows, heads), shared = dt.shape, shape.groups * shape.state_size
    x, b, c = xbc.split([heads * shape.head_dim, shared, shared], 1)
    x = x.unflatten(1, (heads, -1)).transpose(0, 1)  # [N, T, P]
    b, c = (m.unflatten(1, (shape.groups, -1)).transpose(0, 1) for m in (b, c))  # [G, T, S]
    step = torch.nn.functional.softplus(dt + dt_bias).clamp(shape.dt_min, shape.dt_max).t()[..., None]  # [N, T, 1]
    log_decay = (-a_log.exp()[:, None, None] * step).masked_fill(positions[:, None] == 0, -math.inf)
    if state is None:
        state = x.new_zeros(heads, shape.head_dim, shape.state_size)
    outputs = []
    for values, keys, queries, logs in zip(*(m.split(CHUNK, 1) for m in (x * step, b, c, log_decay)), strict=True):
        keys, queries = (m.repeat_interleave(heads // shape.groups, 0) for m in (keys, queries))
        # [N, Q, Q]. Each span has a sum of its own: a difference of running sums would lose the short ones' digits.
        decay = logs.expand(-1, -1, logs.shape[1]).tril(-1).cumsum(1).exp().tril()
        entering = logs.cumsum(1).exp()
        outputs.append((queries @ keys.mT * decay) @ values + entering * (queries @ state.mT))
        state = entering[:, -1:] * state + (values.mT * decay[:, -1:]) @ keys
    return (torch.cat(outputs, 1) + skip[:, None, None] * x).transpose(0, 1).reshape(rows, -1), state
