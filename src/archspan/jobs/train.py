"""`archspan train`: checks the job, starts its ranks, and sets each of them up for the training loop."""

import gc
import logging
import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from rich.console import Console

from archspan.checkpoint.model import StoredModel, find_checkpoint
from archspan.checkpoint.quantized import Unpacked
from archspan.checkpoint.store import PINNED
from archspan.checkpoint.tensors import Overlaid, Tensors
from archspan.config.course import Course
from archspan.config.load import updated
from archspan.config.schema import Settings
from archspan.engine.engine import Engine
from archspan.engine.placing import towers_of
from archspan.errors import InputError
from archspan.jobs.drafts import check_states, with_drafts_words, write_states
from archspan.jobs.inputs import Inputs, open_inputs, require_length, resolved_course, store_of, verified
from archspan.jobs.launch import launch
from archspan.jobs.loop import Loop
from archspan.jobs.planning import gpu_at_hand, planner_of, smaller_than_given
from archspan.jobs.progress import check_trackers, reporting
from archspan.jobs.quantize import calibrated
from archspan.jobs.run_folder import Line, RunFolder, State
from archspan.jobs.shortages import explaining_lack_of_memory
from archspan.jobs.signals import on_stop_signals
from archspan.jobs.teacher import teacher_weights
from archspan.jobs.transport import check_transport
from archspan.jobs.watch import patiently
from archspan.models.eagle3 import Draft
from archspan.parallel.world import World

log = logging.getLogger(__name__)

MANY_EPOCHS = 4
SAMPLES_TO_AN_IMAGE = 256


def train(settings: Settings) -> dict[str, Any]:
    folder = RunFolder(settings.out_folder)
    require_length(settings)
    return launch(settings, _prepared, _train_on_rank, failed=folder.fail)


@contextmanager
def _prepared(settings: Settings, ranks: int, per_node: int) -> Iterator[Inputs]:
    check_trackers(settings.log)
    _check_gpu(settings)
    folder = RunFolder(settings.out_folder)
    # Bad input leaves no new folder behind. But only what is read under the lock says where an existing run stands.
    inputs = None if folder.exists else _checked_inputs(settings, ranks, per_node)
    with folder.claimed():
        if inputs is None or folder.exists:
            inputs = _checked_inputs(settings, ranks, per_node)
        if not inputs.resumed:
            folder.require_nothing_lost()
        store_of(settings).clean()
        _pin(inputs.model if settings.saves_in_part else None)
        _pin(inputs.teacher)
        try:
            yield inputs
        except BaseException as error:
            folder.fail(error)
            raise


def _checked_inputs(settings: Settings, ranks: int, per_node: int) -> Inputs:
    inputs = open_inputs(settings, ranks, per_node)
    _warn_of_repeats(resolved_course(inputs))
    longest = inputs.model.decoder.config.max_position_embeddings
    if settings.data.seq_len > longest:
        log.warning("data.seq_len is above the model's max_position_embeddings of %d, which servers go by.", longest)
    if inputs.model.decoder.vision:
        _check_images(inputs)
    if inputs.unquantized and inputs.model.origin.path is None:
        log.warning("[quantize] fixes its scales before the first step, which suits trained weights, not random ones.")
    inputs.base()  # one download, before the ranks need it
    teacher_weights(inputs.teacher, "teacher.path")
    if settings.teacher.states:
        check_states(inputs, resolved_course(inputs))
    return inputs


def _pin(model: StoredModel | None) -> None:
    """A resume reads it again, so the run that it is from must not prune it."""
    if model and model.origin.path and (base := find_checkpoint(model.origin.path, "model.path")):
        try:
            (base.folder / PINNED).touch()
        except OSError as error:
            log.warning("Keep %s, which this run needs. It cannot be pinned: %s.", base.folder, error.strerror)


def _train_on_rank(settings: Settings, world: World, console: Console, inputs: Inputs | None) -> dict[str, Any]:
    folder = RunFolder(settings.out_folder)
    with folder.logging_to_file(world.rank, world.size):
        with patiently(world):
            if settings.layout.auto:  # the first rank chooses for all
                inputs = inputs or (None if world.rank else open_inputs(settings, world.size, world.per_node))
                settings = world.hosts.share(inputs.settings if inputs else settings)[0]
            inputs = verified(inputs or open_inputs(settings, world.size, world.per_node), world.hosts)
            base, teacher = inputs.base(world.hosts), teacher_weights(inputs.teacher, "teacher.path", world.hosts)
            if teacher and isinstance(inputs.model.decoder, Draft):
                base, teacher = with_drafts_words(inputs, base, teacher)
            world.hosts.share(None)
        course = resolved_course(inputs)
        planner = planner_of(inputs.model, inputs.teacher, course.settings, inputs.placement, gpu_at_hand())
        choice = min(world.hosts.share(planner.as_given(world.device.type).choice))  # that of the smallest GPU
        course = replace(course, settings=updated(course.settings, {"train.micro_batch": choice.micro_batch}))
        with_copies = updated(course.settings, {"train.fp8_copies": choice.fp8_copies})

        signals: list[int] = []
        with on_stop_signals(signals.append, past_errors=world.size > 1):
            with (
                _recording(folder, inputs, course, world, console) as record,
                explaining_lack_of_memory(world, lambda: smaller_than_given(planner)),
            ):
                if teacher and settings.teacher.states:
                    write_states(inputs, course, teacher, world)
                    gc.collect()  # frees the target
                loop = Loop(_loaded_engine(inputs, base, teacher, with_copies, world), inputs, course, world)
                loop.run(record, asked_to_stop=lambda: bool(signals))
            return world.hosts.share(_end(folder, loop) if world.rank == 0 else {})[0]


@contextmanager
def _recording(
    folder: RunFolder, inputs: Inputs, course: Course, world: World, console: Console
) -> Iterator[Callable[[Line], None]]:
    """A function that takes each step's metrics. Only the first rank's keeps and shows them."""
    start, takers = inputs.progress, []
    with ExitStack() as stack:
        if world.rank == 0:
            folder.begin(inputs, course.settings, world.device)
            steps = range(start.step + 1, course.last_step(start.step, start.samples) + 1)
            takers.append(stack.enter_context(folder.metrics_after(start.step)))
            takers.append(stack.enter_context(reporting(course.settings, console, steps)))

        def record(line: Line) -> None:
            for take in takers:
                take(line)

        yield record


def _loaded_engine(
    inputs: Inputs, base: Tensors | None, teacher: Tensors | None, settings: Settings, world: World
) -> Engine:
    check_transport(world, settings.out_folder / "logs", settings.allow_tcp)
    decoder = inputs.model.decoder
    if base is not None and inputs.unquantized:
        packed = calibrated(decoder, base, inputs.data, settings, settings.out_folder / ".partial", world)
        base = Unpacked(Overlaid(packed, base), decoder)
    engine = Engine(towers_of(decoder, settings, inputs.placement, world.device, inputs.teaching), settings, world)
    engine.load(base, inputs.checkpoint, teacher)
    log.info("%s", _description(inputs, settings, world))
    log.debug("Stages: %s", engine.stages.graph)
    return engine


def _end(folder: RunFolder, loop: Loop) -> dict[str, Any]:
    step = loop.progress.step
    state: State = "finished" if step >= loop.last_step else "stopped"
    store_of(loop.settings).clean()
    folder.end(state)
    config = shlex.quote(str(folder.path / "config.toml"))
    hint = "" if state == "finished" or not loop.settings.checkpoint.save else f" `archspan train {config}` resumes it."
    log.info("The run in %s %s at step %d.%s", folder.path, state, step, hint)
    return {"out": str(folder.path), "state": state, "step": step} | folder.last_metrics


def _check_gpu(settings: Settings) -> None:
    if settings.train.precision == "fp8" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        name = torch.cuda.get_device_name()
        raise InputError(f'train.precision = "fp8", but the {name} has no FP8 matmul. Use train.precision=bf16.')


def _check_images(inputs: Inputs) -> None:
    stream = inputs.data.stream()
    if not any(stream[number].images for number in range(SAMPLES_TO_AN_IMAGE)):
        why = "data.path has no image in its first samples. Images are named in a column `image` or `images`."
        if "language" in inputs.settings.frozen:
            raise InputError(f"{why} With the language model frozen, text teaches nothing.")
        log.warning("%s", why)


def _warn_of_repeats(course: Course) -> None:
    train = course.settings.train
    if course.epoch and train.epochs is None:
        passes = (course.steps_left(0, 0) * train.global_batch - course.first_sample) / course.epoch
        if passes > MANY_EPOCHS:
            log.warning("This run passes over its %d samples %.0f times. train.epochs sets that.", course.epoch, passes)


def _description(inputs: Inputs, settings: Settings, world: World) -> str:
    model = inputs.model
    kind = "a draft" if isinstance(model.decoder, Draft) else model.fields["model_type"]
    count = sum(map(math.prod, model.random.shapes.values()))
    start = inputs.checkpoint.folder if inputs.checkpoint else model.origin.path or "random weights"
    sizes = {"dp": inputs.placement.dp} | {key: getattr(settings.layout, key) for key in ("tp", "cp", "pp", "vp")}
    layout = " x ".join(f"{key} {size}" for key, size in sizes.items() if size > 1)
    layout += f", with the experts over {settings.layout.ep} ranks" if settings.layout.ep > 1 else ""
    if own := settings.layout.vision.ranks:
        layout += f"{layout and ', '}with the encoder on {own} more rank(s)"
    if quantization := model.decoder.quantization:
        layout += f"{layout and ', '}simulating {quantization.scheme.format}"
    if inputs.teacher:
        layout += f"{layout and ', '}taught by {inputs.teacher.origin.path}"
    return (
        f"Training {kind} ({count:,} parameters) from {start}, "
        f"in {settings.train.precision} on {world.device.type}{layout and ', '}{layout}."
    )
