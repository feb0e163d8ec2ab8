"""Opens and checks all that training reads, before any GPU is taken."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from archspan.checkpoint.manifest import Checkpoint, Damaged, DataState, Progress
from archspan.checkpoint.model import StoredModel, continued_model, find_checkpoint, open_model
from archspan.checkpoint.store import STORES, FolderStore
from archspan.checkpoint.tensors import Tensors
from archspan.config.course import Course, with_defaults
from archspan.config.generate import DraftSettings
from archspan.config.load import updated
from archspan.config.nearest import check_layout
from archspan.config.rules import Placement
from archspan.config.schema import LENGTH_KEYS, ModelSettings, Precision, Settings
from archspan.data.images import Imaging
from archspan.data.locations import absolute_paths
from archspan.data.stream import Data, open_data
from archspan.data.tokenizer import load_tokenizer
from archspan.engine.objectives import OBJECTIVES
from archspan.errors import InputError
from archspan.hub import model_folder
from archspan.jobs.planning import gpu_of_a_run, planner_of, with_first_choice
from archspan.jobs.resume import check_fork, check_same_course, check_same_run, check_same_teacher
from archspan.jobs.teacher import check_draft, new_draft, open_teacher, require_no_draft
from archspan.models import Decoder
from archspan.nn.block import Parts
from archspan.parallel.group import Group

log = logging.getLogger(__name__)


@dataclass
class LazyTokenizer:
    """Mock and indexed data never ask for it, and so need no download."""

    model: StoredModel
    loaded: PreTrainedTokenizerBase | None = None

    def __call__(self) -> PreTrainedTokenizerBase:
        if self.loaded is None:
            self.loaded = tokenizer_of(self.model)
        return self.loaded


class Models(NamedTuple):
    model: StoredModel
    teacher: StoredModel | None
    unquantized: StoredModel | None
    forked: Checkpoint | None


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


def open_inputs(settings: Settings, ranks: int | None = None, per_node: int = 1) -> Inputs:
    """With `ranks`, the layout is checked too, and before anything slow."""
    settings = with_absolute_paths(settings)
    resumed = _newest_whole(store_of(settings))[0] if settings.out else None
    if resumed:
        check_same_run(resumed, settings)
    model, teacher, unquantized, forked = open_models(settings, resumed)
    if resumed:
        check_same_teacher(resumed, teacher)
    if settings.layout.auto and ranks:
        unchecked = placed(model, teacher, settings, ranks, per_node, check=False)
        gpu = gpu_of_a_run(settings.cluster)
        settings = with_first_choice(settings, planner_of(model, teacher, settings, unchecked, gpu))
    placement = placed(model, teacher, settings, ranks, per_node)
    data = data_for(tokenizer := LazyTokenizer(model), settings)
    return Inputs(settings, model, data, tokenizer, resumed, forked, placement, teacher, unquantized)


def open_models(settings: Settings, resumed: Checkpoint | None = None, weightless: bool = False) -> Models:
    """Reads their configs alone. If they are to stay `weightless`, a folder needs no more than that."""
    forked = unquantized = None
    settings = updated(settings, {"model.init": "random"}) if weightless else settings
    named = ModelSettings(
        **settings.teacher.model_dump(include={"path", "revision"}), init="random" if weightless else None
    )
    _check_objective(settings)
    if resumed:
        model = continued_model(resumed, settings.model, {})
    elif settings.train.fork:
        if (forked := find_checkpoint(settings.train.fork, "train.fork")) is None:
            raise InputError(f"train.fork: {settings.train.fork} is neither a run folder nor a checkpoint.")
        model = continued_model(forked, settings.model, settings.model.config)
        check_fork(forked, settings, model)
    elif settings.train.objective == "eagle3" and settings.teacher.path and not settings.model.path:
        model = new_draft(settings, named)
    else:
        model = open_model(settings.model, settings.seed)
        if settings.quantize and model.decoder.quantization is None:
            unquantized, model = model, model.quantized(settings.quantize)
        elif as_quantized(model, settings) is not model:
            raise InputError("quantize.flavor is not the model's. Unset it, and give it to `archspan export` instead.")

    teacher = _teacher_of(settings, named, model)
    if settings.lora and model.decoder.quantization:
        raise InputError("[lora] cannot adapt a quantized model, since merging would round the adapter away. Unset it.")
    if unquantized and "language" in settings.frozen:
        raise InputError("[quantize] is set, but model.freeze has language. Run `archspan quantize`, and train that.")
    _check_lora_targets(settings, model)
    _check_modules(settings, model)
    return Models(model, teacher, unquantized, forked)


def placed(
    model: StoredModel, teacher: StoredModel | None, settings: Settings, ranks: int | None, per_node: int,
    check: bool = True,
) -> Placement:  # fmt: skip
    """With `ranks`, the layout is checked."""
    if (fp8 := settings.train.precision == "fp8") and model.decoder.quantization:
        raise InputError('train.precision = "fp8" would round a quantized model twice. Use train.precision=bf16.')
    sizes = teacher.decoder.sizes if teacher else None
    placement = Placement(model.decoder.sizes, settings.layout, ranks or 1, per_node, fp8, sizes)
    if ranks and check:
        check_layout(placement)
    return placement


def as_quantized(model: StoredModel, settings: Settings) -> StoredModel:
    """For the verbs that quantize nothing: `[quantize]` may only describe the model, or change its flavor."""
    if settings.quantize and model.decoder.quantization is None:
        raise InputError("[quantize] is set, but model.path is not quantized. `archspan quantize` does that.")
    return model.quantized(settings.quantize) if settings.quantize else model


def data_for(tokenizer: LazyTokenizer, settings: Settings, whole: bool = False) -> Data:
    model, seed = tokenizer.model, settings.seed
    words, imaging = model.decoder.sizes.vocabulary, imaging_of(model)
    return open_data(settings.data, tokenizer=tokenizer, vocab_size=words, seed=seed, imaging=imaging, whole=whole)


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
        check_same_course(inputs.resumed, course, inputs.data.fingerprint)
    start = inputs.progress
    if inputs.forked and start.step and not course.steps_left(start.step, start.samples):
        raise InputError(
            f"train.fork is at step {start.step}, after {start.tokens} tokens, and train.steps and train.tokens count "
            "from the first run's start. Make the run longer."
        )
    return course


def precision_of(settings: Settings) -> Precision:
    return settings.train.precision or ("bf16" if torch.cuda.is_available() else "fp32")


def store_of(settings: Settings) -> FolderStore:
    return STORES.find(settings.checkpoint.store, "checkpoint.store")(settings.out_folder)


def tokenizer_of(model: StoredModel) -> PreTrainedTokenizerBase:
    if model.tokenizer is None:
        raise InputError('model.tokenizer is not set, and the model has none. Name a hub id, a folder, or "bytes".')
    return load_tokenizer(model.tokenizer)


def imaging_of(model: StoredModel) -> Imaging | None:
    """The processor's files are with the model's, or else with the tokenizer's."""
    if (vision := model.decoder.vision) is None:
        return None
    folder = model.folder
    if folder is None and model.tokenizer not in (None, "bytes"):
        folder = model_folder(str(model.tokenizer), key="model.tokenizer", weights=False)
    if folder is None:
        return None
    return Imaging(folder, vision.config.model_type, vision.tokens_per_tile, vision.config.image_token_id)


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


def _newest_whole(store: FolderStore, hosts: Group | None = None) -> tuple[Checkpoint | None, dict[int, Damaged]]:
    """Also what is wrong with the newer ones. With `hosts`, which must all call this, tensors are verified too."""
    damage: dict[int, Damaged] = {}
    for step in reversed(hosts.share(store.steps())[0] if hosts else store.steps()):
        try:
            checkpoint = Checkpoint.open(store.fetch(step))
            if hosts:
                checkpoint.verify(hosts)
            return checkpoint, damage
        except Damaged as error:
            damage[step] = error
    if damage:
        newest = damage[max(damage)]
        raise InputError(f"out has no whole checkpoint to resume: {newest} Restore it, or choose another `out`.")
    return None, damage


def _check_objective(settings: Settings) -> None:
    objective, teacher = settings.train.objective, settings.teacher
    OBJECTIVES.find(objective, "train.objective")
    if teacher.path is None and objective in ("distill", "eagle3"):
        raise InputError(f'train.objective = "{objective}" needs a model in teacher.path.')
    if teacher.path is not None and objective == "next_token":
        raise InputError('teacher.path is set, but train.objective = "next_token". Set it to "distill" or "eagle3".')
    if objective != "eagle3" and (teacher.states or settings.draft != DraftSettings()):
        raise InputError('[draft] and teacher.states are for train.objective = "eagle3". Set that, or unset them.')
    if objective == "eagle3" and (settings.lora or settings.quantize or settings.model.vision):
        raise InputError("A draft learns in full. Unset [lora], [quantize] and model.vision.")
    if objective == "eagle3" and settings.model.path and (settings.draft.vocab_size or settings.draft.layers):
        raise InputError("draft.vocab_size and draft.layers shape a new draft, but model.path names one. Unset them.")
    if teacher.states and settings.layout.teacher.ranks:
        raise InputError("layout.teacher.ranks would idle once teacher.states is written. Unset one of them.")


def _teacher_of(settings: Settings, named: ModelSettings, model: StoredModel) -> StoredModel | None:
    if not (drafts := settings.train.objective == "eagle3"):
        require_no_draft(model)
    if settings.teacher.path is None:
        return None
    teacher = open_teacher(named, "teacher.path", model)
    if drafts:
        check_draft(model, teacher, "model.path")
    return teacher


def _check_modules(settings: Settings, model: StoredModel) -> None:
    modules = {"language", "vision", "projector"} if model.decoder.vision else {"language"}
    for key, named in (
        ("model.freeze", settings.model.freeze or ()),
        ("optimizer.module_lr", settings.optimizer.module_lr),
    ):
        for module in sorted({*named} - modules):
            raise InputError(
                f"{key} names {module}, but the model has no image encoder. Remove it, or set model.vision."
            )
    if modules <= settings.frozen:
        raise InputError("model.freeze leaves nothing to learn. Take a module out of it.")
    if settings.lora and "language" in settings.frozen:
        raise InputError("model.freeze has language, which [lora] is to adapt. LoRA freezes its weights by itself.")


def _check_lora_targets(settings: Settings, model: StoredModel) -> None:
    if settings.lora and settings.lora.targets:
        weights = (weight for block in model.decoder.blocks(Parts()) for weight in block.weights() if weight.projection)
        known = dict.fromkeys(box.name.split(".")[-2] for weight in weights for box in weight.boxes)
        if unknown := [target for target in settings.lora.targets if target not in known]:
            raise InputError(
                f"lora.targets: the model's layers have no {unknown[0]!r}. Choose from {', '.join(known)}."
            )
