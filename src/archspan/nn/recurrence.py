"""The part of a Mamba-2 mixer that looks across rows, for a context to run: a short convolution, and then the scan."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from archspan.kernels.conv import causal_conv, causal_conv_backward
from archspan.kernels.scan import ScanShape, scan, scan_backward


class Past(NamedTuple):
    """What a sequence's next rows need of the ones before."""

    rows: Tensor  # the last few inputs of the convolution
    state: Tensor


class Recurrence(NamedTuple):
    taps: Tensor  # [channels, K], where the channels are x, B and C side by side
    conv_bias: Tensor | None
    dt_bias: Tensor  # [N], like the next two
    a_log: Tensor
    skip: Tensor
    shape: ScanShape

    def over(self, xbc: Tensor, dt: Tensor, positions: Tensor) -> Tensor:
        """For whole documents, with gradients."""
        convolved = _Convolve.apply(xbc, self.taps, self.conv_bias, positions)
        return _Scan.apply(convolved, dt, self.dt_bias, self.a_log, self.skip, positions, self.shape, None)

    def after(self, past: Past | None, xbc: Tensor, dt: Tensor, positions: Tensor) -> tuple[Tensor, Past]:
        """For the next rows of one sequence."""
        rows = xbc if past is None else torch.cat([past.rows, xbc])
        places = torch.arange(len(rows), device=rows.device)  # there are fewer earlier rows only at the start
        convolved = causal_conv(rows, self.taps, self.conv_bias, places)[-len(xbc) :]
        y, state, _ = scan(
            convolved, dt, self.dt_bias, self.a_log, self.skip, positions, self.shape, past and past.state
        )
        return y, Past(rows[max(0, len(rows) + 1 - self.taps.shape[1]) :].clone(), state)

    def row_by_row(self, past: Past, xbc: Tensor, dt: Tensor) -> tuple[Tensor, Past]:
        """For the next few rows [B, n, ...] of several sequences, with the past that each row leaves [B, n, ...]."""
        shape, heads, rows = self.shape, len(self.skip), torch.cat([past.rows, xbc], 1)
        windows = rows.unfold(1, self.taps.shape[1], 1)
        mixed = (windows.float() * self.taps).sum(3) + (0 if self.conv_bias is None else self.conv_bias)
        shared = shape.groups * shape.state_size
        x, b, c = silu(mixed).to(xbc.dtype).float().split([heads * shape.head_dim, shared, shared], 2)
        x = x.unflatten(2, (heads, -1))
        b, c = (m.unflatten(2, (shape.groups, -1)).repeat_interleave(heads // shape.groups, 2) for m in (b, c))
        step = softplus(dt.float() + self.dt_bias).clamp(shape.dt_min, shape.dt_max)[..., None]
        states, decays = (x * step)[..., None] * b[:, :, :, None], (-self.a_log.float().exp()[:, None] * step).exp()
        for row in range(xbc.shape[1]):
            states[:, row].addcmul_(states[:, row - 1] if row else past.state, decays[:, row, :, :, None])
        y = (states @ c[..., None])[..., 0] + self.skip[:, None] * x
        return y.flatten(2).to(xbc.dtype), Past(windows[..., 1:].mT, states)

    def channels(self, parts: int) -> Tensor:
        """[parts, channels of each] when the heads are shared out. Parts within a group all have its B and C."""
        return _channels(len(self.skip), self.shape, parts, self.skip.device)

    def part(self, index: int, parts: int) -> "Recurrence":
        own = self.channels(parts)[index]
        dt_bias, a_log, skip = (x.chunk(parts)[index] for x in (self.dt_bias, self.a_log, self.skip))
        shape = self.shape._replace(groups=max(1, self.shape.groups // parts))
        return Recurrence(
            self.taps[own], None if self.conv_bias is None else self.conv_bias[own], dt_bias, a_log, skip, shape
        )


@cache
def _channels(heads: int, shape: ScanShape, parts: int, device: torch.device) -> Tensor:
    inner, shared = heads * shape.head_dim, shape.groups * shape.state_size
    x, b, c = torch.arange(inner + 2 * shared, device=device).split([inner, shared, shared])
    b, c = (m.view(shape.groups, -1).repeat_interleave(max(1, parts // shape.groups), 0) for m in (b, c))
    return torch.cat([m.view(parts, -1) for m in (x, b, c)], 1)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor | None, positions: Tensor) -> Tensor:
        ctx.rest = taps, bias, positions
        ctx.save_for_backward(x)
        return causal_conv(x, taps, bias, positions)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *causal_conv_backward(grad, *ctx.saved_tensors, *ctx.rest), None


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, xbc: Tensor, dt: Tensor, *rest: Any) -> Tensor:
        y, _, kept = scan(xbc, dt, *rest)
        ctx.rest = rest[:-1]
        ctx.save_for_backward(xbc, dt, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        xbc, dt, *kept = ctx.saved_tensors
        dt_bias, a_log, skip, positions, shape = ctx.rest
        return *scan_backward(grad, xbc, dt, dt_bias, a_log, skip, positions, shape, tuple(kept)), None, None, None
