"""The planner for a job's models on its GPUs: for `plan`, `submit`, `layout.auto` and the defaults of `train`."""

import re

import torch
from pydantic import ValidationError

from archspan.checkpoint.model import StoredModel
from archspan.config.cluster import GPUS, ClusterSettings, Gpu
from archspan.config.load import as_words, updated
from archspan.config.rules import Placement, broken_rule
from archspan.config.schema import Settings
from archspan.errors import InputError
from archspan.planning.memory import GIB
from archspan.planning.planner import Estimate, Planner

USUAL = "h100"  # whose rates stand in for those of a device that has none here


def described_gpu(cluster: ClusterSettings) -> Gpu | None:
    if cluster.gpu is None and not cluster.figures:
        return None
    known = GPUS.get((cluster.gpu or "").lower())
    try:
        return Gpu.model_validate((known.model_dump() if known else {}) | cluster.figures)
    except ValidationError as error:
        names = ", ".join(str(problem["loc"][0]) for problem in error.errors())
        raise InputError(f"cluster.figures needs a fitting value for {names}. Add that, or name cluster.gpu.") from None


def gpu_at_hand() -> Gpu:
    """With its real memory. On CPU, no choice is made by memory."""
    if not torch.cuda.is_available():
        return GPUS[USUAL].model_copy(update={"memory_gib": 1e6})
    device = torch.cuda.get_device_properties()
    name = next((word for word in re.split(r"\W+", device.name.lower()) if word in GPUS), USUAL)
    return GPUS[name].model_copy(update={"memory_gib": device.total_memory / GIB})


def gpu_of_a_run(cluster: ClusterSettings) -> Gpu:
    """As `[cluster]` describes it, but with no more memory than it really has."""
    real = gpu_at_hand()
    described = described_gpu(cluster) or real
    return described.model_copy(update={"memory_gib": min(real.memory_gib, described.memory_gib)})


def planner_of(
    model: StoredModel, teacher: StoredModel | None, settings: Settings, placement: Placement, gpu: Gpu
) -> Planner:
    if settings.train.precision == "fp8" and gpu.fp8_tflops is None:
        raise InputError('train.precision = "fp8", but the GPU has no FP8 matmul. Use train.precision=bf16.')
    train = settings.train.model_copy(update={"precision": settings.train.precision or "bf16"})
    settings = settings.model_copy(update={"train": train})
    gpu = gpu.model_copy(update={"per_node": placement.per_node})
    return Planner(model.decoder, teacher.decoder if teacher else None, settings, placement, gpu)


def first_choice(planner: Planner) -> Estimate:
    """For `layout.auto`, which leaves alone what the settings state."""
    if not (ranked := planner.ranked(pinned=True)):
        why = broken_rule(planner.placement)
        raise InputError(
            f"layout.auto finds no layout with what [layout] states: {why}. Unset that, or change the ranks."
        )
    if not ranked[0].fits:
        raise InputError(f"layout.auto: {too_large(ranked[0], planner)} {cure_for_all(planner)}")
    return ranked[0]


def with_first_choice(settings: Settings, planner: Planner) -> Settings:
    """The micro-batch is left to the ranks, like any default."""
    chosen = first_choice(planner).settings | {"train.micro_batch": settings.train.micro_batch}
    return updated(settings, {"layout": None} | chosen)


def require_room(planner: Planner) -> Estimate:
    if (estimate := planner.as_given()).fits:
        return estimate
    raise InputError(f"{too_large(estimate, planner)} {smaller_than_given(planner)}")


def smaller_than_given(planner: Planner) -> str:
    """The fastest layout that fits, and that takes a tenth less than one which has failed."""
    room = min(planner.gpu.memory_gib, 0.9 * planner.as_given().room_needed / GIB)
    best = planner.within(room).ranked(pinned=False)[0]
    return f"This would fit: {as_words(best.settings)}" if best.fits else cure_for_all(planner)


def too_large(estimate: Estimate, planner: Planner) -> str:
    return f"It needs about {estimate.room_needed / GIB:.1f} GiB a GPU, of {planner.gpu.memory_gib:.1f}."


def cure_for_all(planner: Planner) -> str:
    settings = planner.settings
    cures = ["more GPUs", *["optimizer.state=bf16"] * (settings.optimizer.state == "fp32"), "a shorter data.seq_len"]
    return f"No layout of {planner.placement.ranks} GPU(s) fits. Try {', '.join(cures)}."
