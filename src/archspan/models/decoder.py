"""The decoder that the dense families share. A family is a subclass that says how it differs."""

from typing import Any, ClassVar, NoReturn

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from archspan.config.rules import Sizes
from archspan.errors import InputError
from archspan.nn.attention import Attention, Rotary
from archspan.nn.block import Block, Parts
from archspan.nn.embedding import Embedding, vocabulary_weight
from archspan.nn.head import Head
from archspan.nn.layer import Layer
from archspan.nn.mlp import MLP
from archspan.nn.norm import RMSNorm
from archspan.registry import Registry

FAMILIES: Registry[type["Decoder"]] = Registry("model family")  # by the config's `model_type`

_LONGER = ("factor", "original_max_position_embeddings")
ROPE_TYPES = {  # with their parameters
    "default": (),
    "linear": ("factor",),
    "llama3": (*_LONGER, "low_freq_factor", "high_freq_factor"),
    "yarn": (*_LONGER, "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"),
}
SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
OPTIONAL_SIZES = ("num_key_value_heads", "head_dim", "sliding_window")

# Fields that would change what a model computes, with the values at which they don't. None is always such a value.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_dropout": (0,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "sliding_window": (),
    "layer_types": (),
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "attention_chunk_size": (),
    "dual_chunk_attention_config": (),
    "per_layer_config": ({},),
    "num_experts": (0,),
    "num_local_experts": (0,),
    "quantization_config": (),
}


class Decoder:
    computes: ClassVar[tuple[str, ...]] = ()  # the fields of NEUTRAL that this family takes at any value
    embedding_name = "model.embed_tokens"
    head_name = "lm_head"

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config
        self.check()
        heads, hidden = config.num_attention_heads, config.hidden_size
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        layers, kv_heads = config.num_hidden_layers, config.num_key_value_heads
        self.sizes = Sizes(layers, hidden, config.intermediate_size, heads, kv_heads, head_dim, config.vocab_size)
        if heads % kv_heads:
            self.refuse("num_key_value_heads", f"it must divide num_attention_heads = {heads}")
        if head_dim % 2:
            self.refuse("head_dim", "rotary positions need an even number")
        self.rotary = self._rotary()

    @property
    def architecture(self) -> str:
        """The name by which servers find the model's code."""
        return type(self.config).__name__.removesuffix("Config") + "ForCausalLM"

    def attention_options(self, layer: int) -> dict[str, Any]:
        """Keyword arguments of `Attention`."""
        return {}

    def layer(self, index: int, parts: Parts) -> Block:
        name, sizes, std = f"model.layers.{index}", self.sizes, self.config.initializer_range
        attention = Attention(f"{name}.self_attn", sizes, self.rotary, parts, std, **self.attention_options(index))
        mlp = MLP(f"{name}.mlp", sizes.hidden, sizes.intermediate, parts, std, getattr(self.config, "mlp_bias", False))
        norms = self.norm(f"{name}.input_layernorm"), self.norm(f"{name}.post_attention_layernorm")
        return Layer(sizes.hidden, list(zip(norms, (attention, mlp), strict=True)))

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.sizes.hidden, self.config.rms_norm_eps)

    def blocks(self, parts: Parts) -> list[Block]:
        """The whole model, declared without memory."""
        shape = self.sizes.vocabulary, self.sizes.hidden, parts, self.config.initializer_range
        table = vocabulary_weight(self.embedding_name, *shape)
        head = table if self.config.tie_word_embeddings else vocabulary_weight(self.head_name, *shape)
        padding = self.config.pad_token_id
        blocks = [
            Embedding(table, parts, padding if padding is None or padding >= 0 else padding + self.sizes.vocabulary),
            *(self.layer(index, parts) for index in range(self.sizes.layers)),
            Head(self.norm("model.norm"), head, parts),
        ]
        if parts.lora:
            for weight in (weight for block in blocks for weight in block.weights()):
                weight.requires_grad_(".lora_" in weight.boxes[0].name)
        return blocks

    def check(self) -> None:
        config, fields = self.config, self.config.to_dict()
        for field, neutral in NEUTRAL.items():
            if field not in self.computes and fields.get(field) not in (None, *neutral):
                self.refuse(field, f"set it to {neutral[0]!r}" if neutral else "set it to null")
        for field in (*SIZES, *(field for field in OPTIONAL_SIZES if fields.get(field) is not None)):
            if not isinstance(fields[field], int) or fields[field] < 1:
                self.refuse(field, "it must be a positive integer")
        if not all(name.endswith("ForCausalLM") for name in config.architectures or ()):
            self.refuse("architectures", "only causal language models are trained")
        if set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            self.refuse("layer_types", "a layer has full_attention or sliding_attention")
        if config.rope_parameters["rope_type"] not in ROPE_TYPES:
            self.refuse("rope_parameters", f"the rope_type in it, or in rope_scaling, must be one of {[*ROPE_TYPES]}")
        if config.rope_parameters.get("partial_rotary_factor") not in (None, 1):
            self.refuse("rope_parameters", "its partial_rotary_factor must be 1")
        for name, value in config.rope_parameters.items():
            if name in ("rope_theta", "factor") and not (isinstance(value, int | float) and value > 0):
                self.refuse("rope_parameters", f"its {name} must be a positive number")

    def refuse(self, field: str, cure: str) -> NoReturn:
        value = self.config.to_dict().get(field)
        raise InputError(f"model.config.{field} = {value!r} is not computed for {self.config.model_type}: {cure}.")

    def window(self, layer: int) -> int | None:
        """For families that list each layer's kind of attention."""
        if self.config.layer_types[layer] != "sliding_attention":
            return None
        return self.config.sliding_window or self.refuse("layer_types", "set use_sliding_window and sliding_window too")

    def _rotary(self) -> Rotary:
        rope, head_dim = self.config.rope_parameters, self.sizes.head_dim
        if rope["rope_type"] == "default":
            return Rotary(1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim))
        return Rotary(*ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config))
