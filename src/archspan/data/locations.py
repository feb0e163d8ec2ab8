"""The paths that the settings name."""

import glob
import os
from pathlib import Path

from archspan.config.data import DataSettings
from archspan.data.files import HUB, HUB_PATH, Location
from archspan.data.sources import source_name
from archspan.errors import InputError


def training_locations(data: DataSettings) -> dict[Location, float]:
    """Each with its weight. Refuses a setting that none of the paths has a use for."""
    if not data.path:
        raise InputError("data.path is not set. Name a file, folder, glob, .bin/.idx prefix, hub data set or `mock`.")
    weights = data.path if isinstance(data.path, dict) else {data.path: 1.0}
    held_out = [data.validation] if isinstance(data.validation, str) else []
    for key, paths, applies, what in (
        ("subset", [*weights, *held_out], _has_subsets, "a whole data set on the hub"),
        ("split", weights, _has_splits, "a folder or a data set on the hub"),
        ("validation_split", held_out, _has_splits, "a folder or a hub data set in data.validation"),
        ("limit", [*weights, *held_out], "mock".__ne__, "real data"),
        ("max_tokens", [*weights, *held_out], "mock".__ne__, "real data"),
    ):
        if getattr(data, key) is not None and not any(map(applies, paths)):
            raise InputError(f"data.{key} applies only to {what}. Unset it with `data.{key}=`.")
    return {Location(path, "data.path", data.subset, data.split): weight for path, weight in weights.items()}


def only_location(data: DataSettings, verb: str) -> Location:
    location, *others = training_locations(data)
    if others:
        raise InputError(f"data.path: {verb} reads one source, not a blend. Name a file, a folder or a glob.")
    return location


def absolute_paths(data: DataSettings) -> DataSettings:
    """The same settings, fit to be read from any working directory."""
    update: dict[str, object] = {}
    if isinstance(data.path, dict):
        blend: dict[str, float] = {}
        for path, weight in data.path.items():
            blend[_absolute(path)] = blend.get(_absolute(path), 0) + weight
        update["path"] = blend
    elif data.path:
        update["path"] = _absolute(data.path)
    if isinstance(data.validation, str):
        update["validation"] = _absolute(data.validation)
    if data.cache:
        update["cache"] = str(Path(data.cache).expanduser().absolute())
    if data.image_root:
        update["image_root"] = str(Path(data.image_root).expanduser().absolute())
    if data.chat_template and os.path.exists(Path(data.chat_template).expanduser()):  # noqa: PTH110
        update["chat_template"] = _absolute(data.chat_template)
    return data.model_copy(update=update)


def _absolute(path: str) -> str:
    if path.startswith(HUB) or source_name(path):
        return path
    local = Path(path).expanduser()
    is_glob = glob.has_magic(path) and not local.exists()
    return str(Path(glob.escape(str(Path.cwd())) if is_glob else Path.cwd(), local))


def _has_subsets(path: str) -> bool:
    match = HUB_PATH.fullmatch(path)
    return not match["inner"] if match else bool(source_name(path))


def _has_splits(path: str) -> bool:
    return path.startswith(HUB) or bool(source_name(path)) or os.path.isdir(Path(path).expanduser())  # noqa: PTH112
