"""A config.json and the user's overrides to a family's decoder.

The fields stay as the model's authors wrote them, so that an export loads wherever the original did.
"""

import copy
import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING

from archspan.errors import InputError
from archspan.models import FAMILIES, Decoder
from archspan.models.decoder import NEUTRAL

Fields = dict[str, Any]

OLDER_NAMES = {"rope_theta", "rope_scaling", "torch_dtype"}


def read_fields(path: Path) -> Fields:
    try:
        fields = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"model.path: {path} is not a readable config.json: {error}") from None
    if not isinstance(fields, dict):
        raise InputError(f"model.path: {path} is not a model's config.json.")
    return fields


def overridden(fields: Fields, overrides: Mapping[str, Any]) -> Fields:
    if not overrides:
        return fields
    if overrides.get("model_type", fields.get("model_type")) != fields.get("model_type", overrides.get("model_type")):
        raise InputError(
            f"model.config.model_type = {overrides['model_type']!r}, but model.path is a {fields['model_type']!r}. "
            "To use that model as it is, unset the overrides with `model.config=`."
        )
    known = {*_config_class({**fields, **overrides})().to_dict(), *fields, *NEUTRAL, *OLDER_NAMES, "head_dim"}
    for name in overrides.keys() - known:
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise InputError(f"model.config.{name} is not a field of this model's config. The nearest one is {nearest}.")

    merged = {**fields, **overrides}
    for name, value in overrides.items():
        if isinstance(value, dict) and isinstance(fields.get(name), dict):
            merged[name] = {**fields[name], **value}
    if "rope_parameters" in merged:  # transformers would let it hide the older fields, whichever the user set
        merged.pop("rope_theta", None), merged.pop("rope_scaling", None)
        merged["rope_parameters"] = {**_rope(fields), **_rope(overrides)}
    if "torch_dtype" in overrides or "dtype" in overrides:
        merged = with_dtype(merged, overrides.get("dtype") or overrides["torch_dtype"])
    if merged.get("layer_types") and "layer_types" not in overrides:
        if {"use_sliding_window", "max_window_layers"} & overrides.keys() or len(set(merged["layer_types"])) == 1:
            del merged["layer_types"]  # it follows from the other fields
        else:
            merged["layer_types"] = merged["layer_types"][: merged["num_hidden_layers"]]
    return merged


def with_dtype(fields: Fields, dtype: str) -> Fields:
    return fields | dict.fromkeys([name for name in ("dtype", "torch_dtype") if name in fields] or ["dtype"], dtype)


def decoder_of(fields: Fields) -> Decoder:
    config_class = _config_class(fields)
    try:
        config = config_class.from_dict(copy.deepcopy(fields))
    except Exception as error:  # transformers' validation has no common base class
        raise InputError(f"model.config: transformers refuses this config: {' '.join(str(error).split())}") from None
    return FAMILIES.parts[fields["model_type"]](config)


def _config_class(fields: Fields) -> Any:
    if "model_type" not in fields:
        raise InputError("model.path is not set to a model. Name one, or describe one with model.config.model_type.")
    FAMILIES.find(fields["model_type"], "model.config.model_type")
    return CONFIG_MAPPING[fields["model_type"]]


def _rope(fields: Mapping[str, Any]) -> Fields:
    rope = {**(fields.get("rope_parameters") or {}), **(fields.get("rope_scaling") or {})}
    if "type" in rope:
        rope["rope_type"] = rope.pop("type")
    return rope | ({"rope_theta": fields["rope_theta"]} if "rope_theta" in fields else {})
