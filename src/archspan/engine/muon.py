"""Muon: momentum, orthogonalized over each whole Hugging Face matrix, so that no fusion or layout changes it.

The update is scaled to the size of AdamW's, so both share one learning rate (`match_rms_adamw` in `torch.optim.Muon`).
"""

import torch
from torch import Tensor

from archspan.config.schema import OptimizerSettings
from archspan.kernels.muon import muon_direction, muon_update
from archspan.kernels.noise import Noise
from archspan.parallel.boxes import Box, noise_keys
from archspan.parallel.buffer import Buffer
from archspan.parallel.whole import WholeMatrices
from archspan.parallel.world import World

COEFFICIENTS, ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # Keller Jordan's quintic Newton-Schulz iteration


class Muon:
    def __init__(
        self, momenta: dict[Buffer, Tensor], settings: OptimizerSettings, dtype: torch.dtype, seed: int, world: World
    ) -> None:
        """The iteration runs in `dtype`."""
        self._momenta, self._settings = momenta, settings
        self._like = torch.empty(0, dtype=dtype, device=world.device)
        pieces = [(buffer, piece) for buffer in momenta for piece in buffer.pieces]
        keys = noise_keys((piece.box for _, piece in pieces), seed, world.device)
        self._pieces = {piece.box: (buffer, piece, keys[i : i + 1]) for i, (buffer, piece) in enumerate(pieces)}
        held = [(piece.box, buffer.holders.primary) for buffer, piece in pieces]
        self._whole = WholeMatrices(held, world.devices, world.hosts)

    def step(self, rates: dict[str, float], clip: Tensor, key: int) -> None:
        """`rates` has each module's learning rate. `key` is the step's, for rounding."""

        def direction(box: Box) -> Tensor:
            buffer, piece, keys = self._pieces[box]
            grad, mean = piece.of(buffer.gradient), piece.of(self._momenta[buffer])
            return muon_direction(grad, mean, clip, self._settings.momentum, Noise(keys, key), self._like.dtype)

        for box, change in self._whole.map(direction, orthogonalized, self._like):
            buffer, piece, keys = self._pieces[box]
            lr = rates[piece.weight.module]
            copy = None if buffer.shard is buffer.master else piece.of(buffer.shard)
            keep, size = 1 - lr * self._settings.weight_decay, lr * 0.2 * max(box.whole[-2:]) ** 0.5
            muon_update(piece.of(buffer.master), change, copy, clip, keep, size, Noise(keys, key))


def orthogonalized(stack: Tensor) -> Tensor:
    """Of each matrix in [count, rows, columns]."""
    a, b, c = COEFFICIENTS
    tall = stack.shape[1] > stack.shape[2]
    x = (stack.mT if tall else stack) / stack.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT.contiguous() if tall else x
