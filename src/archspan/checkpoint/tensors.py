"""Named tensors of which any box can be read, wherever their values come from."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from archspan.errors import InputError
from archspan.parallel.boxes import Box
from archspan.parallel.weight import Weight

CPU = torch.device("cpu")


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

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        parts = [(entry, common) for entry in self._entries[box.name] if (common := entry.box.common(box)).size]
        if (covered := sum(common.size for _, common in parts)) != box.size:
            raise InputError(f"The stored boxes of {box.name} cover {covered} of the {box.size} elements asked for.")
        matrix = None
        for entry, common in parts:
            # The file is mapped, so only the rows asked for are read, and they leave memory with the mapping.
            with safe_open(entry.file, "pt") as file:
                stored = file.get_tensor(entry.key).view(entry.box.shape)
                matrix = torch.empty(box.shape, dtype=stored.dtype, device=device) if matrix is None else matrix
                box.select(matrix, common).copy_(entry.box.select(stored, common))
        return torch.empty(box.shape, device=device) if matrix is None else matrix


class Random:
    """The values that weights start with."""

    def __init__(self, weights: Iterable[Weight], seed: int) -> None:
        self._weights, self._seed = {box.name: (box, weight) for weight in weights for box in weight.boxes}, seed
        self.shapes: Mapping[str, tuple[int, ...]] = {name: box.whole for name, (box, _) in self._weights.items()}

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        return self._weights[box.name][1].initial(box, self._seed, device)


class Merged:
    """A model with a LoRA adapter added into its weights."""

    def __init__(self, base: Tensors, adapter: Tensors, scale: float) -> None:
        self._base, self._adapter, self._scale, self.shapes = base, adapter, scale, base.shapes

    def read(self, box: Box, device: torch.device = CPU) -> Tensor:
        base = self._base.read(box, device)
        down, up = (box.name.removesuffix("weight") + f"lora_{half}.weight" for half in "AB")
        if down not in self._adapter.shapes or not box.name.endswith("weight"):
            return base
        shapes = self._adapter.shapes
        rank = range(shapes[down][0])
        a = self._adapter.read(Box(down, shapes[down], rank, box.columns), device)
        b = self._adapter.read(Box(up, shapes[up], box.rows, rank), device)
        return base.float().addmm_(b.float(), a.float(), alpha=self._scale)


def weight_files(folder: Path) -> list[Path]:
    """Those of a Hugging Face model folder."""
    if (single := folder / "model.safetensors").is_file():
        return [single]
    try:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        return [folder / name for name in sorted(set(index["weight_map"].values()))]
    except FileNotFoundError:
        raise InputError(
            f"model.path: {folder} has no model.safetensors and no index of shards. Pickled weights are never loaded; "
            'have transformers save them again, or start from random ones with model.init = "random".'
        ) from None
    except (ValueError, KeyError) as error:
        raise InputError(f"model.path: the index of shards in {folder} is damaged ({error!r}).") from None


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
