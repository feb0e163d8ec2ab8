"""A config.json and the user's overrides to a family's decoder.

The fields stay as the model's authors wrote them, so that an export loads wherever the original did.
"""

import difflib
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from archspan.errors import InputError
from archspan.models import FAMILIES, Decoder
from archspan.models.decoder import NEUTRAL, ROPE_TYPES
from archspan.models.eagle3 import ARCHITECTURE, Draft
from archspan.models.vision import VISION_FAMILIES
from archspan.quant.description import FIELD, described

Fields = dict[str, Any]

ROPE_FIELDS = {"rope_parameters", "rope_scaling", "rope_theta"}
PATTERNS = ("hybrid_override_pattern", "layers_block_type")  # of a hybrid's layers; an older and a newer name
DTYPE_FIELDS = ("dtype", "torch_dtype")
NOT_MODELS = {  # by a file that such a folder has, where it has no config.json
    "adapter_config.json": "a PEFT adapter. Name the run that trained it, or the model with the adapter merged in.",
    **dict.fromkeys(
        ("latest_checkpointed_iteration.txt", "run_config.yaml"),
        "a checkpoint of Megatron's. Export it to a Hugging Face folder first; see docs/migrating.md.",
    ),
}


def read_fields(path: Path, key: str = "model.path") -> Fields:
    for mark, what in () if path.exists() else NOT_MODELS.items():
        if (path.parent / mark).exists():
            raise InputError(f"{key}: {path.parent} is {what}")
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{key}: {path} is not a readable config.json: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"{key}: {path} is not a model's config.json.")
    return fields


def overridden(fields: Fields, overrides: Mapping[str, Any]) -> Fields:
    """A field that follows from others is rewritten only if an override touches those. "null" stands for null."""
    if not overrides:
        return fields
    overrides = {name: None if value == "null" else value for name, value in overrides.items()}
    if overrides.get("model_type", fields.get("model_type")) != fields.get("model_type", overrides.get("model_type")):
        raise InputError(
            f"model.config.model_type = {overrides['model_type']!r}, but model.path is a {fields['model_type']!r}. "
            "To use that model as it is, unset the overrides with `model.config=`."
        )
    merged = fields | overrides
    if merged.get("model_type") in VISION_FAMILIES.parts:
        return _with_halves(fields, overrides)
    for names in map(set, _config_class(merged).attribute_map.items()):  # two names of one field
        for given in names & overrides.keys() - {*PATTERNS, "layer_types"}:
            merged |= dict.fromkeys(names & merged.keys(), overrides[given])
    known = {*_config_class(merged)().to_dict(), *fields, *NEUTRAL, *ROPE_FIELDS, *DTYPE_FIELDS, "head_dim"}
    known |= {*_config_class(merged).attribute_map, *((*PATTERNS, "num_hidden_layers") if known & {*PATTERNS} else ())}
    _require_known(overrides, known, "model.config", "this model's config")

    if ROPE_FIELDS & overrides.keys():
        rope, rest = _rope(fields | {"model_type": merged["model_type"]}, overrides), _without(merged, ROPE_FIELDS)
        older = {"rope_theta": rope["rope_theta"], "rope_scaling": _without(rope, {"rope_theta"})}
        older["rope_scaling"] = None if rope["rope_type"] == "default" else older["rope_scaling"]
        merged = rest | ({"rope_parameters": rope} if "rope_parameters" in merged else older)
    for name in (name for name in DTYPE_FIELDS if name in overrides):
        merged = with_dtype(merged, overrides[name])
    if (kinds := fields.get("layer_types")) and "layer_types" not in overrides:
        if {"use_sliding_window", "max_window_layers"} & overrides.keys():
            del merged["layer_types"]
        elif isinstance(layers := overrides.get("num_hidden_layers"), int):
            merged["layer_types"] = (kinds + kinds[-1:] * layers)[:layers]
    if merged.keys() & PATTERNS and overrides.keys() & {*PATTERNS, "num_hidden_layers"}:
        merged = _with_pattern(merged, overrides)
    if overrides.get("sliding_window") and set(getattr(_parsed(merged), "layer_types", None) or ()) == {
        "full_attention"
    }:
        raise InputError(
            "model.config.sliding_window applies to no layer. Set use_sliding_window and max_window_layers too."
        )
    return merged


def with_dtype(fields: Fields, dtype: str) -> Fields:
    return fields | dict.fromkeys([name for name in DTYPE_FIELDS if name in fields] or ["dtype"], dtype)


def decoder_of(fields: Fields) -> Decoder:
    decoder = _unquantized_decoder(_without(fields, {FIELD}))
    if fields.get(FIELD) is not None:
        decoder.quantization = described(fields[FIELD])
        decoder.sizes = replace(decoder.sizes, scale_group=decoder.quantization.scheme.columns)
    return decoder


def _unquantized_decoder(fields: Fields) -> Decoder:
    config = _parsed(fields)
    if fields["model_type"] not in VISION_FAMILIES.parts:
        return (Draft if config.architectures == [ARCHITECTURE] else FAMILIES.parts[fields["model_type"]])(config)
    text, vision = config.text_config, VISION_FAMILIES.parts[fields["model_type"]](config)
    text.tie_word_embeddings, text.dtype = config.tie_word_embeddings, config.dtype or text.dtype
    if not 0 <= config.image_token_id < text.vocab_size:
        vision.refuse("image_token_id", config.image_token_id, f"the vocabulary has {text.vocab_size} tokens")
    return FAMILIES.find(text.model_type, "model.config.text_config.model_type")(text, vision)


def _parsed(fields: Fields) -> Any:
    config_class = _config_class(fields)
    try:
        return config_class.from_dict(json.loads(json.dumps(fields), object_hook=_special_float))
    except Exception as error:  # transformers' validation has no common base class
        raise InputError(f"model.config: transformers refuses this config: {' '.join(str(error).split())}") from None


def _special_float(table: Fields) -> Any:
    """transformers writes infinity as a table, since JSON has none."""
    return float(table["__float__"]) if table.keys() == {"__float__"} else table


def _config_class(fields: Fields) -> Any:
    if "model_type" not in fields:
        raise InputError("model.path is not set to a model. Name one, or describe one with model.config.model_type.")
    if fields["model_type"] not in VISION_FAMILIES.parts:
        FAMILIES.find(fields["model_type"], "model.config.model_type")
    return CONFIG_MAPPING[fields["model_type"]]


def _with_halves(fields: Fields, overrides: Fields) -> Fields:
    """A vision-language model's config has a table for each half, and an override changes only what it names there."""
    merged = fields | overrides
    usual = _config_class(merged)().to_dict()
    _require_known(overrides, {*usual, *fields, *DTYPE_FIELDS, "image_token_id"}, "model.config", "this model's config")
    for half in overrides.keys() & {"text_config", "vision_config"}:
        if not isinstance(given := overrides[half], dict):
            raise InputError(f"model.config.{half} = {given!r} must be a table.")
        own = fields.get(half) or {"model_type": given.get("model_type", usual[half]["model_type"])}
        if half == "text_config":
            merged[half] = overridden({"model_type": "llama"} | own, given)
        else:
            _require_known(
                given, {*usual[half], *own, "vision_use_head"}, f"model.config.{half}", "the encoder's config"
            )
            merged[half] = own | given
    for name in {"image_token_id", "image_token_index"} & overrides.keys():
        merged |= dict.fromkeys({"image_token_id", "image_token_index"} & merged.keys(), overrides[name])
    return merged


def _with_pattern(merged: Fields, overrides: Mapping[str, Any]) -> Fields:
    """A hybrid's pattern says how many layers it has, so `num_hidden_layers` takes the first few of them."""
    name = max(PATTERNS, key=lambda name: (name in overrides, name in merged))
    pattern = merged[name]
    if not isinstance(pattern, list) and not (isinstance(pattern, str) and set(pattern) <= set("M*-E")):
        raise InputError(
            f"model.config.{name} = {pattern!r} must have M for Mamba, * for attention, - for an MLP or E."
        )
    if (layers := overrides.get("num_hidden_layers", len(pattern))) not in range(1, len(pattern) + 1):
        raise InputError(f"model.config.num_hidden_layers = {layers!r}, but {name} lists {len(pattern)} layers.")
    return _without(merged, {*PATTERNS}) | {name: pattern[:layers], "num_hidden_layers": layers}


def _rope(fields: Fields, overrides: Mapping[str, Any]) -> Fields:
    """The model's rotary parameters with the overrides, which may use either generation of names."""
    given: Fields = {}
    for name in ("rope_parameters", "rope_scaling"):
        table = overrides.get(name, {})
        if not isinstance(table, dict | None):
            raise InputError(
                f'model.config.{name} = {table!r} must be a table, such as {{rope_type = "yarn", factor = 4}}.'
            )
        given |= {"rope_type": "default"} if table is None else table
    if "type" in given:
        given["rope_type"] = given.pop("type")
    if "rope_theta" in overrides:
        given["rope_theta"] = overrides["rope_theta"]

    if getattr(config := _parsed(fields), "rope_parameters", None) is None:
        raise InputError(f"model.config: {fields['model_type']} has no rotary positions. Unset the rope_ fields.")
    old = _without(config.rope_parameters, {"type"})
    kind = given.get("rope_type", old["rope_type"])
    if kind in ROPE_TYPES:
        known = {"rope_type", "rope_theta", "partial_rotary_factor", *ROPE_TYPES[kind]}
        _require_known(given, known, "model.config.rope_parameters", f"the rope_type {kind!r}")
    return (old if kind == old["rope_type"] else {"rope_theta": old["rope_theta"]}) | given


def _require_known(given: Mapping[str, Any], known: set[str], key: str, owner: str) -> None:
    for name in sorted(given.keys() - known):
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise InputError(f"{key}.{name} is not a field of {owner}. The nearest one is {nearest}.")


def _without(fields: Fields, names: set[str]) -> Fields:
    return {name: value for name, value in fields.items() if name not in names}
