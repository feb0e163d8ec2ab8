"""Causal attention within documents that are packed back to back, with an optional window."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from archspan.kernels.dispatch import hopper_kernel
from archspan.kernels.tiles import blocks

TILE = 128  # rows
HEAD_SIZES = (64, 128)
QUERY_SECTION = 96  # tiles of queries whose keys fit the cache
KEY_SECTION = 256  # tiles of keys whose queries fit the cache; twice as many as run at once


class Reach(NamedTuple):
    """Who sees whom, in int32. Rows are padded to whole tiles, and each of the padding sees itself alone."""

    first: Tensor  # [T] the earliest key that a query sees
    stop: Tensor  # [T] the earliest later query that doesn't see a key
    by_query: Tensor  # [tiles] their first rows, in the order to take them
    by_key: Tensor  # [tiles x KV heads, 3] a tile's first row, its head, and whether it takes its queries upwards


def reach(lengths: Sequence[int], window: int | None, kv_heads: int) -> tuple[np.ndarray, ...]:
    """The fields of a `Reach`."""
    padded = np.array([*lengths, *[1] * (-sum(lengths) % TILE)])
    ends, row = padded.cumsum().repeat(padded), np.arange(padded.sum())
    first = np.maximum(ends - padded.repeat(padded), row - (window or len(row)) + 1)
    stop = np.minimum(ends, row + (window or len(row)))
    starts = row[::TILE]
    # Sections are sorted up and down in turn, so that programs running together have tiles of like lengths.
    parts = np.array_split(starts, blocks(len(starts), QUERY_SECTION))
    ordered = [own[np.argsort(first[own] - own, kind="stable")] for own in parts]
    by_query = np.concatenate([own[:: (-1) ** (len(parts) - 1 - index)] for index, own in enumerate(ordered)])

    # In a section the long tiles start together from their last queries. As they end, the short ones take their places
    # and go upwards. Either way, all the tiles of a document are at the same queries at the same time.
    head, start = np.arange(kv_heads).repeat(len(starts)), np.tile(starts, kv_heads)
    sections = []
    for own in np.array_split(np.arange(len(start)), max(1, len(start) // KEY_SECTION)):
        own = own[np.argsort(start[own] - stop[start[own] + TILE - 1], kind="stable")]
        sections.append(np.stack([start[own], head[own], np.arange(len(own)) >= blocks(len(own), 2)], 1))
    return tuple(field.astype(np.int32) for field in (first, stop, by_query, np.concatenate(sections)))


@hopper_kernel
def attention(q: Tensor, k: Tensor, v: Tensor, seen: Reach) -> tuple[Tensor, Tensor]:
    """The output [T, N, D], and the base-2 logarithm of each softmax's denominator [N, T padded]."""
    scores = _scores(q, k, seen)
    out = torch.einsum("nqk,knd->qnd", scores.softmax(2), _for_each_query_head(v, q))
    return out.to(q.dtype), torch.nn.functional.pad(scores.logsumexp(2) / np.log(2), (0, len(seen.first) - len(q)))


@hopper_kernel
def attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, normalizers: Tensor, seen: Reach, coarse: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """With `coarse`, the queries' gradient may be summed over tiles of keys in its own dtype, rather than in fp32."""
    weights = (_scores(q, k, seen) - normalizers[:, : len(q), None] * np.log(2)).exp()
    pulled = torch.einsum("qnd,knd->nqk", grad.float(), _for_each_query_head(v, q))
    by_score = weights * (pulled - (grad.float() * out).sum(2).t()[:, :, None]) * q.shape[2] ** -0.5
    grad_q = torch.einsum("nqk,knd->qnd", by_score, _for_each_query_head(k, q))
    grad_k, grad_v = (
        torch.einsum("nqk,qnd->knd", left, right.float()).unflatten(1, (k.shape[1], -1)).sum(2)
        for left, right in ((by_score, q), (weights, grad))
    )
    return grad_q.to(q.dtype), grad_k.to(q.dtype), grad_v.to(q.dtype)


def _for_each_query_head(x: Tensor, q: Tensor) -> Tensor:
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], 1)


def _scores(q: Tensor, k: Tensor, seen: Reach) -> Tensor:
    row = torch.arange(len(q), device=q.device)
    scores = torch.einsum("qnd,knd->nqk", q.float(), _for_each_query_head(k, q)) * q.shape[2] ** -0.5
    return scores.masked_fill((row > row[:, None]) | (row < seen.first[: len(q), None]), -torch.inf)
