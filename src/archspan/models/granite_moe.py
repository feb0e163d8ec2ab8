"""Granite-MoE: a layer's experts are stacked in two tensors, and constants scale the ends and the branches."""

import math
from typing import Any

from archspan.models.decoder import FAMILIES, Decoder, Multipliers
from archspan.nn.block import Parts
from archspan.nn.layer import Mixer
from archspan.nn.mlp import Projections
from archspan.parallel.boxes import Box


@FAMILIES.register("granitemoe")
class GraniteMoe(Decoder):
    computes = ("attention_bias", "num_local_experts")
    expert_width = "intermediate_size"

    def multipliers(self) -> Multipliers:
        config, usual = self.config, 1 / math.sqrt(self.sizes.head_dim)
        return Multipliers(
            config.embedding_multiplier,
            config.attention_multiplier / usual,
            config.residual_multiplier,
            1 / config.logits_scaling,
        )

    def check(self) -> None:
        super().check()
        self.require_positive("attention_multiplier", "logits_scaling", whole=False)

    def beyond_peft(self, adapted: list[str]) -> list[str]:
        return super().beyond_peft(adapted) or [name for name in adapted if "put_linear." in name]

    def served(self, matrix: Box) -> dict[str, Box]:
        """vLLM takes quantized experts only one by one."""
        if len(matrix.whole) < 3:
            return super().served(matrix)
        layer, stack, _ = matrix.name.rsplit(".", 2)
        expert = f"{layer}.experts.{matrix.rows.start // len(matrix.rows)}"
        names = ("gate_proj", "up_proj") if stack == "input_linear" else ("down_proj",)
        return {f"{expert}.{name}": matrix.row_part(index, len(names)) for index, name in enumerate(names)}

    def attention_options(self, layer: int) -> dict[str, Any]:
        return {"qkv_bias": self.config.attention_bias, "out_bias": self.config.attention_bias}

    def feed_forward(self, name: str, layer: int, parts: Parts) -> Mixer:
        name = f"{name}.block_sparse_moe"
        return self.moe(f"{name}.router.layer", name, parts, Projections(("input_linear",), "output_linear"))
