"""Nemotron-H: each layer is one of Mamba-2, attention without positions, an MLP without a gate, or experts."""

from dataclasses import replace

import torch

from archspan.config.rules import MambaSizes, Sizes
from archspan.models.decoder import FAMILIES, Decoder
from archspan.nn.attention import Attention, Rotary
from archspan.nn.block import Block, Parts
from archspan.nn.layer import Layer, Mixer
from archspan.nn.mamba import Mamba, Steps
from archspan.nn.mlp import MLP, UNGATED
from archspan.nn.norm import RMSNorm
from archspan.nn.router import Routing

BALANCE_LOSS = 1e-4  # the config has none; Nemotron 3 Nano was trained with this
MAMBA_SIZES = ("mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel")
ONLY = {
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "moe_latent_size": None,
    "num_nextn_predict_layers": 0,
    "n_shared_experts": 1,
    "mamba_proj_bias": False,
    "residual_in_fp32": False,
    "tie_word_embeddings": False,  # transformers never ties this family
}


@FAMILIES.register("nemotron_h")
class NemotronH(Decoder):
    computes = ("mlp_bias", "num_local_experts")
    embedding_name, final_norm_name = "backbone.embeddings", "backbone.norm_f"
    expert_width = "moe_intermediate_size"

    @property
    def pattern(self) -> str:
        """M is Mamba, * attention, - an MLP and E experts."""
        return self.config.hybrid_override_pattern

    def measured(self) -> Sizes:
        config, pattern = self.config, self.pattern
        widths = {"-": "intermediate_size", "E": "moe_shared_expert_intermediate_size"}
        mlps = {field: getattr(config, field) for kind, field in widths.items() if kind in pattern}
        mamba = MambaSizes(*(getattr(config, field) for field in MAMBA_SIZES)) if "M" in pattern else None
        return replace(super().measured(), mlps=mlps, mamba=mamba)

    def routing(self) -> Routing | None:
        config = self.config
        if "E" not in self.pattern:
            return None
        return Routing(
            config.n_routed_experts, config.num_experts_per_tok, BALANCE_LOSS, self.pattern.count("E"),
            config.norm_topk_prob, config.routed_scaling_factor, True, config.n_group, config.topk_group,
        )  # fmt: skip

    def layer(self, index: int, parts: Parts) -> Block:
        name = f"backbone.layers.{index}"
        return Layer(self.sizes.hidden, [(self.norm(f"{name}.norm"), self.mixer(f"{name}.mixer", index, parts))])

    def mixer(self, name: str, layer: int, parts: Parts) -> Mixer:
        config, sizes, std = self.config, self.sizes, self.config.initializer_range

        def mlp(name: str, inner: int) -> MLP:
            return MLP(name, sizes.hidden, inner, parts, std, names=UNGATED, bias=config.mlp_bias)

        if self.pattern[layer] == "M" and sizes.mamba:
            steps = Steps((config.time_step_min, config.time_step_max), config.time_step_floor, config.time_step_limit)
            inner = sizes.mamba.heads * sizes.mamba.head_dim
            out_std = (3 * inner * sizes.layers) ** -0.5 if config.rescale_prenorm_residual else std
            options = {"eps": config.layer_norm_epsilon, "bias": config.use_bias, "conv_bias": config.use_conv_bias}
            return Mamba(name, sizes.hidden, sizes.mamba, steps, parts, std, out_std, **options)
        if self.pattern[layer] == "E":
            shared = mlp(f"{name}.shared_experts", config.moe_shared_expert_intermediate_size)
            return self.moe(f"{name}.gate", f"{name}.experts.{{}}", parts, UNGATED, shared)
        if self.pattern[layer] == "*":
            return Attention(name, sizes, self.rotary, parts, std)
        return mlp(name, config.intermediate_size)

    def norm(self, name: str) -> RMSNorm:
        return RMSNorm(name, self.sizes.hidden, self.config.layer_norm_epsilon)

    def check(self) -> None:
        super().check()
        self.require_positive(*MAMBA_SIZES, "moe_shared_expert_intermediate_size", "n_group", "topk_group")
        self.require_positive("time_step_min", "time_step_max", whole=False)
        config = self.config
        for field, value in ONLY.items():
            if getattr(config, field, value) != value:
                self.refuse(field, f"set it to {value!r}" if value is not None else "set it to null")
        if config.mamba_num_heads % config.n_groups:
            self.refuse("n_groups", f"it must divide mamba_num_heads = {config.mamba_num_heads}")
        in_a_group, rest = divmod(config.n_routed_experts, config.n_group)
        if "E" in self.pattern and (rest or in_a_group < 2):
            self.refuse("n_group", f"it must share out {config.n_routed_experts} experts, at least two to a group")
        if "E" in self.pattern and not config.num_experts_per_tok / in_a_group <= config.topk_group <= config.n_group:
            self.refuse("topk_group", "it must be at most n_group, and hold num_experts_per_tok experts")

    def beyond_peft(self, adapted: list[str]) -> list[str]:
        return super().beyond_peft(adapted) or [name for name in adapted if ".experts." in name or ".out_proj." in name]

    def padding(self) -> None:
        return None

    def positions(self) -> Rotary:
        return Rotary(torch.zeros(self.sizes.head_dim // 2))
