"""Qwen3 with experts in place of some or all of its MLPs."""

from archspan.models.decoder import FAMILIES
from archspan.models.qwen3 import Qwen3
from archspan.nn.block import Parts
from archspan.nn.layer import Mixer
from archspan.nn.router import Routing


@FAMILIES.register("qwen3_moe")
class Qwen3Moe(Qwen3):
    computes = ("attention_bias", "sliding_window", "num_experts", "num_local_experts")
    expert_width = "moe_intermediate_size"

    def routing(self) -> Routing | None:
        config, layers = self.config, sum(map(self.has_experts, range(self.config.num_hidden_layers)))
        how = config.num_experts_per_tok, config.router_aux_loss_coef, layers, config.norm_topk_prob
        return Routing(config.num_experts, *how) if layers else None

    def has_experts(self, layer: int) -> bool:
        config = self.config
        return (
            config.num_experts > 0
            and layer not in config.mlp_only_layers
            and (layer + 1) % config.decoder_sparse_step == 0
        )

    def check(self) -> None:
        self.require_positive("decoder_sparse_step")
        super().check()

    def feed_forward(self, name: str, layer: int, parts: Parts) -> Mixer:
        if not self.has_experts(layer):
            return super().feed_forward(name, layer, parts)
        return self.moe(f"{name}.mlp.gate", f"{name}.mlp.experts.{{}}", parts)

    def window(self, layer: int) -> int | None:
        return self.config.sliding_window
