"""Muon: momentum, orthogonalized over each whole Hugging Face matrix, so that no fusion or layout changes it.

The update is scaled to the size of AdamW's, so both share one learning rate (`match_rms_adamw` in `torch.optim.Muon`).
"""

import torch
from torch import Tensor

from archspan.config.schema import OptimizerSettings
from archspan.kernels.noise import round_stochastically
from archspan.parallel.buffer import Buffer
from archspan.parallel.whole import WholeMatrices
from archspan.parallel.world import World

COEFFICIENTS, ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # Keller Jordan's quintic Newton-Schulz iteration


class Muon:
    def __init__(
        self, momenta: dict[Buffer, Tensor], settings: OptimizerSettings, dtype: torch.dtype, seed: int, world: World
    ) -> None:
        """The iteration runs in `dtype`."""
        self._momenta, self._settings, self._seed = momenta, settings, seed
        self._like = torch.empty(0, dtype=dtype, device=world.device)
        self._pieces = {piece.box.name: (buffer, piece) for buffer in momenta for piece in buffer.pieces}
        held = [(piece.box, buffer.holders.primary) for buffer, piece in self._pieces.values()]
        self._whole = WholeMatrices(held, world.devices, world.hosts)

    def step(self, lr: float, clip: Tensor, update: int) -> None:
        beta = self._settings.momentum

        def store(target: Tensor, values: Tensor, name: str, shift: int) -> None:
            if target.dtype == torch.bfloat16:
                box = self._pieces[name][1].box
                values = round_stochastically(
                    values, box.noise(self._seed, update).bits(*box.shape, values.device) >> shift
                )
            target.copy_(values)

        def direction(name: str) -> Tensor:
            buffer, piece = self._pieces[name]
            grad, momentum = piece.of(buffer.gradient).float() * clip, piece.of(self._momenta[buffer])
            moved = momentum.float().lerp(grad, 1 - beta)
            store(momentum, moved, name, 16)
            return grad.lerp_(moved, beta).to(self._like.dtype)  # Nesterov's

        for name, change in self._whole.map(direction, orthogonalized, self._like):
            buffer, piece = self._pieces[name]
            master, size = piece.of(buffer.master), lr * 0.2 * max(piece.box.whole) ** 0.5
            store(master, (master.float() * (1 - lr * self._settings.weight_decay)).sub_(change, alpha=size), name, 0)
            if buffer.shard is not buffer.master:
                piece.of(buffer.shard).copy_(master)


def orthogonalized(matrix: Tensor) -> Tensor:
    a, b, c = COEFFICIENTS
    tall = len(matrix) > matrix.shape[1]
    x = (matrix.t() if tall else matrix) / matrix.norm().clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.t()
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.t() if tall else x
