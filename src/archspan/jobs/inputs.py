"""All that training reads, and where a run starts from, opened and checked before any GPU is taken."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from archspan.checkpoint.manifest import Checkpoint, Damaged, DataState, Progress
from archspan.checkpoint.model import StoredModel
from archspan.checkpoint.store import STORES, FolderStore
from archspan.checkpoint.tensors import Tensors
from archspan.config.course import Course, with_defaults
from archspan.config.load import updated
from archspan.config.rules import Placement
from archspan.config.schema import LENGTH_KEYS, Settings
from archspan.data.locations import absolute_paths
from archspan.data.stream import Data
from archspan.errors import InputError
from archspan.jobs.opening import LazyTokenizer, data_for, placed, precision_of
from archspan.jobs.planning import gpu_of_a_run, planner_of, with_first_choice
from archspan.jobs.resume import check_same_course, check_same_run, check_same_teacher
from archspan.jobs.training_models import open_models
from archspan.models import Decoder
from archspan.parallel.group import Group

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Inputs:
    settings: Settings  # with absolute paths
    model: StoredModel
    data: Data
    tokenizer: LazyTokenizer
    resumed: Checkpoint | None  # the newest in `out`
    forked: Checkpoint | None  # where `out` has none
    placement: Placement
    teacher: StoredModel | None
    unquantized: StoredModel | None  # what `model` is to be calibrated from, before the first step

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The one to start from."""
        return self.resumed or self.forked

    @property
    def progress(self) -> Progress:
        return self.checkpoint.run.progress if self.checkpoint else Progress()

    @property
    def teaching(self) -> Decoder | None:
        return self.teacher.decoder if self.teacher else None

    def base(self, hosts: Group | None = None) -> Tensors | None:
        """The weights that the run began with, if they must be read."""
        if self.checkpoint is None:
            return (self.unquantized or self.model).weights(hosts)
        return self.model.weights(hosts, as_base=True) if self.settings.saves_in_part else None

    @property
    def data_state(self) -> DataState:
        """Where the stream of samples begins."""
        if self.resumed:
            return self.resumed.run.data
        first, positions = self.progress.samples, self.forked.run.data.positions if self.forked else {}
        return DataState(
            fingerprint=self.data.fingerprint, first_sample=first, first_positions=positions, positions=positions
        )


def require_length(settings: Settings) -> None:
    if all(getattr(settings.train, key) is None for key in LENGTH_KEYS):
        raise InputError("A run must state its length. Set train.steps, train.epochs or train.tokens.")


def open_inputs(settings: Settings, ranks: int | None = None, per_node: int = 1, weightless: bool = False) -> Inputs:
    """With `ranks`, the layout is checked too, and before anything slow."""
    settings = with_absolute_paths(settings)
    resumed = _newest_whole(store_of(settings))[0] if settings.out else None
    if resumed:
        check_same_run(resumed, settings)
    model, teacher, unquantized, forked = open_models(settings, resumed, weightless)
    if resumed:
        check_same_teacher(resumed, teacher)
    if settings.layout.auto and ranks:
        unchecked = placed(model, teacher, settings, ranks, per_node, check=False)
        gpu = gpu_of_a_run(settings.cluster)
        settings = with_first_choice(settings, planner_of(model, teacher, settings, unchecked, gpu))
    placement = placed(model, teacher, settings, ranks, per_node)
    data = data_for(tokenizer := LazyTokenizer(model), settings)
    return Inputs(settings, model, data, tokenizer, resumed, forked, placement, teacher, unquantized)


def verified(inputs: Inputs, hosts: Group) -> Inputs:
    """Has the ranks check the tensors to start from. A run goes back to its newest checkpoint that is whole."""
    if inputs.forked:
        inputs.forked.verify(hosts)
    if not inputs.resumed:
        return inputs
    store = store_of(inputs.settings)
    _, damage = _newest_whole(store, hosts)
    if not damage:
        return inputs
    for step, reason in damage.items() if hosts.index == 0 else ():
        log.warning("The checkpoint of step %d is damaged, and is set aside: %s", step, reason)
        store.set_aside(step)
    hosts.share(None)
    return open_inputs(inputs.settings, inputs.placement.ranks, inputs.placement.per_node)


def resolved_course(inputs: Inputs) -> Course:
    """The run's course, under settings that have every default filled in."""
    settings, data = updated(inputs.settings, {"train.precision": precision_of(inputs.settings)}), inputs.data_state
    if inputs.resumed and settings.optimizer.warmup_steps is None:  # more steps don't start a longer warm-up
        warmup = inputs.resumed.run.settings["optimizer"]["warmup_steps"]
        settings = updated(settings, {"optimizer.warmup_steps": warmup})
    course = Course(settings, inputs.data.epoch, data.first_sample, sum(data.first_positions.values()))
    course = replace(course, settings=with_defaults(course, pretrained=inputs.model.origin.path is not None))
    if inputs.resumed:
        check_same_course(inputs.resumed, course, inputs.data)
    start = inputs.progress
    if inputs.forked and start.step and not course.steps_left(start.step, start.samples):
        raise InputError(
            f"train.fork is at step {start.step}, after {start.tokens} tokens, and train.steps and train.tokens count "
            "from the first run's start. Make the run longer."
        )
    return course


def store_of(settings: Settings) -> FolderStore:
    return STORES.find(settings.checkpoint.store, "checkpoint.store")(settings.out_folder)


def with_absolute_paths(settings: Settings) -> Settings:
    """So that a run's config.toml works from any folder."""
    given = {
        "model.path": settings.model.path,
        "model.vision": settings.model.vision,
        "teacher.path": settings.teacher.path,
        "teacher.states": settings.teacher.states,
        "train.fork": settings.train.fork,
        "out": settings.out,
    }
    if settings.model.tokenizer != "bytes":
        given["model.tokenizer"] = settings.model.tokenizer
    paths = {key: Path(name).expanduser() for key, name in given.items() if name}
    # What the other keys name may be a hub id instead.
    changes = {
        key: str(path.resolve())
        for key, path in paths.items()
        if path.exists() or key in ("out", "train.fork", "teacher.states")
    }
    return updated(settings, changes).model_copy(update={"data": absolute_paths(settings.data)})


def _newest_whole(store: FolderStore, hosts: Group | None = None) -> tuple[Checkpoint | None, dict[int, str]]:
    """Also what is wrong with the newer ones. With `hosts`, which must all call this, tensors are verified too."""
    damage: dict[int, str] = {}
    for step in reversed(hosts.share(store.steps())[0] if hosts else store.steps()):
        try:
            checkpoint = Checkpoint.open(store.fetch(step))
            if hosts:
                checkpoint.verify(hosts)
            return checkpoint, damage
        except Damaged as error:
            damage[step] = error.args[0]
    if damage:
        newest = damage[max(damage)]
        raise InputError(f"out has no whole checkpoint to resume: {newest} Restore it, or choose another `out`.")
    return None, damage
