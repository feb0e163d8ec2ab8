"""What the vision-language families share: a ViT as in CLIP or SigLIP, whose output a projector gives to a decoder."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from importlib import import_module
from typing import Any, ClassVar, NoReturn

from transformers import PreTrainedConfig

from archspan.config.rules import EncoderSizes
from archspan.errors import InputError
from archspan.nn.block import Block, Parts
from archspan.nn.layer import Layer
from archspan.nn.vision import LayerNorm, Patches, PlainMLP, Projector, QuickGelu, TileAttention, Tiling
from archspan.parallel.weight import Weight
from archspan.registry import Registry

VISION_FAMILIES: Registry[type["Vision"]] = Registry("vision-language family")  # by the config's `model_type`

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "image_size", "patch_size")


class Vision(ABC):
    encoders: ClassVar[tuple[str, ...]]  # the `model_type`s that `vision_config` may have
    prefix: ClassVar[str]  # of the encoder's tensors

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config, self.own = config, config.vision_config
        self.check()
        own, self.std = self.own, config.text_config.initializer_range
        self.tiling = Tiling(own.image_size // own.patch_size, own.patch_size, own.model_type == "clip_vision_model")
        self.sizes = EncoderSizes(self.depth, own.num_attention_heads, own.intermediate_size, self.projector_width)

    @property
    def architecture(self) -> str:
        return type(self.config).__name__.removesuffix("Config") + "ForConditionalGeneration"

    @property
    def depth(self) -> int:
        """The layers that are run."""
        return self.own.num_hidden_layers

    @property
    @abstractmethod
    def tokens_per_tile(self) -> int: ...

    @property
    @abstractmethod
    def projector_width(self) -> int:
        """The one that tp splits."""

    @abstractmethod
    def language_name(self, name: str) -> str:
        """Of a tensor that the language model alone would have under `name`."""

    @abstractmethod
    def projector(self, parts: Parts) -> Projector: ...

    @abstractmethod
    def processor_fields(self) -> dict[str, object]:
        """By which transformers' processor counts a tile's tokens."""

    def usual_name(self, stored: str) -> str:
        """For a tensor that transformers has saved under several."""
        return stored

    def unused(self) -> Iterator[Weight]:
        """What the model has, and never computes with."""
        return iter(())

    def blocks(self, parts: Parts) -> list[Block]:
        own, first_norm = self.own, self.norm("pre_layrnorm") if self.tiling.summary else None
        patches = Patches(
            f"{self.prefix}.embeddings", own.hidden_size, self.tiling, first_norm, parts, own.initializer_range
        )
        blocks = [patches, *(self.layer(index, parts) for index in range(self.depth)), self.projector(parts)]
        for weight in (weight for block in blocks for weight in block.weights()):
            weight.module = "vision" if weight.boxes[0].name.startswith(self.prefix) else "projector"
            weight.requires_grad = weight.module not in parts.frozen
        for index, weight in enumerate(self.unused()):
            weight.module, weight.adjusted = "vision", True
            weight.requires_grad = weight.projection = weight.sliced = False
            patches.register_parameter(f"unused_{index}", weight)
        return blocks

    def layer(self, index: int, parts: Parts) -> Layer:
        own, name = self.own, f"encoder.layers.{index}"
        width, std, full = own.hidden_size, own.initializer_range, f"{self.prefix}.{name}"
        attention = TileAttention(f"{full}.self_attn", width, own.num_attention_heads, self.tiling, parts, std)
        names, widths = (f"{full}.mlp.fc1", f"{full}.mlp.fc2"), (width, own.intermediate_size, width)
        activation = QuickGelu.apply if own.hidden_act == "quick_gelu" else activations()[own.hidden_act]
        mlp = PlainMLP(names, widths, activation, parts, std)
        return Layer(width, [(self.norm(f"{name}.layer_norm1"), attention), (self.norm(f"{name}.layer_norm2"), mlp)])

    def norm(self, name: str) -> LayerNorm:
        return LayerNorm(f"{self.prefix}.{name}", self.own.hidden_size, self.own.layer_norm_eps)

    def check(self) -> None:
        own = self.own
        if own.model_type not in self.encoders:
            self.refuse("vision_config.model_type", own.model_type, f"it must be one of {[*self.encoders]}")
        own.initializer_range = getattr(own, "initializer_range", 0.02)
        for field in SIZES:
            if not isinstance(value := getattr(own, field), int) or value < 1:
                self.refuse(f"vision_config.{field}", value, "it must be a positive integer")
        for field, neutral in (("num_channels", 3), ("attention_dropout", 0)):
            if getattr(own, field) != neutral:
                self.refuse(f"vision_config.{field}", getattr(own, field), f"set it to {neutral}")
        if own.hidden_size % own.num_attention_heads:
            self.refuse("vision_config.num_attention_heads", own.num_attention_heads, "it must divide hidden_size")
        self.require_activation("vision_config.hidden_act", own.hidden_act)

    def require_activation(self, field: str, name: str) -> None:
        if name not in activations() or list(activations()[name].parameters()):
            self.refuse(field, name, "choose one of transformers' activations that has no weights")

    def refuse(self, field: str, value: object, cure: str) -> NoReturn:
        raise InputError(f"model.config.{field} = {value!r} is not computed for {self.config.model_type}: {cure}.")


def activations() -> dict[str, Any]:
    """transformers' own, whose import would add a second to every command."""
    return import_module("transformers.activations").ACT2FN
