"""Selective recomputation: the backward pass remakes cheap activations from ones that are kept anyway."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from archspan.kernels.fp8 import Fp8

Remake = Callable[[], Sequence[Tensor]]


class Recomputation:
    def __init__(self) -> None:
        self._remakes: dict[int, tuple[Tensor, Remake, int]] | None = None  # by address; the tensor holds its place

    def offer(self, tensors: Sequence[Tensor], again: Remake) -> None:
        """Says that `again` gives `tensors`, so that nothing has to keep them or a view of them."""
        if self._remakes is not None:
            once = functools.cache(again)
            for index, tensor in enumerate(map(_stored, tensors)):
                self._remakes[tensor.untyped_storage().data_ptr()] = tensor, once, index

    @contextmanager
    def active(self) -> Iterator[None]:
        self._remakes = {}
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack):
                yield
        finally:
            self._remakes = None

    def _pack(self, tensor: Tensor) -> Any:
        if self._remakes and (found := self._remakes.get(tensor.untyped_storage().data_ptr())):
            return *found[1:], tensor.shape, tensor.stride(), tensor.storage_offset()
        return tensor.detach()


def _unpack(packed: Any) -> Tensor:
    if isinstance(packed, Tensor):
        return packed
    again, index, *layout = packed
    with torch.no_grad():
        return _stored(again()[index]).as_strided(*layout)


def _stored(tensor: Tensor) -> Tensor:
    return tensor.bits if isinstance(tensor, Fp8) else tensor
