"""Grouped-query attention with rotary positions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from archspan.config.rules import Sizes
from archspan.kernels.rope import rope, rope_backward, split_heads
from archspan.nn.block import Kept, Parts
from archspan.nn.context import Context
from archspan.nn.layer import Mixer
from archspan.nn.linear import Linear
from archspan.nn.norm import gain
from archspan.nn.rounding import CacheRounding
from archspan.parallel.collectives import gather_rows
from archspan.parallel.weight import Weight


@dataclass(eq=False)
class Rotary:
    frequencies: Tensor  # [D/2] radians per position
    magnitude: float = 1.0

    def angles(self, context: Context) -> tuple[Tensor, Tensor]:
        if self not in context.angles:
            self.frequencies = self.frequencies.to(context.positions.device)
            angles = context.positions[:, None].float() * self.frequencies
            context.angles[self] = angles.cos() * self.magnitude, angles.sin() * self.magnitude
        return context.angles[self]


class Attention(Mixer):
    def __init__(
        self,
        name: str,
        sizes: Sizes,
        rotary: Rotary,
        parts: Parts,
        std: float,
        *,
        qk_norm_eps: float | None = None,
        qkv_bias: bool = False,
        out_bias: bool = False,
        window: int | None = None,
        inputs: int | None = None,
    ) -> None:
        super().__init__()
        self.sizes, self.rotary, self.window, self.tp, self.eps = sizes, rotary, window, parts.tp, qk_norm_eps or 0.0
        q, kv = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        outputs = {f"{name}.q_proj": q, f"{name}.k_proj": kv, f"{name}.v_proj": kv}
        self.first = Linear(outputs, inputs or sizes.hidden, "column", parts, std, qkv_bias)
        self.last = Linear({f"{name}.o_proj": sizes.hidden}, q, "row", parts, std, out_bias)
        self.fp8_input = self.fp8_gradient = parts.matmul.fp8
        self.q_gain = None if qk_norm_eps is None else gain(f"{name}.q_norm", sizes.head_dim)
        self.k_gain = None if qk_norm_eps is None else gain(f"{name}.k_norm", sizes.head_dim)
        self.cache: CacheRounding | None = None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        qkv, fp8 = self.first(x, context), self.fp8_input
        if self.tp.size > self.sizes.kv_heads:
            qkv, fp8 = self._with_whole_head(qkv), False
        how = self.q_gain, self.k_gain, *self.rotary.angles(context), self.sizes.heads // self.tp.size, self.eps
        (q, k, v), kept = _Rope.apply(qkv, *how, fp8), qkv.detach()
        context.recomputable([q, k], lambda: rope(kept, *how))
        k, v = (k, v) if self.cache is None else self.cache(k, v)
        return self.last(context.attend(q, k, v, self, self.window, fp8).flatten(1), context)

    def flops(self, span: float) -> float:
        unseen = max(0, span - (self.window or span)) ** 2 / span
        return 6 * self.sizes.heads * self.sizes.head_dim * (span - unseen)

    def kept(self, size: int, operand: int) -> Kept:
        q, kv = (count * self.sizes.head_dim for count in (self.sizes.heads, self.sizes.kv_heads))
        return Kept(size * 2 * (q + kv) + (operand == 1) * q, size * (q + kv))

    def _with_whole_head(self, qkv: Tensor) -> Tensor:
        """With more ranks than KV heads, each projects a part of a head, and takes the rest from its neighbours."""
        sharing = self.tp.size // self.sizes.kv_heads
        part = self.sizes.head_dim // sharing
        q, kv = qkv.split([qkv.shape[1] - 2 * part, 2 * part], 1)
        everyone = gather_rows(kv, self.tp).view(-1, sharing, len(qkv), 2, part)
        return torch.cat([q, everyone[self.tp.index // sharing].permute(1, 2, 0, 3).flatten(1)], 1)


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, q_gain: Weight | None, k_gain: Weight | None, cos: Tensor, sin: Tensor,
        heads: int, eps: float, fp8: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
        ctx.gains, ctx.rest = (q_gain, k_gain), (cos, sin, eps, fp8)
        ctx.save_for_backward(qkv)
        return *rope(qkv, q_gain, k_gain, cos, sin, heads, eps), split_heads(qkv, heads, 2 * cos.shape[1])[2]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        grad_qkv, grad_gains = rope_backward(ctx.saved_tensors[0], grads, *ctx.gains, *ctx.rest)
        if grad_gains is not None:
            for weight, grad in zip(ctx.gains, grad_gains, strict=True):
                weight.accumulate(grad)
        return grad_qkv, *[None] * 7
