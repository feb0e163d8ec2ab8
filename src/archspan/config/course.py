"""A run's length and learning rate, step by step, and the defaults that depend on them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from archspan.config.load import updated
from archspan.config.schema import Settings
from archspan.errors import InputError


@dataclass(frozen=True)
class Course:
    """A length in epochs or tokens counts samples, so it stays the same when the global batch changes on the way."""

    settings: Settings
    epoch: int | None  # samples in one pass over the data
    first_sample: int = 0  # epochs count from a fork
    first_token: int = 0  # the samples before a fork may have had another length

    @property
    def last_sample(self) -> int | None:
        train = self.settings.train
        if train.tokens is not None:
            return self.first_sample + math.ceil((train.tokens - self.first_token) / self.settings.data.seq_len)
        if train.epochs is None:
            return None
        if self.epoch is None:
            raise InputError(
                "train.epochs has no meaning for endless data such as `mock`. Set train.steps or train.tokens."
            )
        return self.first_sample + max(1, round(train.epochs * self.epoch))

    def steps_left(self, step: int, samples: int) -> int:
        train, last = self.settings.train, self.last_sample
        return max(0, (train.steps or 0) - step if last is None else math.ceil((last - samples) / train.global_batch))

    def last_step(self, step: int, samples: int) -> int:
        return step + self.steps_left(step, samples)

    def batches(self, step: int, samples: int) -> Iterator[range]:
        """The sample numbers of each step after `step`. Only the last step of `epochs` can be short."""
        train = self.settings.train
        stop = samples + self.steps_left(step, samples) * train.global_batch
        numbers = range(samples, stop if train.epochs is None else min(stop, self.last_sample or 0))
        return (numbers[start : start + train.global_batch] for start in range(0, len(numbers), train.global_batch))

    def lr(self, step: int, samples: int) -> float:
        """For the step that brings the run to `step` and `samples`."""
        optimizer = self.settings.optimizer
        peak, floor, warmup = optimizer.lr or 0.0, optimizer.min_lr or 0.0, optimizer.warmup_steps or 0
        if step <= warmup:  # in steps taken, or a larger global batch would go back into it
            return peak * step / warmup
        total = self.steps_left(0, 0)
        place = step if self.last_sample is None else math.ceil(samples / self.settings.train.global_batch)
        start = max(warmup, total - (optimizer.decay_steps or 0)) if optimizer.schedule == "wsd" else warmup
        if optimizer.schedule == "constant" or place <= start:
            return peak
        left = 1 - min(1.0, (place - start) / max(1, total - start))
        return floor + (peak - floor) * (math.sin(left * math.pi / 2) ** 2 if optimizer.schedule == "cosine" else left)


def with_defaults(course: Course, pretrained: bool) -> Settings:
    settings, optimizer = course.settings, course.settings.optimizer
    steps = course.steps_left(0, 0)
    lr = optimizer.lr if optimizer.lr is not None else 2e-4 if settings.lora else 2e-5 if pretrained else 3e-4
    if optimizer.min_lr is not None and optimizer.min_lr > lr:
        raise InputError(f"optimizer.min_lr = {optimizer.min_lr} is above optimizer.lr = {lr}. Lower it, or unset it.")
    if optimizer.module_lr and not lr:
        raise InputError(
            "optimizer.module_lr follows the schedule of optimizer.lr, which is 0. Use model.freeze instead."
        )
    defaults = {
        "optimizer.lr": lr,
        "optimizer.min_lr": lr / 10,
        "optimizer.warmup_steps": min(2000, round(0.03 * steps)),
        "optimizer.decay_steps": max(1, steps // 10) if optimizer.schedule == "wsd" else None,
        "checkpoint.every_minutes": None if settings.checkpoint.every else 30,
    }
    return updated(settings, {key: value for key, value in defaults.items() if setting(settings, key) is None})


def setting(settings: Settings, key: str) -> object:
    value: object = settings
    for name in key.split("."):
        value = getattr(value, name, None)
    return value
