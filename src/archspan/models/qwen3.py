"""Qwen3: each head's queries and keys are normalized."""

from typing import Any, ClassVar

from archspan.models.decoder import FAMILIES, Decoder


@FAMILIES.register("qwen3")
class Qwen3(Decoder):
    computes: ClassVar[tuple[str, ...]] = ("attention_bias", "sliding_window", "layer_types")

    def attention_options(self, layer: int) -> dict[str, Any]:
        bias, eps = self.config.attention_bias, self.config.rms_norm_eps
        return {"qk_norm_eps": eps, "qkv_bias": bias, "out_bias": bias, "window": self.window(layer)}
