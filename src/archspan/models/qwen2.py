"""Qwen2 and Qwen2.5: queries, keys and values have biases, and the later layers may have a sliding window."""

from typing import Any

from archspan.models.decoder import FAMILIES, Decoder


@FAMILIES.register("qwen2")
class Qwen2(Decoder):
    computes = ("sliding_window", "layer_types")

    def attention_options(self, layer: int) -> dict[str, Any]:
        return {"qkv_bias": True, "window": self.window(layer)}
