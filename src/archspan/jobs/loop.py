"""The training loop."""

import logging
import math
import time
from collections.abc import Callable

from archspan.checkpoint.manifest import Progress, RunState
from archspan.checkpoint.saver import Saver
from archspan.config.course import Course
from archspan.config.load import as_table
from archspan.engine.batch import Batch
from archspan.engine.engine import Engine, Totals
from archspan.errors import RunError
from archspan.jobs.inputs import Inputs
from archspan.jobs.run_folder import Line
from archspan.parallel.world import World

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self, engine: Engine, saver: Saver, inputs: Inputs, course: Course, progress: Progress, tokenizer: str | None,
        world: World,
    ) -> None:  # fmt: skip
        """`progress` is advanced in place. `tokenizer` is the name that checkpoints record."""
        self.engine, self.saver, self.inputs, self.course, self.progress = engine, saver, inputs, course, progress
        self.settings, self.tokenizer, self.world = course.settings, tokenizer, world
        self.stream = inputs.data.stream(inputs.data_state.first_sample, inputs.data_state.first_positions)
        self.last_step = progress.step + course.steps_left(progress.step, progress.samples)
        self.saved_at = time.monotonic()

    def run(self, record: Callable[[Line], None], asked_to_stop: Callable[[], bool]) -> None:
        train, every, progress = self.settings.train, self.settings.checkpoint.every, self.progress
        if progress.step >= min(self.last_step, train.stop_at or self.last_step):
            if not self.inputs.resumed:
                self.save()
            return

        skipped, clock = 0, time.perf_counter()
        for batch in self.engine.loader.batches(
            self.stream.__getitem__, self.course.batches(progress.step, progress.samples)
        ):
            progress.step += 1
            progress.samples += batch.size
            progress.tokens += batch.tokens
            progress.lr = self.course.lr(progress.step, progress.samples)
            totals = self.engine.gradient(batch, f"step {progress.step}", lambda: (asked_to_stop(), self.save_is_due()))
            start, clock = clock, time.perf_counter()
            line = self.metrics(batch, totals, clock - start)

            self.saver.before_update()
            skipped = 0 if totals.finite else skipped + 1
            if skipped:
                log.warning("Step %d has a non-finite gradient, and is skipped.", progress.step)
            else:
                progress.updates += 1
                self.engine.optimizer.step(progress.lr, totals.grad_norm, progress.updates)
                self.saver.prune()

            if self.inputs.data.validation and (
                progress.step % train.validate_every == 0 or progress.step == self.last_step
            ):
                line["val_loss"], clock = _number(self.validation_loss()), time.perf_counter()
            record(line)
            if skipped >= train.max_skipped_steps:
                raise RunError(
                    f"{skipped} steps in a row, up to step {progress.step}, had a non-finite gradient. The checkpoints "
                    "from before them are intact. Fork one with a lower optimizer.lr, or look at the data."
                )

            signalled, save_is_due = totals.flags
            ending = signalled or progress.step in (train.stop_at, self.last_step)
            if ending or (not skipped and (save_is_due or (every and progress.step % every == 0) or self.is_kept())):
                self.save()
            if ending:
                if not skipped:
                    self.saver.prune()
                return

    def validation_loss(self) -> float:
        source, train = self.inputs.data.validation, self.settings.train
        if source is None:
            return math.nan
        count = min(len(source), train.validation_samples)
        numbers = [index * len(source) // count for index in range(count)]
        steps = (numbers[start : start + train.global_batch] for start in range(0, count, train.global_batch))
        return self.engine.mean_loss(self.engine.loader.batches(source.__getitem__, steps))

    def save(self) -> None:
        if self.settings.checkpoint.save:
            self.world.doing = "saving", f"step {self.progress.step}"
            data = self.inputs.data_state.model_copy(update={"positions": self.stream.positions(self.progress.samples)})
            origin, settings = self.inputs.model.origin, as_table(self.settings)
            progress = self.progress.model_copy()
            self.saver.save(
                RunState(progress=progress, data=data, origin=origin, tokenizer=self.tokenizer, settings=settings)
            )
            self.saved_at = time.monotonic()

    def save_is_due(self) -> bool:
        return time.monotonic() - self.saved_at > 60 * (self.settings.checkpoint.every_minutes or math.inf)

    def is_kept(self) -> bool:
        every = self.settings.checkpoint.keep_every
        return every is not None and self.progress.step % every == 0

    def metrics(self, batch: Batch, totals: Totals, seconds: float) -> Line:
        progress, speed = self.progress, batch.tokens / seconds
        return {
            "step": progress.step,
            "loss": _number(totals.loss),
            "grad_norm": _number(totals.grad_norm),
            "lr": progress.lr,
            "samples": progress.samples,
            "tokens": progress.tokens,
            "step_time": seconds,
            "tokens_per_s": speed,
            "tflops_per_gpu": speed * self.engine.stages.flops(batch.span) / self.world.size / 1e12,
            "peak_memory_gib": totals.peak_bytes / 2**30,
        } | ({} if totals.finite else {"skipped": True})


def _number(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
