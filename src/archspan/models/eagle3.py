"""An EAGLE3 draft, under the config and the tensor names that vLLM and SGLang load."""

from typing import Any

from archspan.config.generate import DraftSettings
from archspan.errors import InputError
from archspan.models.decoder import Decoder
from archspan.nn.block import Block, Parts
from archspan.nn.draft import DraftHead, DraftLayer
from archspan.nn.embedding import vocabulary_weight
from archspan.parallel.weight import whole

ARCHITECTURE = "LlamaForCausalLMEagle3"
WORDS = 32000


class Draft(Decoder):
    architecture = ARCHITECTURE

    @property
    def words(self) -> int:
        return getattr(self.config, "draft_vocab_size", None) or self.sizes.vocabulary

    @property
    def is_reduced(self) -> bool:
        """Otherwise it has no `d2t`, for which vLLM would have no place."""
        return self.words < self.sizes.vocabulary

    @property
    def target_width(self) -> int:
        return getattr(self.config, "target_hidden_size", None) or self.sizes.hidden

    def taps(self, target: Decoder) -> list[int]:
        """The target's layers whose inputs it reads. The nested list counts their outputs instead."""
        nested = (getattr(self.config, "eagle_config", None) or {}).get("eagle_aux_hidden_state_layer_ids") or ()
        stated = getattr(self.config, "eagle_aux_hidden_state_layer_ids", None) or [layer + 1 for layer in nested]
        return checked_taps(stated, target)

    def blocks(self, parts: Parts) -> list[Block]:
        config, std = self.config, self.config.initializer_range
        normed_residual = getattr(config, "norm_before_residual", False)
        layer = DraftLayer(self.sizes, self.target_width, self.rotary, parts, std, config.rms_norm_eps, normed_residual)
        head = DraftHead(
            self.norm("norm"), vocabulary_weight("lm_head", self.words, self.sizes.hidden, parts, std), parts
        )
        if self.is_reduced:
            head.offsets = offsets = whole("d2t", (self.words,))
            offsets.requires_grad, offsets.adjusted = False, True
        return [layer, head]

    def check(self) -> None:
        self.config.architectures = None
        super().check()
        if self.config.num_hidden_layers != 1:
            self.refuse("num_hidden_layers", "a draft has one layer")
        for field in ("norm_output", "norm_before_fc", "fc_norm"):
            if getattr(self.config, field, False):
                self.refuse(field, "only drafts without that norm are")


def checked_taps(stated: list[int], target: Decoder) -> list[int]:
    if (count := target.sizes.layers) < 4:
        raise InputError(
            f"A draft reads three layers' inputs after the first's, and its target has only {count} layers."
        )
    taps = stated or ([2, count // 2, count - 3] if count >= 7 else [1, count // 2, count - 1])
    if len(taps) != 3 or not 0 < taps[0] < taps[1] < taps[2] < count:
        raise InputError(f"draft.layers = {taps} must be three of the target's layers from 1 to {count - 1}, in order.")
    return taps


def draft_fields(target: Decoder, settings: DraftSettings) -> dict[str, Any]:
    """The config of a new draft, whose layer is as large as one of the target's dense ones."""
    sizes, config, taps = target.sizes, target.config, checked_taps([*(settings.layers or ())], target)
    rope = dict(getattr(config, "rope_parameters", None) or {"rope_type": "default", "rope_theta": 10000.0})
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "llama",
        "dtype": str(config.dtype or "float32").removeprefix("torch."),
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.mlps.get("intermediate_size", 3 * sizes.hidden),
        "num_hidden_layers": 1,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "rms_norm_eps": target.norm("").eps,
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        "max_position_embeddings": config.max_position_embeddings,
        "bos_token_id": config.bos_token_id,
        "eos_token_id": config.eos_token_id,
        "tie_word_embeddings": False,
        "vocab_size": sizes.vocabulary,
        "draft_vocab_size": min(settings.vocab_size or WORDS, sizes.vocabulary),
        "norm_before_residual": False,
        "eagle_aux_hidden_state_layer_ids": taps,
        "eagle_config": {"use_aux_hidden_state": True, "eagle_aux_hidden_state_layer_ids": [own - 1 for own in taps]},
    }
