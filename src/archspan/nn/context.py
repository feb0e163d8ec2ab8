"""What layers know about their rows. The context owns everything that looks across rows, such as attention."""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache, partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from archspan.kernels.attention import HEAD_SIZES, Reach, attention, attention_backward, reach
from archspan.kernels.dispatch import is_hopper
from archspan.nn.recompute import Recomputation
from archspan.nn.recurrence import Recurrence
from archspan.parallel.collectives import heads_to_rows, rows_to_heads
from archspan.parallel.group import Group
from archspan.parallel.uploads import sent

LONGEST_COARSE_SUM = 16384  # keys; rounding each tile's part to bf16 then costs 1%, where the cast to FP8 costs 3%

_SAME_SHAPES = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
CHANGING_SHAPES = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN plans for each
_reach = lru_cache(1)(reach)  # whole sequences have the same lengths in every step


class Context(ABC):
    """`tokens` and `positions` cover the rows that a layer has after gathering over tp."""

    in_image: Tensor  # [T] whether a row's token stands for a part of an image

    def __init__(self, tokens: Tensor, positions: Tensor) -> None:
        self.tokens, self.positions = tokens, positions
        self.angles: dict[object, tuple[Tensor, Tensor]] = {}  # shared by the layers that have the same RoPE
        self.routed: dict[object, Tensor] = {}  # by router: its experts' rows, and then its part of the balancing loss
        self.recomputation = Recomputation()
        self.recomputable = self.recomputation.offer

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: object, window: int | None, coarse: bool) -> Tensor:
        """Causal attention on [T, N, D]. A token sees at most `window` tokens, itself included.

        `coarse` says that the gradients are about to be cast to FP8, so that their sums need less care.
        """

    def recur(self, xbc: Tensor, dt: Tensor, recurrence: Recurrence, layer: object) -> Tensor:
        """Mamba-2's convolution and scan, which start afresh with each document."""
        raise TypeError(f"The rows of a {type(self).__name__} have no order to scan in.")


class PackedContext(Context):
    """Documents back to back, each attending within itself. Under context parallelism a rank has a part of the rows."""

    counted: Tensor | None  # the rows that the head takes, unless it takes all; a few may have no target
    targets: Tensor  # of those rows; negative where one counts nowhere
    asked: Tensor | None = None  # likewise the sum that each joins, if the head is to give answers and no loss
    answered: tuple[Tensor, Tensor]  # `asked`, and the head's answers
    loss_scale: float  # 1 over the targets of the whole step
    samples: Tensor  # [T] each row's sample; the filler comes after the last
    sample_weights: Tensor  # 1 over each one's length and over the tokens of the whole step; 0 for the filler

    def __init__(self, tokens: Tensor, positions: Tensor, lengths: Sequence[int], starts: Tensor, cp: Group) -> None:
        """`lengths` and their int32 cumulative sum `starts` cover the rows of all the cp ranks."""
        super().__init__(tokens, positions)
        self.lengths, self.starts, self.cp = lengths, starts, cp
        self.longest = max(lengths)
        self._reaches: dict[tuple[int | None, int], Reach] = {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: object, window: int | None, coarse: bool) -> Tensor:
        if k.shape[1] % self.cp.size:  # each rank needs the keys of its own queries
            repeats = self.cp.size // math.gcd(k.shape[1], self.cp.size)
            k, v = (x.repeat_interleave(repeats, 1) for x in (k, v))
        q, k, v = (rows_to_heads(x, self.cp) for x in (q, k, v))
        return heads_to_rows(self.attend_whole(q, k, v, layer, window, coarse), self.cp)

    def attend_whole(self, q: Tensor, k: Tensor, v: Tensor, layer: object, window: int | None, coarse: bool) -> Tensor:
        """With the rows of all the cp ranks."""
        window = window if window and window < self.longest else None
        if has_own_attention(q):
            coarse &= (window or self.longest) <= LONGEST_COARSE_SUM
            return _Attend.apply(q, k, v, self.reach(window, k.shape[1]), coarse)
        even = self.longest * len(self.lengths) == len(q)
        if even and not (_fuses(q) and (window or self.longest % 128)):  # an odd length is unlikely to come again
            batched = (x.view(-1, self.longest, *x.shape[1:]) for x in (q, k, v))
            return _causal(*batched, window=window, backends=_SAME_SHAPES).flatten(0, 1)
        return ragged_attention(q, k, v, (self.lengths, self.lengths), (self.starts, self.starts), window)

    def recur(self, xbc: Tensor, dt: Tensor, recurrence: Recurrence, layer: object) -> Tensor:
        parts = self.cp.size
        if parts == 1:
            return self.recur_whole(xbc, dt, recurrence, layer, self.positions)
        channels = recurrence.channels(parts)
        both = rows_to_heads(torch.cat([xbc[:, channels], dt.unflatten(1, (parts, -1))], 2), self.cp)[:, 0]
        xbc, dt = both.split([channels.shape[1], dt.shape[1] // parts], 1)
        y = self.recur_whole(xbc, dt, recurrence.part(self.cp.index, parts), layer, self._all_positions)
        return heads_to_rows(y[:, None], self.cp).flatten(1)

    def recur_whole(self, xbc: Tensor, dt: Tensor, recurrence: Recurrence, layer: object, positions: Tensor) -> Tensor:
        return recurrence.over(xbc, dt, positions)

    @cached_property
    def _all_positions(self) -> Tensor:
        return sent(positions_in(self.lengths), self.tokens.device)

    def reach(self, window: int | None, kv_heads: int) -> Reach:
        if (window, kv_heads) not in self._reaches:
            fields = _reach(tuple(self.lengths), window, kv_heads)
            self._reaches[window, kv_heads] = Reach(*(sent(field, self.tokens.device) for field in fields))
        return self._reaches[window, kv_heads]


def ragged_attention(
    q: Tensor, k: Tensor, v: Tensor, lengths: tuple[Sequence[int], Sequence[int]], starts: tuple[Tensor, Tensor],
    window: int | None,
) -> Tensor:  # fmt: skip
    """Each pair describes the queries' documents and the keys'. A document's queries are the last of its rows."""
    if _fuses(q):
        sizes = *starts, *map(max, lengths)
        return _varlen_attention()(q, k, v, *sizes, window_size=(window - 1 if window else -1, 0))
    parts = (x[None].split(list(own), 1) for x, own in ((q, lengths[0]), (k, lengths[1]), (v, lengths[1])))
    return torch.cat([_causal(*own, window=window, backends=CHANGING_SHAPES)[0] for own in zip(*parts, strict=True)])


@cache
def _varlen_attention() -> Callable[..., Any]:
    """Importing it takes a second. torch 2.11 takes grouped heads without being told."""
    attend = import_module("torch.nn.attention.varlen").varlen_attn
    return partial(attend, enable_gqa=True) if "enable_gqa" in inspect.signature(attend).parameters else attend


def has_own_attention(q: Tensor) -> bool:
    return is_hopper(q.device) and q.dtype == torch.bfloat16 and q.shape[2] in HEAD_SIZES


def _fuses(q: Tensor) -> bool:
    return q.is_cuda and q.dtype != torch.float32 and q.shape[2] % 8 == 0 and q.shape[2] <= 256


def positions_in(lengths: Sequence[int]) -> np.ndarray:
    """Each row's place in its document."""
    return np.arange(sum(lengths)) - np.repeat(np.cumsum(lengths) - lengths, lengths)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, seen: Reach, coarse: bool) -> Tensor:
        out, normalizers = attention(q, k, v, seen)
        ctx.rest = seen, coarse
        ctx.save_for_backward(q, k, v, out, normalizers)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *attention_backward(grad, *ctx.saved_tensors, *ctx.rest), None, None


def _causal(q: Tensor, k: Tensor, v: Tensor, *, window: int | None, backends: list[SDPBackend]) -> Tensor:
    """On [batch, length, N, D]. The queries are the last of the keys' rows."""
    queries, keys, mask = q.shape[1], k.shape[1], None
    if queries > 1 and (queries < keys or (window and window < keys)):
        distance = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
        mask = (distance >= 0) & (distance < (window or keys))
    with sdpa_kernel(backends, set_priority=True):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None and queries > 1, enable_gqa=True)
    return out.transpose(1, 2)
