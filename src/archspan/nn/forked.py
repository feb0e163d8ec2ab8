"""Documents that carry on from a shared stem, such as MMLU's questions after their subject's examples.

A stem's keys, values and Mamba states are computed once, and are kept until the next stem comes.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from archspan.nn.context import PackedContext, ragged_attention
from archspan.nn.recurrence import Recurrence
from archspan.parallel.group import Group
from archspan.parallel.uploads import sent


class Document(NamedTuple):
    length: int
    after: int = 0  # the length of the latest stem, if it carries on from that
    is_stem: bool = False


class _Keys(NamedTuple):
    rows: Tensor  # that the documents see, in turn; those of a kept stem count after the pass's own
    lengths: list[int]
    starts: Tensor
    last_stem: slice | None


class ForkedContext(PackedContext):
    def __init__(
        self, tokens: Tensor, positions: Tensor, documents: Sequence[Document], starts: Tensor, cp: Group,
        stems: dict[object, Any],
    ) -> None:  # fmt: skip
        """`stems` has what each layer keeps between passes."""
        super().__init__(tokens, positions, [document.length for document in documents], starts, cp)
        self._documents, self._stems = documents, stems

    def attend_whole(self, q: Tensor, k: Tensor, v: Tensor, layer: object, window: int | None, coarse: bool) -> Tensor:
        keys, both = self._keys, torch.stack([k, v])
        seen = torch.cat([both, self._stems.get(layer, both[:, :0])], 1)
        if keys.last_stem:
            self._stems[layer] = both[:, keys.last_stem].clone()
        k, v = (own.index_select(0, keys.rows) for own in seen)
        return ragged_attention(q, k, v, (self.lengths, keys.lengths), (self.starts, keys.starts), window)

    def recur_whole(self, xbc: Tensor, dt: Tensor, recurrence: Recurrence, layer: object, positions: Tensor) -> Tensor:
        outputs, lengths = [], list(self.lengths)
        for document, rows, steps in zip(self._documents, xbc.split(lengths), dt.split(lengths), strict=True):
            own = torch.arange(document.after, document.after + document.length, device=xbc.device)
            y, past = recurrence.after(self._stems[layer] if document.after else None, rows, steps, own)
            outputs.append(y)
            if document.is_stem:
                self._stems[layer] = past
        return torch.cat(outputs)

    @cached_property
    def _keys(self) -> _Keys:
        rows, start, stem, last_stem = [], 0, sum(self.lengths), None
        for length, after, is_stem in self._documents:
            rows += [np.arange(stem, stem + after), np.arange(start, start + length)]
            if is_stem:
                stem, last_stem = start, slice(start, start + length)
            start += length
        lengths, device = [own.after + own.length for own in self._documents], self.tokens.device
        starts = np.cumsum([0, *lengths], dtype=np.int32)
        return _Keys(sent(np.concatenate(rows), device), lengths, sent(starts, device), last_stem)
