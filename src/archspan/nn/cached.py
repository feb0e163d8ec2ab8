"""Sequences that grow side by side. A step's shapes never change, and nothing in it waits for the device.

Shape letters: B slots, each with one sequence; L positions that a slot has room for; n rows of a slot in a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from archspan.kernels.cached import cached_attention
from archspan.nn.context import Context, PackedContext, positions_in
from archspan.nn.recurrence import Past, Recurrence
from archspan.parallel.group import Group
from archspan.parallel.uploads import sent


@dataclass
class Cache:
    slots: int
    room: int
    heads: dict[object, Tensor] = field(default_factory=dict)  # by layer: keys and values [2, B, N, L, D]
    pasts: dict[object, Past] = field(default_factory=dict)  # by layer, with a leading dimension B

    def of_attention(self, layer: object, k: Tensor) -> Tensor:
        if layer not in self.heads:
            self.heads[layer] = k.new_zeros(2, self.slots, k.shape[1], self.room, k.shape[2])
        return self.heads[layer]

    def of_scan(self, layer: object, recurrence: Recurrence, xbc: Tensor) -> Past:
        if layer not in self.pasts:
            (channels, taps), shape = recurrence.taps.shape, recurrence.shape
            state = self.slots, len(recurrence.skip), shape.head_dim, shape.state_size
            self.pasts[layer] = Past(xbc.new_zeros(self.slots, taps - 1, channels), xbc.new_zeros(state).float())
        return self.pasts[layer]


class FillingContext(Context):
    """The starts of some sequences, back to back, which replace what their slots held."""

    def __init__(self, cache: Cache, tokens: Sequence[np.ndarray], slots: Sequence[int], device: torch.device) -> None:
        self._cache, self._slots, self._lengths = cache, slots, [len(own) for own in tokens]
        places = positions_in(self._lengths), np.repeat(slots, self._lengths)
        rows, positions, self._slot_of_row = sent(np.stack([np.concatenate(tokens), *places]), device)
        super().__init__(rows, positions)
        starts = sent(np.cumsum([0, *self._lengths], dtype=np.int32), device)
        self._packed = PackedContext(rows, positions, self._lengths, starts, Group())

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: object, window: int | None, coarse: bool) -> Tensor:
        for kept, new in zip(self._cache.of_attention(layer, k), (k, v), strict=True):
            kept[self._slot_of_row, :, self.positions] = new
        return self._packed.attend(q, k, v, layer, window, coarse)

    def recur(self, xbc: Tensor, dt: Tensor, recurrence: Recurrence, layer: object) -> Tensor:
        kept, outputs = self._cache.of_scan(layer, recurrence, xbc), []
        each = (own.split(self._lengths) for own in (xbc, dt, self.positions))
        for slot, (rows, steps, positions) in zip(self._slots, zip(*each, strict=True), strict=True):
            y, past = recurrence.after(None, rows, steps, positions)
            kept.rows[slot] = pad(past.rows, (0, 0, kept.rows.shape[1] - len(past.rows), 0))
            kept.state[slot] = past.state
            outputs.append(y)
        return torch.cat(outputs)


class CachedContext(Context):
    """The next `tokens` [B, n] of every slot, from its position in `starts` on. What a slot has there is forgotten."""

    def __init__(self, cache: Cache, tokens: Tensor, starts: Tensor) -> None:
        self._cache, self._places = cache, starts[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        super().__init__(tokens.flatten(), self._places.flatten())
        self._slots, self._starts = torch.arange(len(starts), device=tokens.device), starts
        self._pending: dict[object, Past] = {}  # after each of the n rows

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: object, window: int | None, coarse: bool) -> Tensor:
        keys, values = self._cache.of_attention(layer, k)
        for kept, new in ((keys, k), (values, v)):
            kept[self._slots[:, None], :, self._places] = new.unflatten(0, self._places.shape)
        queries = q.unflatten(0, self._places.shape)
        return cached_attention(queries, keys, values, self._starts, window or self._cache.room).flatten(0, 1)

    def recur(self, xbc: Tensor, dt: Tensor, recurrence: Recurrence, layer: object) -> Tensor:
        kept, goes_on = self._cache.of_scan(layer, recurrence, xbc), self._places[:, :1, None] > 0
        past = Past(kept.rows.where(goes_on, 0), kept.state.where(goes_on[..., None], 0))
        y, self._pending[layer] = recurrence.row_by_row(past, *(x.unflatten(0, self._places.shape) for x in (xbc, dt)))
        return y.flatten(0, 1)

    def keep(self, last: Tensor) -> None:
        """Each slot goes on from its row `last` [B]. Later keys are overwritten in time, but a state must be chosen."""
        for layer, pending in self._pending.items():
            for kept, after in zip(self._cache.pasts[layer], pending, strict=True):
                kept.copy_(after[self._slots, last])
