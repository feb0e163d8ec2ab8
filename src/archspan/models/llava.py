"""LLaVA: one of a CLIP's or SigLIP's hidden states, through an MLP."""

import re
from collections.abc import Iterator

from archspan.models.vision import VISION_FAMILIES, Vision, activations
from archspan.nn.block import Parts
from archspan.nn.vision import PlainMLP, Projector
from archspan.parallel.weight import Weight, whole


@VISION_FAMILIES.register("llava")
class Llava(Vision):
    encoders = ("clip_vision_model", "siglip_vision_model")
    prefix = "vision_tower.vision_model"

    @property
    def depth(self) -> int:
        return self.config.vision_feature_layer % (self.own.num_hidden_layers + 1)

    @property
    def tokens_per_tile(self) -> int:
        return self.tiling.rows - (self.config.vision_feature_select_strategy == "default")

    @property
    def projector_width(self) -> int:
        return self.config.text_config.hidden_size

    def language_name(self, name: str) -> str:
        return f"language_model.{name}"

    def usual_name(self, stored: str) -> str:
        stored = re.sub(r"^model\.language_model\.", "language_model.model.", stored).removeprefix("model.")
        stored = re.sub(r"^lm_head\.", "language_model.lm_head.", stored)
        return re.sub(r"^vision_tower\.(vision_model\.)?", f"{self.prefix}.", stored)

    def processor_fields(self) -> dict[str, object]:
        return {
            "patch_size": self.tiling.patch,
            "num_additional_image_tokens": int(self.tiling.summary),
            "vision_feature_select_strategy": self.config.vision_feature_select_strategy,
        }

    def projector(self, parts: Parts) -> Projector:
        config, width, tokens = self.config, self.projector_width, self.tokens_per_tile
        names = ("multi_modal_projector.linear_1", "multi_modal_projector.linear_2")
        widths = (self.own.hidden_size, width, width)
        mlp = PlainMLP(
            names, widths, activations()[config.projector_hidden_act], parts, self.std, config.multimodal_projector_bias
        )
        return Projector(None, lambda tiles: tiles[:, -tokens:], mlp, width, parts)

    def unused(self) -> Iterator[Weight]:
        for index in range(self.depth, self.own.num_hidden_layers):
            yield from self.layer(index, Parts()).weights()
        last = self.norm("post_layernorm")
        yield from (last.weight, last.bias)
        if not self.tiling.summary and getattr(self.own, "vision_use_head", True):  # SigLIP's pooling
            width, inner = self.own.hidden_size, self.own.intermediate_size
            shapes = {
                "attention.in_proj_": (3 * width, width),
                "attention.out_proj.": (width, width),
                "layernorm.": (width,),
            }
            for name, shape in (shapes | {"mlp.fc1.": (inner, width), "mlp.fc2.": (width, inner)}).items():
                yield from (
                    whole(f"{self.prefix}.head.{name}weight", shape),
                    whole(f"{self.prefix}.head.{name}bias", shape[:1]),
                )
            yield whole(f"{self.prefix}.head.probe", (1, 1, width))

    def check(self) -> None:
        super().check()
        layer, layers = self.config.vision_feature_layer, self.own.num_hidden_layers
        if not isinstance(layer, int) or not -layers - 1 <= layer <= layers:
            self.refuse("vision_feature_layer", layer, f"it must be one of the encoder's {layers + 1} hidden states")
        self.require_activation("projector_hidden_act", self.config.projector_hidden_act)
