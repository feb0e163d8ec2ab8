"""Mixtral: Mistral with experts in place of its MLPs."""

from archspan.models.decoder import FAMILIES
from archspan.models.mistral import Mistral
from archspan.nn.block import Parts
from archspan.nn.layer import Mixer
from archspan.nn.mlp import Projections


@FAMILIES.register("mixtral")
class Mixtral(Mistral):
    computes = ("sliding_window", "num_local_experts")
    expert_width = "intermediate_size"

    def feed_forward(self, name: str, layer: int, parts: Parts) -> Mixer:
        name = f"{name}.block_sparse_moe"
        return self.moe(f"{name}.gate", f"{name}.experts.{{}}", parts, Projections(("w1", "w3"), "w2"))
