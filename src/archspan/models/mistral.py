"""Mistral: every layer may have a sliding window."""

from typing import Any, ClassVar

from archspan.models.decoder import FAMILIES, Decoder


@FAMILIES.register("mistral")
class Mistral(Decoder):
    computes: ClassVar[tuple[str, ...]] = ("sliding_window",)

    def attention_options(self, layer: int) -> dict[str, Any]:
        return {"window": self.config.sliding_window}
