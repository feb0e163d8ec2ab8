"""A target's hidden states on disk: a file for each sample, named by its tokens, so any layout and order finds them."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from archspan.checkpoint.saver import write_tensors
from archspan.data.sample import Sample
from archspan.engine.tower import LanguageModel, Share
from archspan.errors import InputError
from archspan.models import Decoder
from archspan.nn.block import FROZEN, Block, Rows
from archspan.nn.context import Context, PackedContext
from archspan.nn.draft import STATES
from archspan.parallel.collectives import own_rows
from archspan.parallel.group import Group
from archspan.parallel.mesh import Mesh
from archspan.parallel.uploads import pinned

NAMES = (*STATES, "teacher")
READERS = 4  # threads of a rank


def file_of(sample: Sample, folder: Path) -> Path:
    name = xxhash.xxh3_128_hexdigest(np.concatenate([sample.tokens, sample.lengths]).astype(np.int64).tobytes())
    return folder / name[:2] / f"{name}.safetensors"


class _Stored(PackedContext):
    files: dict[Path, slice]  # with their rows
    rows: Tensor  # [names, T, H]


class _Write(Block):
    reads = NAMES

    def __init__(self) -> None:
        super().__init__()
        self.writes = {}

    def forward(self, rows: Rows, context: Context) -> Rows:
        for path, own in cast(_Stored, context).files.items():
            path.parent.mkdir(exist_ok=True)
            states = torch.stack([rows[name][own] for name in NAMES]).cpu()
            write_tensors({_checksum(states): states}, path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return {}


class _Read(Block):
    reads = ()

    def __init__(self, width: int, tp: Group) -> None:
        super().__init__()
        self.writes, self.tp = dict.fromkeys(NAMES, width), tp

    def forward(self, rows: Rows, context: Context) -> Rows:
        return {name: own_rows(own, self.tp) for name, own in zip(NAMES, cast(_Stored, context).rows, strict=True)}


class StateWriter(LanguageModel):
    """Takes the place of the model that the target feeds. Its mesh has dp alone, so each rank has whole samples."""

    packed = _Stored

    def __init__(self, target: Decoder, mesh: Mesh, folder: Path) -> None:
        super().__init__(target, mesh, FROZEN)
        self._folder = folder

    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        return [_Write()]

    def context(self, share: Share, cp: Group, device: torch.device) -> PackedContext:
        context, start = cast(_Stored, super().context(share, cp, device)), 0
        context.files = {}
        for sample in share.samples:
            context.files[file_of(sample, self._folder)] = slice(start, start := start + len(sample.tokens))
        return context


class StateReader(LanguageModel):
    """Takes the place of the target."""

    name, packed = "teacher", _Stored

    def __init__(self, target: Decoder, mesh: Mesh, folder: Path, dtype: torch.dtype) -> None:
        super().__init__(target, mesh, FROZEN)
        self._folder, self._dtype, self._readers = folder, dtype, ThreadPoolExecutor(READERS, "states")

    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        return [_Read(self.decoder.sizes.hidden, tp)]

    def started(self, sample: Sample, device: torch.device) -> Sample:
        return replace(sample, states=self._readers.submit(_read, file_of(sample, self._folder), device))

    def context(self, share: Share, cp: Group, device: torch.device) -> PackedContext:
        context, start = cast(_Stored, super().context(share, cp, device)), time.perf_counter()
        parts = [sample.states.result().to(device, self._dtype, non_blocking=True) for sample in share.samples]
        shape = len(NAMES), share.rows - sum(part.shape[1] for part in parts), self.decoder.sizes.hidden
        rows = torch.cat([*parts, torch.zeros(shape, dtype=self._dtype, device=device)], 1)
        context.rows = rows.chunk(cp.size, 1)[cp.index]
        self.waited += time.perf_counter() - start
        return context


def _read(path: Path, device: torch.device) -> Tensor:
    try:
        ((written, states),) = load_file(path).items()
        if _checksum(states) != written:
            raise ValueError("it does not match its checksum")
    except (OSError, SafetensorError, ValueError) as error:
        raise InputError(f"teacher.states: cannot read {path} ({error}). Remove it, and run again.") from None
    return pinned(states, device) if device.type == "cuda" else states.clone()


def _checksum(states: Tensor) -> str:
    """Which is also their name in the file."""
    digest = xxhash.xxh3_64()
    digest.update(states.view(torch.uint8).numpy().data)  # lets other threads run
    return digest.hexdigest()
