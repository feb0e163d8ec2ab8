"""Evens out a layer's channels before they are rounded, as SmoothQuant does (Xiao et al., 2023).

In NVFP4 one large channel coarsens the 15 beside it. So what makes a channel shrinks it, and the columns that read it
grow to match. The layer's function stays the same, and a server needs to know nothing of it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from archspan.nn.attention import Attention
from archspan.nn.layer import Layer, Mixer
from archspan.nn.linear import Linear
from archspan.nn.mamba import Mamba
from archspan.nn.mlp import MLP
from archspan.nn.moe import MoE
from archspan.nn.norm import RMSNorm
from archspan.parallel.group import Group
from archspan.parallel.weight import Weight

FLOOR = 0.05  # of the median energy, so that a channel which calibration left idle grows by 2.1 at most


class Smoothing:
    """Factors that multiply weights. Without a layer there are none."""

    def __init__(self, layer: Layer | None, moments: Mapping[Linear, Tensor], ranks: Group) -> None:
        """`moments` are an `Observers`', summed over the ranks that hold each matrix. All `ranks` call this."""
        self.columns: dict[Linear, Tensor] = {}  # [matrices, K], which also divide its inputs
        self.rows: dict[Linear, Tensor] = {}  # [matrices, N]
        self.others: dict[Weight, Tensor] = {}  # [K], along the last dimension of a weight that is not quantized
        energies = {linear: own[0].diagonal(dim1=1, dim2=2) for linear, own in moments.items()}
        for norm, mixer in layer.pairs if layer else ():
            readers = _readers(mixer)
            if type(norm) is RMSNorm and readers and all(reader in energies for reader in readers):
                ranks.sum(energy := energies[readers[0]].sum(0))
                factors = _factors(energy)
                self.columns |= {reader: factors.expand(reader.count, -1) for reader in readers}
                self.others[norm.weight] = 1 / factors
                if isinstance(mixer, MoE):
                    self.others[mixer.router.weight] = factors
            for mlp in (part for part in mixer.modules() if type(part) is MLP and part.first.bias is None):
                if mlp.first in energies and mlp.last in energies:
                    factors = self.columns[mlp.last] = _factors(energies[mlp.last])
                    gates = torch.ones_like(factors)
                    self.rows[mlp.first] = torch.cat([gates, 1 / factors], 1) if mlp.gated else factors.rsqrt()

    def weights(self, linear: Linear, chosen: slice, weights: Tensor) -> Tensor:
        """Of its `chosen` matrices."""
        weights = weights * self.columns[linear][chosen, None] if linear in self.columns else weights
        return weights * self.rows[linear][chosen, :, None] if linear in self.rows else weights

    def moments(self, linear: Linear, chosen: slice, moments: Tensor) -> Tensor:
        """Likewise, in place."""
        if (factors := self.columns.get(linear)) is not None:
            moments.div_(factors[chosen, None]).div_(factors[chosen, :, None])
        return moments


def _readers(mixer: Mixer) -> list[Linear]:
    """The matrices that take a mixer's input, but for a router. A plugin's mixer may use that in any way."""
    if type(mixer) is MoE:
        return [own.first for own in (mixer.experts, mixer.shared) if own is not None]
    return [mixer.first] if type(mixer) in (Attention, Mamba, MLP) else []  # type: ignore[list-item]


def _factors(energy: Tensor) -> Tensor:
    """The fourth root shares the unevenness equally between inputs and weights, which makes their product least."""
    usual = energy.median(-1, keepdim=True).values
    return (energy / usual + FLOOR).pow(0.25).where(usual > 0, 1)
