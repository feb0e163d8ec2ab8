"""What may change when a run carries on from a checkpoint, and the refusals for what may not."""

import math
from pathlib import Path
from typing import NoReturn

from archspan.checkpoint.manifest import Checkpoint
from archspan.checkpoint.model import (
    StoredModel,
    base_of,
    check_shapes,
    find_checkpoint,
    is_gone,
    open_model,
    settings_of,
)
from archspan.config.course import Course, setting
from archspan.config.schema import LENGTH_KEYS, Settings
from archspan.data.stream import Data
from archspan.errors import InputError
from archspan.models.config import read_fields
from archspan.quant.description import FIELD

OF_THE_TENSORS = (
    "optimizer.name",
    "lora.rank",
    "lora.scale",
    "lora.targets",
    "frozen",
    "quantize",
    "draft.vocab_size",
    "draft.layers",
)
OF_THE_RUN = (*OF_THE_TENSORS, "seed", "data.seq_len", "train.objective", "draft.unroll")
OF_THE_SCHEDULE = (
    *(f"train.{key}" for key in LENGTH_KEYS),
    *(f"optimizer.{key}" for key in ("lr", "schedule", "min_lr", "warmup_steps", "decay_steps")),
)
LR_TOLERANCE = 0.05


def check_same_run(checkpoint: Checkpoint, settings: Settings) -> None:
    """The checks that need no data."""
    before = settings_of(checkpoint)
    for key in _changed(before, settings, OF_THE_RUN):
        _refuse(checkpoint, key, before, settings)
    if before.train.fork or settings.train.fork:
        for key in _changed(before, settings, ("train.fork", "model.config")):
            _refuse(checkpoint, key, before, settings)
        if _changed(before, settings, ("model.path",)):
            _check_origin(checkpoint, _named_model(checkpoint, settings), before, settings)
    elif _must_compare(before, settings):
        model = _named_model(checkpoint, settings)
        _check_origin(checkpoint, model, before, settings)
        fields = read_fields(checkpoint.folder / "config.json")
        unstated = {"transformers_version", "_name_or_path", *([FIELD] if settings.quantize else [])}
        for name in sorted((fields.keys() | model.fields.keys()) - unstated):
            if (old := fields.get(name)) != (new := model.fields.get(name)):
                _refuse_because(checkpoint, f"model.config.{name} is {new!r}, but was {old!r}")


def check_same_teacher(checkpoint: Checkpoint, teacher: StoredModel | None) -> None:
    if (teacher and teacher.origin.fingerprint) != (checkpoint.run.teacher and checkpoint.run.teacher.fingerprint):
        before = checkpoint.run.teacher and checkpoint.run.teacher.path
        why = f"the weights in teacher.path are not those that the run began with, in {before}"
        _refuse_because(checkpoint, f"{why} (if that has moved, name its new place)")


def check_same_course(checkpoint: Checkpoint, course: Course, data: Data) -> None:
    before, settings, progress = settings_of(checkpoint), course.settings, checkpoint.run.progress
    if data.fingerprint != checkpoint.run.data.fingerprint:
        keys = (*(f"data.{key}" for key, _ in settings.data if key != "cache"), "model.tokenizer")
        for key in _changed(before, settings, keys):
            _refuse(checkpoint, key, before, settings)
        names = ", ".join(own.name for own in data.sources if own.fingerprint not in checkpoint.run.data.positions)
        which = names and f" for {names}"
        _refuse_because(checkpoint, f"the contents of data.path, or the tokenizer's, have changed{which}")

    for module in (
        sorted(before.optimizer.module_lr.keys() | settings.optimizer.module_lr.keys()) if progress.step else ()
    ):
        old, new = (side.optimizer.relative_lr(module) for side in (before, settings))
        if not math.isclose(old, new, rel_tol=LR_TOLERANCE):
            _refuse(checkpoint, "optimizer.module_lr", before, settings)
    changed = _changed(before, settings, OF_THE_SCHEDULE)
    if changed == ["optimizer.decay_steps"] and before.train.global_batch != settings.train.global_batch:
        return  # its default follows the batch
    if changed and progress.step:
        lr = course.lr(progress.step, progress.samples)
        if not math.isclose(lr, progress.lr, rel_tol=LR_TOLERANCE):
            key = next((key for key in changed if setting(settings, key) is not None), changed[0])
            why = f"the learning rate of step {progress.step} would jump from {progress.lr:.3g} to {lr:.3g}"
            _refuse_because(checkpoint, f"with {key} = {setting(settings, key)!r} {why}")


def check_fork(checkpoint: Checkpoint, settings: Settings, model: StoredModel) -> None:
    """A fork may change anything but the tensors that it takes over."""
    before = settings_of(checkpoint)
    for key in _changed(before, settings, OF_THE_TENSORS):
        raise InputError(
            f"train.fork: {_change(key, before, settings)}, so its weights and moments don't fit. "
            "To take only the weights, name that run in model.path."
        )
    other_encoder = settings.model.vision not in (None, before.model.vision)
    if other_encoder or settings.model.path not in (None, before.model.path, settings.train.fork):
        _check_origin(checkpoint, _named_model(checkpoint, settings), before, settings)
    if not settings.saves_in_part:
        stored = checkpoint.tensors("weights")
        check_shapes(stored, model.random, "train.fork")
        if lost := stored.shapes.keys() - model.random.shapes.keys():
            raise InputError(f"train.fork has a trained tensor {min(lost)}, for which model.config leaves no place.")


def _named_model(checkpoint: Checkpoint, settings: Settings) -> StoredModel:
    """Of its two halves, one that the settings still name at its old place is taken from where it has moved."""
    named, before = settings.model, settings_of(checkpoint).model
    base = base_of(checkpoint, named)
    places = {"path": base.path, "vision": base.vision and base.vision.path}
    moved = {
        key: now for key, now in places.items() if is_gone(old := getattr(named, key)) and old == getattr(before, key)
    }
    return open_model(named.model_copy(update=moved), settings.seed)


def _must_compare(before: Settings, settings: Settings) -> bool:
    """Under the same words, only local files can have changed. A run that was the start may have gone on since."""
    if _changed(before, settings, ("model.path", "model.revision", "model.init", "model.config", "model.vision")):
        return True
    path, encoder = settings.model.path, settings.model.vision
    if is_gone(encoder):
        return False
    return path is not None and Path(path).exists() and find_checkpoint(path, "model.path") is None


def _check_origin(checkpoint: Checkpoint, model: StoredModel, before: Settings, settings: Settings) -> None:
    now, then = (
        (origin.fingerprint, origin.vision and origin.vision.fingerprint)
        for origin in (model.origin, checkpoint.run.origin)
    )
    if now != then:
        for key in _changed(before, settings, ("model.path", "model.revision", "model.init", "model.vision")):
            _refuse(checkpoint, key, before, settings)
        key = "model.path" if now[0] != then[0] else "model.vision"
        _refuse_because(checkpoint, f"the weights in {key} are not those that the run began with")


def _changed(before: Settings, after: Settings, keys: tuple[str, ...]) -> list[str]:
    return [key for key in keys if setting(before, key) != setting(after, key)]


def _change(key: str, before: Settings, after: Settings) -> str:
    if key == "frozen":
        return f"model.freeze is {sorted(after.frozen)}, but was {sorted(before.frozen)}"
    if key == "quantize":
        return "[quantize] is not as it was"
    if key == "lora.scale":
        return f"lora.alpha / lora.rank is {setting(after, key)}, but was {setting(before, key)}"
    old, new = ("unset" if (value := setting(side, key)) is None else repr(value) for side in (before, after))
    return f"{key} is {new}, but was {old}"


def _refuse(checkpoint: Checkpoint, key: str, before: Settings, after: Settings) -> NoReturn:
    _refuse_because(checkpoint, _change(key, before, after))


def _refuse_because(checkpoint: Checkpoint, reason: str) -> NoReturn:
    raise InputError(
        f"Cannot continue {checkpoint.folder}: {reason}. Undo that, or choose another `out`; "
        "train.fork starts a new run from this one with other data, length or schedule."
    )
