"""Attention of a few new rows of each sequence to its cache.

Shape letters: B slots, n new rows of each, L positions that a slot has room for.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from archspan.kernels.dispatch import kernel


@kernel
def cached_attention(q: Tensor, keys: Tensor, values: Tensor, starts: Tensor, window: int) -> Tensor:
    """`q` [B, n, N, D] stands at the positions from `starts` [B] on, which the cache [B, KV heads, L, D] has too."""
    # The heads that share a key are taken as further queries, so that nothing repeats the cache.
    queries = q.unflatten(2, (keys.shape[1], -1)).transpose(1, 2)
    places = starts[:, None] + torch.arange(q.shape[1], device=q.device).repeat_interleave(queries.shape[3])
    distance = places[:, None, :, None] - torch.arange(int(places.max()) + 1, device=q.device)
    keys, values = (own[:, :, : distance.shape[3]] for own in (keys, values))
    out = scaled_dot_product_attention(queries.flatten(2, 3), keys, values, (distance >= 0) & (distance < window))
    return out.view(queries.shape).transpose(1, 2).reshape(q.shape)
