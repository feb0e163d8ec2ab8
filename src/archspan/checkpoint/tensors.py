"""Named tensors of which any box can be read, wherever their values come from."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from archspan.errors import InputError
from archspan.hub import WEIGHTS, WEIGHTS_INDEX, shard_names
from archspan.nn.adapter import down_of, up_of
from archspan.parallel.boxes import Box
from archspan.parallel.weight import Weight

CPU = torch.device("cpu")
# What was read stays in memory while its file is mapped. But mapping it again parses a header that lists every expert.
MAPPED_ELEMENTS = 2**24


class Tensors(Protocol):
    shapes: Mapping[str, tuple[int, ...]]

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        """The box as a matrix, in the dtype that it is stored in."""


class Entry(NamedTuple):
    """Where a box is stored."""

    box: Box
    file: Path
    key: str


class Files:
    """Boxes in safetensors files. A read intersects them with the box asked for, and fails unless they cover it."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            self._entries[entry.box.name].append(entry)
        self.shapes: Mapping[str, tuple[int, ...]] = {name: own[0].box.whole for name, own in self._entries.items()}
        self._mapped: dict[Path, Any] = {}
        self._touched = 0

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        parts = [(entry, common) for entry in self._entries[box.name] if (common := entry.box.common(box)).size]
        if (covered := sum(common.size for _, common in parts)) != box.size:
            raise InputError(f"The stored boxes of {box.name} cover {covered} of the {box.size} elements asked for.")
        matrix = None
        for entry, common in parts:
            if entry.file not in self._mapped:
                self._mapped[entry.file] = safe_open(entry.file, "pt")
            stored = self._mapped[entry.file].get_tensor(entry.key).view(entry.box.shape)
            matrix = torch.empty(box.shape, dtype=stored.dtype, device=device) if matrix is None else matrix
            box.select(matrix, common).copy_(entry.box.select(stored, common))
        self._touched += sum(len(common.rows) * len(entry.box.columns) for entry, common in parts)
        if self._touched > MAPPED_ELEMENTS:
            self._mapped, self._touched = {}, 0
        return torch.empty(box.shape, device=device) if matrix is None else matrix


class Random:
    """The values that weights start with."""

    def __init__(self, weights: Iterable[Weight], seed: int) -> None:
        self._weights, self._seed = {box.name: (box, weight) for weight in weights for box in weight.boxes}, seed
        self.shapes: Mapping[str, tuple[int, ...]] = {name: box.whole for name, (box, _) in self._weights.items()}
        self.in_fp32 = {name for name, (_, weight) in self._weights.items() if weight.adjusted}

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        return self._weights[box.name][1].initial(box, self._seed, device)


class Given:
    """Tensors in memory."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes: Mapping[str, tuple[int, ...]] = {name: tuple(own.shape) for name, own in tensors.items()}

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        whole = Box.all_of(box.name, box.whole)
        return whole.select(self._tensors[box.name].view(whole.shape), box).to(device)


class Merged:
    """A model with a LoRA adapter added into its weights."""

    def __init__(self, base: Tensors, adapter: Tensors, scale: float) -> None:
        self._base, self._adapter, self._scale, self.shapes = base, adapter, scale, base.shapes

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        base = self._base.read(box, device)
        down = box.name.removesuffix("weight") + "lora_A.weight"
        if down not in self._adapter.shapes or not box.name.endswith("weight"):
            return base
        rank, merged, rest = self._adapter.shapes[down][-2], base.float(), box
        while rest.size:  # each matrix of a stack
            own = rest.common(rest.matrix)
            rest = rest.with_rows(len(own.rows), len(rest.rows))
            a, b = (self._adapter.read(half(own, rank), device).float() for half in (down_of, up_of))
            box.select(merged, own).addmm_(b, a, alpha=self._scale)
        return merged


class Overlaid:
    """Each tensor comes from the first source that has its name."""

    def __init__(self, *sources: Tensors) -> None:
        self._sources = {name: source for source in reversed(sources) for name in source.shapes}
        self.shapes: Mapping[str, tuple[int, ...]] = {name: own.shapes[name] for name, own in self._sources.items()}

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        return self._sources[box.name].read(box, device)


class Renamed:
    """Under other names. A tensor that gets none is left out."""

    def __init__(self, source: Tensors, rename: Callable[[str], str | None]) -> None:
        self._source, self._names = source, {new: old for old in source.shapes if (new := rename(old))}
        self.shapes: Mapping[str, tuple[int, ...]] = {new: source.shapes[old] for new, old in self._names.items()}

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        return self._source.read(replace(box, name=self._names[box.name]), device)


class Grown:
    """With a larger vocabulary. A new word's row is the mean of the old ones, so that it is never the likeliest."""

    def __init__(self, source: Tensors, tables: Iterable[str], words: int) -> None:
        self._source = source
        grown = {name: (words, source.shapes[name][1]) for name in tables if name in source.shapes}
        self.shapes: Mapping[str, tuple[int, ...]] = {**source.shapes, **grown}

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        old = Box.all_of(box.name, self._source.shapes[box.name])
        if box.rows.stop <= old.rows.stop:
            return self._source.read(old.common(box), device)
        table = self._source.read(replace(old, columns=box.columns))
        kept, mean = table[box.rows.start :], table.mean(0, dtype=torch.float64).to(table.dtype)
        return torch.cat([kept, mean.expand(len(box.rows) - len(kept), -1)]).to(device)


def weight_files(folder: Path) -> list[Path]:
    """Those of a Hugging Face model folder."""
    if (single := folder / WEIGHTS).is_file():
        return [single]
    if (index := folder / WEIGHTS_INDEX).is_file():
        return [folder / name for name in shard_names(index, "model.path")]
    raise InputError(
        f"model.path: {folder} has no {WEIGHTS} and no index of shards. Pickled weights are never loaded; "
        'have transformers save them again, or start from random ones with model.init = "random".'
    )


def whole_tensors(paths: Sequence[Path]) -> Files:
    entries = []
    for path in paths:
        try:
            with safe_open(path, "pt") as file:
                shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise InputError(f"model.path: cannot read {path} ({error}). Download or copy it again.") from None
        entries += [Entry(Box.all_of(key, shape), path, key) for key, shape in shapes.items()]
    return Files(entries)
