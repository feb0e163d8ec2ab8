"""Llama, and the models that share its architecture, such as SmolLM2."""

from typing import Any

from archspan.models.decoder import FAMILIES, Decoder


@FAMILIES.register("llama")
class Llama(Decoder):
    computes = ("attention_bias", "mlp_bias")

    def attention_options(self, layer: int) -> dict[str, Any]:
        return {"qkv_bias": self.config.attention_bias, "out_bias": self.config.attention_bias}
