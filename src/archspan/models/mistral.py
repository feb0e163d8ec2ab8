"""Mistral: every layer may have a sliding window."""

from typing import Any

from archspan.models.decoder import FAMILIES, Decoder


@FAMILIES.register("mistral")
class Mistral(Decoder):
    computes = ("sliding_window",)

    def attention_options(self, layer: int) -> dict[str, Any]:
        return {"window": self.config.sliding_window}
