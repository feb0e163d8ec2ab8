"""Idefics3 and SmolVLM: squares of neighbouring patches are joined into one token, and projected once."""

from torch import Tensor

from archspan.models.vision import VISION_FAMILIES, Vision
from archspan.nn.block import Parts
from archspan.nn.linear import Linear
from archspan.nn.vision import Projector


@VISION_FAMILIES.register("idefics3")
class Idefics3(Vision):
    encoders = ("idefics3", "idefics3_vision")
    prefix = "model.vision_model"

    @property
    def tokens_per_tile(self) -> int:
        return self.tiling.rows // self.config.scale_factor**2

    @property
    def projector_width(self) -> int:
        return self.own.hidden_size * self.config.scale_factor**2

    def language_name(self, name: str) -> str:
        return name.replace("model.", "model.text_model.", 1)

    def processor_fields(self) -> dict[str, object]:
        return {"image_seq_len": self.tokens_per_tile}

    def projector(self, parts: Parts) -> Projector:
        factor, width = self.config.scale_factor, self.config.text_config.hidden_size
        side = self.tiling.side // factor

        def joined(tiles: Tensor) -> Tensor:
            return tiles.unflatten(1, (side, factor, side, factor)).transpose(2, 3).flatten(3).flatten(1, 2)

        linear = Linear(
            {"model.connector.modality_projection.proj": width}, self.projector_width, "row", parts, self.std
        )
        return Projector(self.norm("post_layernorm"), joined, linear, width, parts)

    def check(self) -> None:
        super().check()
        side, factor = self.own.image_size // self.own.patch_size, self.config.scale_factor
        if factor < 1 or side % factor:
            self.refuse("scale_factor", factor, f"it must divide a tile's side of {side} patches")
