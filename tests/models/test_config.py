"""A config is computed as it stands, or refused by the field's name, and an override changes only what it names."""

import json

import pytest

from archspan import InputError
from archspan.models.config import decoder_of, overridden
from archspan.nn.block import Parts
from tests.small import LLAMA, QWEN3

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
WINDOWED = QWEN3 | {"num_hidden_layers": 2, "use_sliding_window": True, "sliding_window": 8}


def computed(fields, **overrides):
    decoder = decoder_of(json.loads(json.dumps(overridden(fields, overrides))))
    layers = decoder.blocks(Parts())[1:-1]
    return decoder.config.rope_parameters, [layer.pairs[0][1].window for layer in layers]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        (LLAMA | {"hidden_act": "gelu"}, "hidden_act"),
        (LLAMA | {"attention_dropout": 0.1}, "attention_dropout"),
        (LLAMA | {"sliding_window": 8}, "sliding_window"),
        (LLAMA | {"rope_interleaved": True}, "rope_interleaved"),
        (LLAMA | {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA | {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_scaling"),
        (LLAMA | {"rope_theta": 0}, "rope_theta"),
        (LLAMA | {"rope_theta": "big"}, "rope_theta"),
        (LLAMA | {"head_dim": -2}, "head_dim"),
        (LLAMA | {"num_key_value_heads": 4}, "num_key_value_heads"),
        (LLAMA | {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        (LLAMA | {"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        (LLAMA | {"model_type": "gemma2"}, "model_type"),
        (QWEN3 | {"mlp_bias": True}, "mlp_bias"),
        (QWEN3 | {"layer_types": ["sliding_attention"] * 5}, "layer_types"),
        (QWEN3 | {"model_type": "mistral", "attention_bias": True}, "attention_bias"),
        (QWEN3 | {"model_type": "mistral", "sliding_window": -1}, "sliding_window"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_computed_is_refused_by_its_name(fields, name):
    with pytest.raises(InputError, match=name):
        computed(fields)


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ({"hiden_size": 8}, "hiden_size.*hidden_size"),
        ({"sliding_window": 4}, "applies to no layer"),
        ({"rope_parameters": {"theta": 1e6}}, "theta.*rope_theta"),
        ({"rope_scaling": {"factor": 4.0}}, "factor is not a field of the rope_type 'default'"),
        ({"rope_parameters": "yarn"}, "must be a table"),
    ],
)
def test_an_override_that_would_be_ignored_is_refused(overrides, name):
    with pytest.raises(InputError, match=name):
        computed(QWEN3, **overrides)


@pytest.mark.parametrize(
    "fields",
    [
        WINDOWED | {"layer_types": ["sliding_attention"] * 2},
        WINDOWED | {"layer_types": ["full_attention"] * 2, "max_window_layers": 0},
        LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_theta": 1e4},
        LLAMA | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "rope_scaling": LLAMA3},
    ],
)
def test_an_unrelated_override_changes_nothing(fields):
    assert computed(fields, eos_token_id=1) == computed(fields)


@pytest.mark.parametrize(
    "style", [{"rope_theta": 5e5, "rope_scaling": LLAMA3}, {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}}]
)
def test_rope_is_overridden_under_either_generation_of_names(style):
    fields = LLAMA | style
    assert computed(fields, rope_theta=1e6)[0] == LLAMA3 | {"rope_theta": 1e6}
    assert computed(fields, rope_parameters={"factor": 2.0})[0] == LLAMA3 | {"rope_theta": 5e5, "factor": 2.0}
    assert computed(fields, rope_scaling="null")[0] == {"rope_type": "default", "rope_theta": 5e5}
    yarn = computed(fields, rope_scaling={"type": "yarn", "factor": 4.0})[0]
    assert (yarn["rope_type"], yarn["rope_theta"], "low_freq_factor" in yarn) == ("yarn", 5e5, False)


def test_windows_follow_the_overrides():
    fields = WINDOWED | {"layer_types": ["full_attention", "sliding_attention"]}
    assert computed(fields, num_hidden_layers=1)[1] == [None]
    assert computed(fields, num_hidden_layers=3, sliding_window=4)[1] == [None, 4, 4]
    assert computed(fields, max_window_layers=0)[1] == [8, 8]
    assert computed(LLAMA | {"sliding_window": 8}, sliding_window="null")[1] == [None] * 6


@pytest.mark.parametrize(
    "stored", [{"hybrid_override_pattern": "ME*-"}, {"layers_block_type": ["mamba", "moe", "attention", "mlp"]}]
)
def test_a_hybrid_is_cut_to_its_first_layers(stored):
    fields = {"model_type": "nemotron_h", "num_hidden_layers": 4} | stored
    assert decoder_of(overridden(fields, {"num_hidden_layers": 3})).pattern == "ME*"
    assert decoder_of(overridden({}, fields | {"num_hidden_layers": 2})).pattern == "ME"
    assert decoder_of(overridden(fields, {"hybrid_override_pattern": "MM*-E"})).sizes.layers == 5
    with pytest.raises(InputError, match="lists 4 layers"):
        overridden(fields, {"num_hidden_layers": 5})
    with pytest.raises(InputError, match="M for Mamba"):
        overridden(fields, {"hybrid_override_pattern": "MA"})


@pytest.mark.parametrize(
    ("kind", "names"),
    [("qwen3_moe", ("num_experts", "num_local_experts")), ("nemotron_h", ("n_routed_experts", "num_local_experts"))],
)
def test_an_override_by_either_name_of_a_field_wins(kind, names):
    for stored, given in (names, names[::-1]):
        once = overridden({"model_type": kind, stored: 8}, {given: 16})
        assert decoder_of(once).sizes.experts == 16
        assert decoder_of(overridden(once, {stored: 32})).sizes.experts == 32


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        ("nemotron_h", "tie_word_embeddings", True),
        ("nemotron_h", "n_shared_experts", 0),
        ("nemotron_h", "time_step_min", 0.0),
        ("nemotron_h", "rope_theta", 5),
        ("granitemoe", "logits_scaling", 0),
        ("granitemoe", "num_experts", 16),
        ("mixtral", "router_jitter_noise", 0.1),
        ("mixtral", "num_experts_per_tok", 9),
    ],
)
def test_a_field_of_experts_or_scans_that_is_not_computed_is_refused(kind, field, value):
    with pytest.raises(InputError, match=field.removesuffix("theta")):
        decoder_of(overridden({"model_type": kind}, {field: value}))
