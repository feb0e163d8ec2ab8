"""Quantizes a model block by block, with only one block's weights in memory.

Every rank takes a share of the samples through each block, and then solves a share of its matrices. Those go to files,
and the block is loaded again from them, so that later blocks see what a reader of the files will compute.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from archspan.checkpoint.quantized import Unpacked, packing_of
from archspan.checkpoint.saver import write_tensors
from archspan.checkpoint.tensors import Overlaid, Random, Tensors, whole_tensors
from archspan.data.sample import IGNORED, Sample
from archspan.engine.batch import Loader
from archspan.engine.engine import load_weights
from archspan.engine.loads import Loads
from archspan.engine.observers import Observers
from archspan.engine.runner import Runner
from archspan.engine.smoothing import Smoothing
from archspan.engine.stages import Stages, Storage
from archspan.engine.tower import LanguageModel, Tower
from archspan.engine.vision import VisionTower
from archspan.errors import RunError
from archspan.kernels.rounding import FP8
from archspan.models import Decoder
from archspan.nn.block import FROZEN, Block, Rows
from archspan.nn.context import Context
from archspan.nn.layer import Layer
from archspan.nn.linear import Linear
from archspan.parallel.buffer import Buffer
from archspan.parallel.group import Group
from archspan.parallel.mesh import Mesh
from archspan.parallel.schedule import Action, Transfer, block_by_block
from archspan.parallel.world import World
from archspan.quant.formats import Quantized, nearest, scale_onto
from archspan.quant.gptq import gptq

SOLVED_ELEMENTS = {"cuda": 2**28, "cpu": 2**22}  # of the experts that are solved together, or of their Hessians
ROWS_TO_A_START = 16


def _with_starts(sample: Sample) -> Sample:
    """Some of its tokens come again, each as a document of its own.

    A document's first row becomes the sink of all the others' attention, and where rounding upsets that, the whole
    document is lost. One such row in a sample is too few for GPTQ to take care of them.
    """
    distinct = np.unique(sample.tokens)
    starts = distinct[:: -(-len(distinct) * ROWS_TO_A_START // len(sample.tokens))]
    tokens, targets = np.append(sample.tokens, starts), np.append(sample.targets, np.full_like(starts, IGNORED))
    return replace(sample, tokens=tokens, targets=targets, lengths=sample.lengths + (1,) * len(starts))


class _Headless(LanguageModel):
    def blocks(self, tp: Group, ep: Group) -> list[Block]:
        return super().blocks(tp, ep)[:-1]


class Calibration:
    def __init__(
        self, decoder: Decoder, weights: Tensors, method: str, ep: int, dtype: torch.dtype, folder: Path, world: World
    ) -> None:
        """`decoder` has the quantization, and `weights` don't yet. Every rank must see the same `folder`."""
        self._decoder, self._weights, self._folder, self._world = decoder, weights, folder, world
        self._packing, self._gptq = packing_of(decoder), method == "gptq"
        self._towers: list[Tower] = [_Headless(decoder, Mesh(dp=world.size, ep=ep, shards=1), FROZEN)]
        if decoder.vision:
            self._towers.insert(0, VisionTower(decoder.vision, Mesh(dp=world.size, shards=1), FROZEN.frozen))
        self._stages = Stages(self._towers, Storage(dtype, vacant=True), 1, world)
        self._files: list[Path] = []
        self._turn = 0

    def run(
        self, read: Callable[[int], Sample], samples: int, micro_batch: int, done: Callable[[int, int], object]
    ) -> Tensors:
        """The packed tensors, and the others that have changed. `done` hears how many blocks are, out of how many."""
        stages, world, loader = self._stages, self._world, Loader(self._towers, micro_batch, self._world)
        if samples:
            (batch,) = loader.batches((lambda n: _with_starts(read(n))) if self._gptq else read, [range(samples)])
            actions = self._handling(block_by_block(stages.graph, batch.micros, self._gptq), done)
            Runner(stages, Loads(stages, 0, world), "none", world).follow(actions, batch, False, "calibration")
        else:
            list(self._handling(block_by_block(stages.graph, 0, False), done))
        loader.close()
        return whole_tensors(self._files)

    def _handling(
        self, actions: Iterable[Action | Transfer], done: Callable[[int, int], object]
    ) -> Iterator[Action | Transfer]:
        """Does those that are calibration's own, and passes the others on."""
        watching, count, total = ExitStack(), 0, sum(node.blocks for node in self._stages.graph.nodes)
        originals: dict[Context, Rows] = {}
        for action in actions:
            if isinstance(action, Transfer) or action.kind == "forward":
                yield action
                continue
            stage = self._stages.all[action.stage]
            block, buffers = stage.blocks[action.block], stage.uses[action.block]
            if action.kind == "load":
                load_weights(buffers, [self._weights, Random(block.weights(), 0)], self._world)
                in_language = isinstance(stage.tower, LanguageModel)
                paired = block if self._gptq and in_language and isinstance(block, Layer) else None
                seen = Observers(block, originals if paired else None, self._world.device)
                watching.enter_context(seen.watching())
            elif action.kind == "observe" and paired:
                yield action
            elif action.kind == "solve":
                watching.close()
                if seen.largest:
                    self._solve(seen, paired, buffers, action.block)
            elif action.kind == "unload":
                for buffer in buffers:
                    buffer.vacate()
                del seen
                done(count := count + 1, total)

    def _solve(self, seen: Observers, layer: Layer | None, buffers: list[Buffer], block: int) -> None:
        """`layer` is given if there are moments."""
        world, packing, tensors = self._world, self._packing, dict[str, Tensor]()
        peers = {weight: buffer.holders.copies for buffer in buffers for weight in buffer.weights}
        for linear, moments in seen.moments.items():
            peers[linear.weight].sum(moments)
        smoothing = Smoothing(layer if packing.scheme.smoothed else None, seen.moments, world.devices)
        own = {linear: (seen.largest[linear] / smoothing.columns.get(linear, 1)).max()[None] for linear in seen.linears}
        largest = {part: world.devices.gathered(x[None]).amax(0) for part, x in (seen.largest | own).items()}
        if not torch.cat([*largest.values()]).isfinite().all():
            raise RunError(f"The inputs of layer {block - 1} are not finite. Check the model, or use an earlier one.")
        for linear in seen.linears:
            inputs = packing.scheme.overall_scale(largest[linear])
            for module, matrix in self._solved(linear, seen.moments.pop(linear, None), smoothing, peers[linear.weight]):
                tensors |= {f"{module}.{last}": own for last, own in packing.packed(matrix, inputs).items()}
        for cache in seen.caches if world.rank == 0 else ():
            for kind, scale in zip("kv", scale_onto(largest[cache], FP8.high).cpu(), strict=True):
                tensors[packing.cache_name(cache.name, kind)] = scale.to(packing.dtype, copy=True).view(packing.number)
        for weight, factors in smoothing.others.items() if world.rank == 0 else ():
            stored = self._weights.read(box := weight.boxes[0])
            tensors[box.name] = (stored.view(box.whole) * factors.cpu()).to(stored.dtype)

        path = self._folder / f"block-{block}-rank-{world.rank}.safetensors"
        write_tensors(tensors, path)
        self._files += (files := world.hosts.share(path))
        if self._gptq:
            written = Unpacked(Overlaid(whole_tensors(files), self._weights), self._decoder)
            load_weights(buffers, [written], world)

    def _solved(
        self, linear: Linear, moments: Tensor | None, smoothing: Smoothing, peers: Group
    ) -> Iterator[tuple[str, Quantized]]:
        """This rank's share of its matrices, which are read anew, in the precision that they are stored in."""
        scheme, device, boxes = self._packing.scheme, self._world.device, linear.weight.boxes
        each, width = len(boxes) // linear.count, linear.weight.local_shape[1]
        own = range((peers.index - self._turn) % peers.size, linear.count, peers.size)
        self._turn += linear.count
        together = max(1, SOLVED_ELEMENTS[device.type] // (width * max(width, linear.width)))
        for chosen in (own[start : start + together] for start in range(0, len(own), together)):
            self._world.doing = "solving", boxes[chosen[0] * each].name
            fused = [dict.fromkeys(box.matrix for box in boxes[i * each : (i + 1) * each]) for i in chosen]
            weights = torch.stack([torch.cat([self._weights.read(box, device) for box in parts]) for parts in fused])
            if not weights.isfinite().all():
                raise RunError(f"{boxes[chosen[0] * each].name}, or a matrix beside it, is not finite.")
            if moments is None:
                solved = nearest(weights, scheme, self._packing.dtype)
            else:
                some = slice(chosen.start, chosen.stop, chosen.step)
                hessians, drifts = smoothing.moments(linear, some, moments[:, some])
                solved = gptq(smoothing.weights(linear, some, weights), hessians, drifts, scheme, self._packing.dtype)
            for place, parts in enumerate(fused):
                modules = {name: box for matrix in parts for name, box in self._decoder.served(matrix).items()}
                pieces = (field[place].split([len(box.rows) for box in modules.values()]) for field in solved)
                yield from zip(modules, map(Quantized, *pieces), strict=True)
