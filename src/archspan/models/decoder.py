"""The decoder that the families share. A family is a subclass that says how it differs."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn, cast

import torch
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from archspan.config.rules import Sizes
from archspan.errors import InputError
from archspan.models.quantized import add_rounding, matrices_of
from archspan.models.vision import Vision
from archspan.nn.attention import Attention, Rotary
from archspan.nn.block import Block, Parts
from archspan.nn.embedding import Embedding, vocabulary_weight
from archspan.nn.head import Head
from archspan.nn.layer import Layer, Mixer
from archspan.nn.linear import Linear
from archspan.nn.mlp import GATED, MLP, Projections
from archspan.nn.moe import MoE
from archspan.nn.norm import RMSNorm
from archspan.nn.rounding import CacheRounding
from archspan.nn.router import Router, Routing
from archspan.nn.vision import Merge
from archspan.parallel.boxes import Box
from archspan.parallel.weight import Weight
from archspan.quant.description import Quantization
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
    "router_jitter_noise": (0,),
    "hidden_dropout": (0,),
    "quantization_config": (),
}


class Multipliers(NamedTuple):
    embedding: float = 1.0
    scores: float = 1.0  # of attention, beyond 1 over the root of the head size
    branch: float = 1.0
    logits: float = 1.0


class Decoder:
    computes: ClassVar[tuple[str, ...]] = ()  # the fields of NEUTRAL that this family takes at any value
    embedding_name, final_norm_name, head_name = "model.embed_tokens", "model.norm", "lm_head"
    expert_width: ClassVar[str | None] = None  # the field that has it, if the family has experts
    quantization: Quantization | None = None

    def __init__(self, config: PreTrainedConfig, vision: Vision | None = None) -> None:
        """With `vision`, this is the language model of that."""
        self.config, self.vision = config, vision
        self.check()
        self.sizes = replace(self.measured(), encoder=vision.sizes if vision else None)
        if self.sizes.heads % self.sizes.kv_heads:
            self.refuse("num_key_value_heads", f"it must divide num_attention_heads = {self.sizes.heads}")
        if self.sizes.head_dim % 2:
            self.refuse("head_dim", "rotary positions need an even number")
        if vision and (self.multipliers().embedding, self.multipliers().logits) != (1, 1):
            vision.refuse("text_config.model_type", config.model_type, "transformers would lose its multipliers there")
        self.rotary = self.positions()
        self.rotary.magnitude *= math.sqrt(self.multipliers().scores)  # it multiplies both queries and keys

    def measured(self) -> Sizes:
        config, routing = self.config, self.routing()
        layers, hidden, heads = config.num_hidden_layers, config.hidden_size, config.num_attention_heads
        head_dim = getattr(config, "head_dim", None) or hidden // heads
        mlps = {} if routing and routing.layers == layers else {"intermediate_size": config.intermediate_size}
        experts = (routing.experts, getattr(config, str(self.expert_width))) if routing else (0, 0)
        return Sizes(layers, hidden, mlps, heads, config.num_key_value_heads, head_dim, config.vocab_size, *experts)

    def routing(self) -> Routing | None:
        config = self.config
        if self.expert_width is None:
            return None
        return Routing(
            config.num_local_experts, config.num_experts_per_tok, config.router_aux_loss_coef, config.num_hidden_layers
        )

    def padding(self) -> int | None:
        """The token whose embedding gets no gradient from being looked up."""
        token = self.config.pad_token_id
        return token if token is None or token >= 0 else token + self.sizes.vocabulary

    def multipliers(self) -> Multipliers:
        return Multipliers()

    @property
    def architecture(self) -> str:
        """The name by which servers find the model's code."""
        if self.vision:
            return self.vision.architecture
        return type(self.config).__name__.removesuffix("Config") + "ForCausalLM"

    def attention_options(self, layer: int) -> dict[str, Any]:
        """Keyword arguments of `Attention`."""
        return {}

    def layer(self, index: int, parts: Parts) -> Block:
        name, sizes, std = f"model.layers.{index}", self.sizes, self.config.initializer_range
        attention = Attention(f"{name}.self_attn", sizes, self.rotary, parts, std, **self.attention_options(index))
        mixers = attention, self.feed_forward(name, index, parts)
        norms = self.norm(f"{name}.input_layernorm"), self.norm(f"{name}.post_attention_layernorm")
        return Layer(sizes.hidden, list(zip(norms, mixers, strict=True)), self.multipliers().branch)

    def feed_forward(self, name: str, layer: int, parts: Parts) -> Mixer:
        config, bias = self.config, getattr(self.config, "mlp_bias", False)
        return MLP(
            f"{name}.mlp", config.hidden_size, config.intermediate_size, parts, config.initializer_range, bias=bias
        )

    def moe(
        self, router: str, experts: str, parts: Parts, names: Projections = GATED, shared: MLP | None = None
    ) -> MoE:
        """From the router's and the experts' names. An expert's number stands for `{}`, unless they are stacked."""
        sizes, std = self.sizes, self.config.initializer_range
        own = MLP(experts, sizes.hidden, sizes.expert_width, parts, std, names=names, experts=sizes.experts)
        return MoE(Router(router, sizes.hidden, cast(Routing, self.routing()), parts, std), own, parts, shared)

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.sizes.hidden, self.config.rms_norm_eps)

    def blocks(self, parts: Parts) -> list[Block]:
        """The whole language model, declared without memory."""
        shape = self.sizes.vocabulary, self.sizes.hidden, parts, self.config.initializer_range
        table = vocabulary_weight(self.embedding_name, *shape)
        head = table if self.config.tie_word_embeddings else vocabulary_weight(self.head_name, *shape)
        multipliers = self.multipliers()
        blocks = [
            Embedding(table, parts, self.padding(), multipliers.embedding),
            *([Merge(self.sizes.hidden, parts)] if self.vision else []),
            *(self.layer(index, parts) for index in range(self.sizes.layers)),
            Head(self.norm(self.final_norm_name), head, parts, multipliers.logits),
        ]
        for weight in dict.fromkeys(weight for block in blocks for weight in block.weights()):
            if parts.lora or "language" in parts.frozen:
                weight.requires_grad_(".lora_" in weight.boxes[0].name)
            if self.vision:
                weight.boxes = tuple(replace(box, name=self.stored_name(box.name)) for box in weight.boxes)
        if self.quantization:
            add_rounding(self, blocks, self.quantization)
        return blocks

    def served(self, matrix: Box) -> dict[str, Box]:
        """The modules that a whole matrix is stored as once it is quantized, in the order of their rows."""
        return {matrix.name.removesuffix(".weight"): matrix}

    @cached_property
    def quantized_matrices(self) -> dict[str, Box]:
        linears = (part for part in self._parts if isinstance(part, Linear) and part.rounding is not None)
        return {module: box for linear in linears for module, box in matrices_of(self, linear).items()}

    @property
    def rounded_caches(self) -> list[str]:
        return [part.name for part in self._parts if isinstance(part, CacheRounding)]

    @cached_property
    def _parts(self) -> list[torch.nn.Module]:
        return [part for block in self.blocks(Parts()) for part in block.modules()]

    def beyond_peft(self, adapted: list[str]) -> list[str]:
        """The adapter's tensors that PEFT would drop or refuse. It takes an expert's last matrix, or all three."""
        of_experts = [name for name in adapted if ".experts." in name]
        kinds = {name.split(".")[-3] for name in of_experts}
        if self.vision:
            return adapted
        return [] if len(kinds) == 3 or kinds <= {"down_proj", "w2"} else of_experts

    def stored_name(self, name: str) -> str:
        return self.vision.language_name(name) if self.vision else name

    def every_weight(self) -> list[Weight]:
        """Of one process, the encoder's included."""
        blocks = [*self.blocks(Parts()), *(self.vision.blocks(Parts()) if self.vision else ())]
        return [weight for block in blocks for weight in block.weights()]

    def check(self) -> None:
        config, fields = self.config, self.config.to_dict()
        for field, neutral in NEUTRAL.items():
            if field not in self.computes and fields.get(field) not in (None, *neutral):
                if self.expert_width and field.endswith("_experts"):
                    self.refuse(field, "this family counts them in num_local_experts")
                self.refuse(field, f"set it to {neutral[0]!r}" if neutral else "set it to null")
        self.require_positive(*SIZES, *(field for field in OPTIONAL_SIZES if fields.get(field) is not None))
        if routing := self.routing():
            self.require_positive(str(self.expert_width), "num_experts_per_tok")
            if routing.chosen > routing.experts:
                self.refuse("num_experts_per_tok", f"there are {routing.experts} experts")
        if set(fields.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
            self.refuse("layer_types", "a layer has full_attention or sliding_attention")
        if not all(name.endswith("ForCausalLM") for name in config.architectures or ()):
            self.refuse("architectures", "only causal language models are trained")

    def require_positive(self, *fields: str, whole: bool = True) -> None:
        for field in fields:
            if not isinstance(value := getattr(self.config, field), int if whole else int | float) or value <= 0:
                self.refuse(field, f"it must be a positive {'integer' if whole else 'number'}")

    def refuse(self, field: str, cure: str) -> NoReturn:
        value = getattr(self.config, field, None)
        raise InputError(f"model.config.{field} = {value!r} is not computed for {self.config.model_type}: {cure}.")

    def window(self, layer: int) -> int | None:
        """For families that list each layer's kind of attention."""
        if self.config.layer_types[layer] != "sliding_attention":
            return None
        return self.config.sliding_window or self.refuse("layer_types", "set use_sliding_window and sliding_window too")

    def positions(self) -> Rotary:
        config = self.config
        if config.rope_parameters["rope_type"] not in ROPE_TYPES:
            self.refuse("rope_parameters", f"the rope_type in it, or in rope_scaling, must be one of {[*ROPE_TYPES]}")
        if config.rope_parameters.get("partial_rotary_factor") not in (None, 1):
            self.refuse("rope_parameters", "its partial_rotary_factor must be 1")
        for name, value in config.rope_parameters.items():
            if name in ("rope_theta", "factor") and not (isinstance(value, int | float) and value > 0):
                self.refuse("rope_parameters", f"its {name} must be a positive number")
        rope, head_dim = config.rope_parameters, self.sizes.head_dim
        if rope["rope_type"] == "default":
            return Rotary(1 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim))
        return Rotary(*ROPE_INIT_FUNCTIONS[rope["rope_type"]](config))
