"""Opens the models of a training run, and refuses the settings that do not go with them."""

from typing import NamedTuple

from archspan.checkpoint.manifest import Checkpoint
from archspan.checkpoint.model import StoredModel, continued_model, find_checkpoint, is_gone, open_model, settings_of
from archspan.config.generate import DraftSettings
from archspan.config.load import updated
from archspan.config.schema import ModelSettings, Settings
from archspan.engine.objectives import OBJECTIVES
from archspan.errors import InputError
from archspan.jobs.opening import as_quantized
from archspan.jobs.resume import check_fork
from archspan.jobs.teacher import check_draft, new_draft, open_teacher, require_no_draft
from archspan.nn.block import Parts


class Models(NamedTuple):
    model: StoredModel
    teacher: StoredModel | None
    unquantized: StoredModel | None
    forked: Checkpoint | None


def open_models(settings: Settings, resumed: Checkpoint | None = None, weightless: bool = False) -> Models:
    """Reads their configs alone. If they are to stay `weightless`, a folder needs no more than that."""
    forked = unquantized = None
    settings = updated(settings, {"model.init": "random"}) if weightless else settings
    named = ModelSettings(
        **settings.teacher.model_dump(include={"path", "revision"}), init="random" if weightless else None
    )
    _check_objective(settings)
    if resumed:
        named = _as_it_began(named, resumed)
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


def _as_it_began(teacher: ModelSettings, resumed: Checkpoint) -> ModelSettings:
    """The run or the hub's branch that it names may have moved on."""
    before, origin = settings_of(resumed).teacher, resumed.run.teacher
    if origin is None or is_gone(origin.path) or (before.path, before.revision) != (teacher.path, teacher.revision):
        return teacher
    return teacher.model_copy(update={"path": origin.path, "revision": origin.revision})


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
