"""Updates the shards: AdamW, or Muon for the layers' matrices and AdamW for the rest."""

from itertools import groupby
from typing import get_args

import torch
from torch import Tensor

from archspan.checkpoint.manifest import Kind
from archspan.config.schema import Module, OptimizerSettings
from archspan.engine.muon import Muon
from archspan.kernels.adamw import AdamStep, adamw, sum_of_squares
from archspan.kernels.noise import Noise, step_key
from archspan.parallel.boxes import noise_keys
from archspan.parallel.buffer import Buffer, Piece
from archspan.parallel.world import World


class Optimizer:
    def __init__(
        self, buffers: list[Buffer], settings: OptimizerSettings, dtype: torch.dtype, seed: int, world: World
    ) -> None:
        self._settings, self._device = settings, world.device
        self.state: dict[Buffer, dict[Kind, Tensor]] = {}  # flat, like the buffer's shard
        for buffer in (buffer for buffer in buffers if buffer.learns):
            self.state[buffer] = {"weights": buffer.master, "mean": torch.zeros_like(buffer.master)}
            if not (settings.name == "muon" and buffer.weights[0].projection):
                self.state[buffer]["square"] = torch.zeros_like(buffer.master)
        matrices = {buffer: state["mean"] for buffer, state in self.state.items() if "square" not in state}
        self._muon = Muon(matrices, settings, dtype, seed, world) if settings.name == "muon" else None

        # Slicing takes the host longer than the update takes the GPU, so it is done once.
        self._runs = []
        for buffer, state in self.state.items():
            for run in _runs(buffer.pieces) if "square" in state else ():
                (rows, columns), start = run[0].box.shape, run[0].start
                flats = buffer.master, buffer.gradient, state["mean"], state["square"], buffer.shard
                *views, copy = (flat[start : start + len(run) * rows * columns].view(-1, columns) for flat in flats)
                keys = noise_keys((piece.box for piece in run), seed, world.device)
                self._runs.append((run[0].weight, views, None if buffer.shard is buffer.master else copy, keys))

    def squared_norm(self) -> Tensor:
        """This rank's part of the gradient's. Summed over ranks, it counts each element once."""
        sums = [sum_of_squares(buffer.gradient) for buffer in self.state if buffer.holders.primary]
        return torch.stack(sums).sum() if sums else torch.zeros((), dtype=torch.float64, device=self._device)

    def step(self, lr: float, norm: Tensor, update: int) -> None:
        """`norm` is that of the whole gradient; if it is not finite, nothing changes. `update` counts from 1."""
        settings, (beta1, beta2) = self._settings, self._settings.betas
        clip = ((settings.clip or torch.inf) / (norm + 1e-6)).clamp(max=1) + 0 * norm
        rates = {module: lr * settings.relative_lr(module) for module in get_args(Module)}
        rest = 1 / (1 - beta2**update), beta1, beta2, settings.eps
        steps = {
            (module, decays): AdamStep(
                clip, 1 - decays * rate * settings.weight_decay, rate / (1 - beta1**update), *rest
            )
            for module, rate in rates.items()
            for decays in (False, True)
        }
        key = step_key(update)
        for weight, (master, grad, mean, square), copy, keys in self._runs:
            adamw(master, grad, mean, square, copy, steps[weight.module, weight.decays], Noise(keys, key))
        if self._muon is not None:
            self._muon.step(rates, clip, key)
        for buffer in self.state:
            buffer.changed()


def _runs(pieces: list[Piece]) -> list[list[Piece]]:
    """Neighbours of one weight and one shape, such as a layer's experts, are updated in one launch."""
    return [list(run) for _, run in groupby(pieces, lambda piece: (id(piece.weight), piece.box.shape))]
