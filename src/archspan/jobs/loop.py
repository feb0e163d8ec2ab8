"""The training loop."""

import gc
import logging
import math
import time
from collections.abc import Callable

from archspan.checkpoint.manifest import RunState
from archspan.checkpoint.saver import Saver
from archspan.config.course import Course
from archspan.config.load import as_table
from archspan.data.combine import spread_over
from archspan.data.sample import Source
from archspan.engine.batch import Batch, in_steps
from archspan.engine.engine import Engine
from archspan.engine.totals import Totals
from archspan.errors import RunError
from archspan.jobs.inputs import Inputs, store_of
from archspan.jobs.run_folder import Line
from archspan.jobs.sidecars import checkpoint_files
from archspan.parallel.world import World

log = logging.getLogger(__name__)


class Loop:
    def __init__(self, engine: Engine, inputs: Inputs, course: Course, world: World) -> None:
        self.engine, self.inputs, self.course, self.world = engine, inputs, course, world
        self.settings, self.progress = course.settings, inputs.progress.model_copy()
        self.last_step = course.last_step(self.progress.step, self.progress.samples)
        self.stream = inputs.data.stream(inputs.data_state.first_sample, inputs.data_state.first_positions)
        files, self.tokenizer_name = checkpoint_files(inputs) if world.rank == 0 else ({}, None)
        self.saver = Saver(store_of(self.settings), self.settings.checkpoint, engine.state(), files, world)
        self.saved_at = time.monotonic()
        self.skipped = 0  # steps in a row
        self.waited = 0.0  # for data, by the last step

    def run(self, record: Callable[[Line], None], asked_to_stop: Callable[[], bool]) -> None:
        """Returns once the last checkpoint is complete."""
        gc.freeze()  # a full collection over torch's and transformers' objects would stall a step
        try:
            if self.progress.step < min(self.last_step, self.settings.train.stop_at or self.last_step):
                self.take_steps(record, asked_to_stop)
            elif not self.inputs.resumed:
                self.save()
        except BaseException:
            if self.world.size == 1:  # among several, the threads may wait for ranks that never come
                self.close()
            raise
        finally:
            gc.unfreeze()
        self.close()
        if self.skipped >= self.settings.train.max_skipped_steps:
            raise RunError(
                f"{self.skipped} steps in a row, up to step {self.progress.step}, had a non-finite gradient. The "
                "checkpoints from before them are intact. Fork one with a lower optimizer.lr, or look at the data."
            )

    def take_steps(self, record: Callable[[Line], None], asked_to_stop: Callable[[], bool]) -> None:
        train, progress, validation = self.settings.train, self.progress, self.inputs.data.validation
        numbers, clock = self.course.batches(progress.step, progress.samples), time.perf_counter()
        for batch in self.engine.loader.batches(self.stream.__getitem__, numbers):
            progress.step += 1
            progress.samples += batch.size
            progress.tokens += batch.tokens
            progress.lr = self.course.lr(progress.step, progress.samples)
            totals = self.engine.gradient(batch, f"step {progress.step}", lambda: (asked_to_stop(), self.time_is_up()))
            self.update(totals)
            start, clock = clock, time.perf_counter()

            line = self.metrics(batch, totals, clock - start)
            if validation and (progress.step % train.validate_every == 0 or progress.step == self.last_step):
                line["val_loss"], clock = _number(self.mean_loss(validation)), time.perf_counter()
                self.waited = self.engine.loader.waited
            record(line)

            signalled, time_is_up = totals.flags
            if self.skipped >= train.max_skipped_steps:
                return
            if signalled or progress.step in (train.stop_at, self.last_step):
                self.save()
                if totals.finite:
                    self.saver.prune()
                return
            if totals.finite and (time_is_up or self.is_a_step_to_save()):
                self.save()

    def update(self, totals: Totals) -> None:
        """Queues the update, which does nothing if the gradient is not finite, and only then waits for the passes."""
        self.saver.before_update()
        self.engine.update(self.progress.lr, totals.norm, self.progress.updates + 1)
        self.skipped = 0 if totals.finite else self.skipped + 1
        if totals.finite:
            self.progress.updates += 1
            self.saver.prune()
        else:
            log.warning("Step %d has a non-finite gradient, and is skipped.", self.progress.step)

    def mean_loss(self, source: Source) -> float:
        train = self.settings.train
        numbers = spread_over(len(source), train.validation_samples)
        steps = in_steps(numbers, train.global_batch)
        return self.engine.mean_loss(self.engine.loader.batches(source.__getitem__, steps))

    def save(self) -> None:
        if not self.settings.checkpoint.save:
            return
        self.world.doing = "saving", f"step {self.progress.step}"
        run = RunState(
            progress=self.progress.model_copy(),
            data=self.inputs.data_state.model_copy(update={"positions": self.stream.positions(self.progress.samples)}),
            origin=self.inputs.model.origin,
            teacher=self.inputs.teacher.origin if self.inputs.teacher else None,
            tokenizer=self.tokenizer_name,
            settings=as_table(self.settings),
        )
        self.saver.save(run)
        self.saved_at = time.monotonic()

    def close(self) -> None:
        self.world.doing = "finishing the last checkpoint"
        self.engine.loader.close()
        self.saver.close()

    def time_is_up(self) -> bool:
        return time.monotonic() - self.saved_at > 60 * (self.settings.checkpoint.every_minutes or math.inf)

    def is_a_step_to_save(self) -> bool:
        intervals = self.settings.checkpoint.every, self.settings.checkpoint.keep_every
        return any(every and self.progress.step % every == 0 for every in intervals)

    def metrics(self, batch: Batch, totals: Totals, seconds: float) -> Line:
        progress, speed = self.progress, batch.tokens / seconds
        before, self.waited = self.waited, self.engine.loader.waited
        return {
            "step": progress.step,
            "loss": _number(totals.loss),
            "grad_norm": _number(totals.grad_norm),
            "lr": progress.lr,
            "samples": progress.samples,
            "tokens": progress.tokens,
            "step_time": seconds,
            "data_wait": self.waited - before,
            "tokens_per_s": speed,
            "tflops_per_gpu": self.engine.stages.flops(batch) / seconds / self.world.size / 1e12,
            "peak_memory_gib": totals.peak_bytes / 2**30,
            **{name: _number(value) for name, value in totals.figures.items()},
        } | ({} if totals.finite else {"skipped": True})


def _number(value: float) -> float | None:
    """JSON has no NaN."""
    return value if math.isfinite(value) else None
