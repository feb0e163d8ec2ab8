"""`archspan train`: checks the job, starts its ranks, and sets each of them up for the training loop."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from archspan.checkpoint.manifest import Checkpoint, Damaged, Progress
from archspan.checkpoint.saver import Saver
from archspan.checkpoint.store import FolderStore
from archspan.config.course import Course
from archspan.config.load import updated
from archspan.config.schema import LENGTH_KEYS, Settings
from archspan.engine.engine import Engine, language_model
from archspan.errors import InputError, RunError
from archspan.jobs.inputs import Inputs, open_inputs, resolved_course, store_of
from archspan.jobs.launch import launch
from archspan.jobs.loop import Loop
from archspan.jobs.progress import check_trackers, reporting
from archspan.jobs.run_folder import Line, RunFolder
from archspan.jobs.sidecars import config_files, tokenizer_files
from archspan.jobs.signals import on_stop_signals
from archspan.jobs.transport import check_transport
from archspan.parallel.world import World

log = logging.getLogger(__name__)

MANY_EPOCHS = 4


def train(settings: Settings) -> dict[str, Any]:
    if settings.out is None:
        raise InputError("out is not set. Name the run's folder, such as out=runs/first.")
    if all(getattr(settings.train, key) is None for key in LENGTH_KEYS):
        raise InputError("A run must state its length. Set train.steps, train.epochs or train.tokens.")
    folder = RunFolder(Path(settings.out).expanduser())
    return launch(settings, _prepared, _train_on_rank, failed=lambda error: folder.end("failed", str(error)))


@contextmanager
def _prepared(settings: Settings, ranks: int, per_node: int) -> Iterator[Inputs]:
    check_trackers(settings.log)
    _check_gpu(settings)
    folder = RunFolder(Path(settings.out or ".").expanduser())
    with ExitStack() as stack:
        if existed := folder.exists:  # bad input leaves no new folder behind
            stack.enter_context(folder.claimed())
        inputs = open_inputs(settings, ranks, per_node)
        _warn_of_repeats(resolved_course(inputs))
        if settings.lora or not (inputs.resumed or inputs.forked):
            inputs.model.weights()
        if not existed:
            stack.enter_context(folder.claimed())
        store_of(inputs.settings).clean()
        try:
            yield inputs
        except BaseException as error:
            folder.end("failed", str(error) or type(error).__name__)
            raise


def _train_on_rank(settings: Settings, world: World, console: Console, inputs: Inputs | None) -> dict[str, Any]:
    world.patient = True
    inputs = inputs or open_inputs(settings, world.size, world.per_node)
    folder, store = RunFolder(Path(inputs.settings.out or ".")), store_of(inputs.settings)
    with folder.logging_to_file(world.rank), ExitStack() as stack:
        checkpoint = _verified(inputs, store, world)
        base = inputs.model.weights(world.hosts) if inputs.settings.lora or checkpoint is None else None
        world.hosts.share(None)
        world.patient = False

        course = resolved_course(inputs)
        precision = settings.train.precision or ("bf16" if world.device.type == "cuda" else "fp32")
        settings = updated(course.settings, {"train.precision": precision})
        course = Course(settings, course.epoch, course.first_sample)
        progress = checkpoint.run.progress.model_copy() if checkpoint else Progress()
        lines = folder.begin(settings, inputs.placement, world.device, progress.step) if world.rank == 0 else []
        stops: list[int] = []
        stack.enter_context(on_stop_signals(stops.append))

        check_transport(world, folder.path / "logs", settings.allow_tcp)
        engine = Engine(
            [language_model(inputs.model.decoder, settings, inputs.placement, world.device)], settings, world
        )
        engine.load(base, checkpoint)
        _announce(inputs, engine, settings, checkpoint, world)
        files, tokenizer = _sidecars(inputs) if world.rank == 0 else ({}, None)
        saver = Saver(store, settings.checkpoint, engine.state(), files, world)

        last = progress.step + course.steps_left(progress.step, progress.samples)
        report = stack.enter_context(reporting(settings, console, progress.step + 1, last)) if world.rank == 0 else None

        def record(line: Line) -> None:
            lines[:] = [line]
            log.debug("%s", line)
            if report:
                folder.add(line)
                report(line)

        loop = Loop(engine, saver, inputs, course, progress, tokenizer, world)
        try:
            loop.run(record, lambda: bool(stops))
        except torch.OutOfMemoryError as error:
            raise RunError(_out_of_memory(settings, world, error)) from None
        except RunError:
            saver.wait()  # every rank raises these together, so a save in flight can finish
            raise
        with closing(engine.loader), closing(saver):
            world.doing = "finishing the last checkpoint"

    state = "finished" if progress.step >= last else "stopped"
    if world.rank == 0:
        store.clean()
        folder.end(state)  # type: ignore[arg-type]
        hint = "" if state == "finished" else f" `archspan train {folder.path / 'config.toml'}` resumes it."
        log.info("The run in %s %s at step %d.%s", folder.path, state, progress.step, hint)
    return world.hosts.share({"out": str(folder.path), "state": state, "step": progress.step, **(lines or [{}])[-1]})[0]


def _verified(inputs: Inputs, store: FolderStore, world: World) -> Checkpoint | None:
    """The checkpoint to start from: the fork's, or the run's newest that is whole."""
    if inputs.forked:
        inputs.forked.verify(world.hosts)
    if not inputs.resumed:
        return inputs.forked
    damage = {}
    for step in reversed(world.hosts.share(store.steps())[0]):
        try:
            checkpoint = Checkpoint.open(store.fetch(step))
            checkpoint.verify(world.hosts)
        except Damaged as error:
            damage[step] = error
            continue
        for bad, reason in damage.items() if world.rank == 0 else ():
            log.warning("The checkpoint of step %d is damaged: %s Resuming from step %d instead.", bad, reason, step)
            store.set_aside(bad)
        return checkpoint
    raise InputError(
        f"out has no whole checkpoint to resume: {damage[max(damage)]} Restore it, or choose another `out`."
    )


def _sidecars(inputs: Inputs) -> tuple[dict[str, bytes], str | None]:
    """The files for each checkpoint, and the tokenizer's name if it is not among them: no download is made for this."""
    name = inputs.model.tokenizer
    at_hand = name is not None and name != "bytes" and (Path(name).is_dir() or inputs.tokenizer.cache_info().currsize)  # type: ignore[attr-defined]
    return config_files(inputs.model) | tokenizer_files(name if at_hand else None), None if at_hand else name


def _check_gpu(settings: Settings) -> None:
    if settings.train.precision == "fp8" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9):
        name = torch.cuda.get_device_name()
        raise InputError(f'train.precision = "fp8", but the {name} has no FP8 matmul. Use train.precision=bf16.')


def _warn_of_repeats(course: Course) -> None:
    train = course.settings.train
    if course.epoch and train.epochs is None:
        passes = (course.steps_left(0, 0) * train.global_batch - course.first_sample) / course.epoch
        if passes > MANY_EPOCHS:
            log.warning("This run passes over its %d samples %.0f times. train.epochs sets that.", course.epoch, passes)


def _announce(inputs: Inputs, engine: Engine, settings: Settings, checkpoint: Checkpoint | None, world: World) -> None:
    count = sum(torch.Size(shape).numel() for shape in inputs.model.random.shapes.values())
    sizes = {"dp": inputs.placement.dp} | {key: getattr(settings.layout, key) for key in ("tp", "cp", "pp", "vp")}
    layout = " x ".join(f"{key} {size}" for key, size in sizes.items() if size > 1)
    start = checkpoint.folder if checkpoint else inputs.model.origin.path or "random weights"
    log.info(
        "Training %s (%s parameters) from %s, in %s on %s%s.",
        inputs.model.fields["model_type"], f"{count:,}", start, settings.train.precision, world.device.type,
        layout and f", {layout}",
    )  # fmt: skip
    log.debug("Stages: %s", engine.stages.graph)


def _out_of_memory(settings: Settings, world: World, error: Exception) -> str:
    train = settings.train
    cures = {
        "train.micro_batch=1": train.micro_batch != 1,
        "train.recompute=selective": train.recompute == "none",
        "train.recompute=full": train.recompute != "full",
        "layout.shard=full": settings.layout.shard != "full" and world.size > 1,
        "optimizer.state=bf16": settings.optimizer.state == "fp32",
        "more ranks": True,
    }
    offered = ", ".join(cure for cure, helps in cures.items() if helps)
    return f"rank {world.rank} ran out of GPU memory ({'. '.join(str(error).split('. ')[1:3])}). Try {offered}."
