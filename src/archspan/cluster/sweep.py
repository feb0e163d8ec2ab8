"""A `[sweep]` table: its points, and the figure that ranks them."""

import math
from itertools import product
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationError

from archspan.config.load import Table
from archspan.config.schema import Settings
from archspan.config.section import Section
from archspan.errors import InputError

MOST_POINTS = 1000
SPEEDS = ("tflops_per_gpu", "tokens_per_s", "step_time")
METRICS = {  # by verb; the first is the default
    "train": ("loss", "val_loss", "grad_norm", "peak_memory_gib", "balance_loss", "accuracy_1", *SPEEDS),
    "eval": ("score", "kl", "recovery"),
    "generate": ("tokens_per_s", "acceptance_length", "speed_up"),
}
# The settings that change how a job runs, and not its result.
OF_SPEED = ("cluster", "ranks", "layout", "train.micro_batch", "train.recompute", "train.fp8_copies", "generate.batch")


class Span(Section):
    """Numbers for a search to choose among: whole ones, if both ends are."""

    low: int | float
    high: int | float
    log: bool = False


class Sweep(Section):
    method: Literal["grid", "optuna"] = "grid"
    trials: Annotated[PositiveInt, Field(le=MOST_POINTS)] = 20
    metric: str | None = None
    values: dict[str, Annotated[list[Any], Field(min_length=1)] | Span]

    @staticmethod
    def of(table: Table) -> "Sweep":
        """From dotted keys."""
        options = {key: table[key] for key in ("method", "trials", "metric") if key in table}
        try:
            sweep = Sweep.model_validate(options | {"values": {key: table[key] for key in table if key not in options}})
        except ValidationError as error:
            place, why = error.errors()[0]["loc"], error.errors()[0]["msg"]
            if place[0] == "values":
                raise InputError(
                    f"sweep.{place[1]} must be a list of values, or a table of low, high and log."
                ) from None
            raise InputError(f"sweep.{place[0]}: {why}.") from None
        sweep.check()
        return sweep

    def check(self) -> None:
        if not self.values or "out" in self.values:
            raise InputError("[sweep] must map settings other than `out` to lists, such as layout.tp = [1, 2].")
        for key, own in self.values.items():
            if isinstance(own, Span) and not (own.low < own.high and (own.low > 0 or not own.log)):
                raise InputError(f"sweep.{key}: low must be below high, and above 0 for log.")
            if isinstance(own, Span) and (self.method == "grid" or is_within(key, OF_SPEED)):
                raise InputError(f'sweep.{key} must be a list. A range is for sweep.method = "optuna", and no layout.')
            if self.method == "optuna" and key.partition(".")[0] in ("cluster", "ranks"):
                raise InputError(f"sweep.{key}: a search's jobs are queued before their points are chosen. Use a grid.")
        if self.method == "grid" and "trials" in self.model_fields_set:
            raise InputError('sweep.trials is for sweep.method = "optuna". A grid runs every point.')
        if (count := math.prod(len(own) for own in self.values.values() if isinstance(own, list))) > MOST_POINTS:
            raise InputError(f"[sweep] has {count:,} points, and at most {MOST_POINTS:,} are checked. List fewer.")

    def points(self, end: Literal["low", "high"] = "low") -> list[Table]:
        """Every combination of the lists, with each range at one end."""
        lists = (own if isinstance(own, list) else [getattr(own, end)] for own in self.values.values())
        points = [dict(zip(self.values, values, strict=True)) for values in product(*lists)]
        return [point for index, point in enumerate(points) if point not in points[:index]]

    def ranked_by(self, verb: str, settings: Settings) -> str | None:
        """Speed, where the points cannot differ in anything else that is worth knowing."""
        known = METRICS.get(verb, ())
        if self.metric not in (None, *known) or (self.method == "optuna" and not known):
            raise InputError(f"sweep.metric of a step that runs {verb} must be one of: {', '.join(known) or 'none'}.")
        if self.metric == "val_loss" and not settings.data.validation:
            raise InputError('sweep.metric = "val_loss" needs data.validation.')
        if self.metric or verb != "train":
            return self.metric or next(iter(known), None)
        if settings.data.path == "mock" or all(is_within(key, OF_SPEED) for key in self.values):
            return SPEEDS[0]
        return "val_loss" if settings.data.validation else "loss"


def is_within(key: str, tables: tuple[str, ...]) -> bool:
    return any(f"{key}.".startswith(f"{table}.") for table in tables)
