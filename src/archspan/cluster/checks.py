"""Checks a job before anything is queued, by the rules of its verb, also where its model is yet to be made."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from archspan.checkpoint.model import StoredModel, open_finished_model, origin_of
from archspan.cluster.resources import Resources
from archspan.config.course import setting
from archspan.config.load import updated
from archspan.config.schema import Settings
from archspan.data.cache import cache_folder, fingerprint, hash_files
from archspan.data.files import Corpus, Location
from archspan.data.indexed import Indexed
from archspan.data.locations import training_locations
from archspan.data.mmlu import read_subjects
from archspan.data.sources import Opener
from archspan.disk import as_json
from archspan.errors import ArchspanError, InputError
from archspan.hub import model_folder
from archspan.jobs.inputs import require_length
from archspan.jobs.opening import as_quantized, open_to_quantize, open_to_run, placed
from archspan.jobs.planning import described_gpu, first_choice, gpu_at_hand, planner_of, require_room
from archspan.jobs.progress import check_trackers
from archspan.jobs.teacher import open_draft, open_reference
from archspan.jobs.training_models import open_models
from archspan.registry import load_plugins

MODELS = {  # by verb: the settings that name one
    "train": ("model.path", "model.vision", "teacher.path", "train.fork"),
    "eval": ("model.path", "eval.reference"),
    "quantize": ("model.path",),
    "export": ("model.path",),
    "generate": ("model.path", "generate.draft"),
}
SCRIPTS = (".py", ".sh")


class Checks:
    def __init__(self, outs: list[Path], scratch: Path, dry_run: bool) -> None:
        """`outs` are the steps' folders. A dry run may be far from its inputs, so it only notes a missing one."""
        self._outs, self._scratch, self._dry_run = outs, scratch, dry_run
        self._stand_ins: dict[str, Path] = {}  # by a job's `out`: a folder with the config of what it will make
        self._known: dict[str, str | None] = {}
        self.notes: list[str] = []

    def inputs(self, verb: str, settings: Settings, own_folder: Path) -> list[str | None]:
        """Sees that they are there, and returns their fingerprints. One that a step makes has that step's."""
        load_plugins(settings.plugins)
        for key, name in _models(verb, settings).items():
            if Path(name).expanduser().resolve().is_relative_to(own_folder):
                raise InputError(
                    f"{key} lies in this step's own folder, which a change sets aside. Choose another `out`."
                )
        found = [self._once(key, name, settings) for key, name in _models(verb, settings).items()]
        data, generate = settings.data, settings.generate
        if verb == "eval" and settings.eval.task == "mmlu":
            found.append(self._once("mmlu", str(data.path or ""), settings))
        elif verb in ("train", "eval", "tokenize") or (data.path and verb in MODELS and verb != "export"):
            held_out = [data.validation] if verb == "train" and isinstance(data.validation, str) else []
            paths = [] if verb == "generate" and generate.prompt else [own.path for own in training_locations(data)]
            found += [self._once("data.path", path, settings) for path in paths]
            found += [self._once("data.validation", path, settings) for path in held_out]
        if verb == "generate" and not (data.path or generate.prompt):
            raise InputError("There is nothing to complete. Set generate.prompt or data.path.")
        if verb == "tokenize" and not (settings.model.tokenizer or settings.model.path):
            raise InputError('model.tokenizer is not set. Name a hub id, a folder, or "bytes".')
        if verb == "tokenize" and (tokenizer := settings.model.tokenizer or settings.model.path) != "bytes":
            found.append(self._once("model.tokenizer", str(tokenizer), settings))
        files = [Path(own).expanduser() for own in (data.chat_template, *generate.images) if own]
        return [*found, hash_files([file for file in files if file.is_file()], cache_folder(data))]

    def scripts(self, command: str | list[str], settings: Settings) -> str:
        """The fingerprint of those that a command names. What else it reads cannot be known."""
        words = re.findall(r"""[^\s'";&|()<>]+""", command) if isinstance(command, str) else command
        named = (word for word in words if os.path.isfile(word) and not self._is_made(word))  # noqa: PTH113
        files = [Path(word) for word in named if word.endswith(SCRIPTS)]
        return hash_files(files, cache_folder(settings.data))

    def job(self, verb: str, settings: Settings, resources: Resources) -> None:
        """Its models, its layout on each number of nodes that it may get, and for `train` its memory."""
        if verb == "train":
            require_length(settings)
            check_trackers(settings.log)
        names = _models(verb, settings)
        unknown = (name for name in names.values() if name not in self._stand_ins)
        if verb not in MODELS or any(self._is_made(name) or self._known.get(name, "") is None for name in unknown):
            return
        if verb == "generate" and settings.generate.server:
            return
        standing = {key: str(self._stand_ins[name]) for key, name in names.items() if name in self._stand_ins}
        if fork := standing.pop("train.fork", None):
            standing |= {"train.fork": None, "model.path": fork, "model.init": None, "model.vision": None}  # type: ignore[dict-item]
        made = _checked(verb, updated(settings, standing), resources)
        if verb in ("train", "quantize", "export"):
            (folder := self._scratch / str(len(self._stand_ins))).mkdir(exist_ok=True)
            (folder / "config.json").write_bytes(as_json(made.fields))
            (folder / "model.safetensors").touch()
            self._stand_ins[str(settings.out)] = folder

    def _is_made(self, name: str) -> bool:
        return any(map(Path(name).is_relative_to, self._outs))

    def _once(self, key: str, name: str, settings: Settings) -> str | None:
        is_data = key in ("mmlu", "data.path", "data.validation")
        own = fingerprint(key, name, settings.data.model_dump(), settings.eval.subjects) if is_data else name
        if own not in self._known:
            try:
                self._known[own] = "made" if self._is_made(name) else _fingerprint(key, name, settings)
            except ArchspanError as error:
                if not self._dry_run:
                    raise
                self._known[own] = None
                self.notes.append(f"Not checked, and a real submission would stop here: {error}")
        return self._known[own]


def _models(verb: str, settings: Settings) -> dict[str, str]:
    keys = () if verb == "generate" and settings.generate.server else MODELS.get(verb, ())
    return {key: str(name) for key in keys if (name := setting(settings, key))}


def _fingerprint(key: str, name: str, settings: Settings) -> str:
    data, path = settings.data, Path(name).expanduser()
    if key == "mmlu":
        return fingerprint(read_subjects(data, settings.eval))
    if key.startswith("data."):
        split = data.split if key == "data.path" else data.validation_split
        found = Opener(data, _no_tokenizer, 1).find(Location(name, key, data.subset, split))
        if isinstance(found, list):
            return fingerprint([Indexed(prefix).fingerprint() for prefix in found])
        return found.fingerprint(cache_folder(data)) if isinstance(found, Corpus) else found.fingerprint
    if os.path.isfile(path):  # noqa: PTH113, Path raises on a long name
        return hash_files([path], cache_folder(data))
    revision = {"model.path": settings.model.revision, "teacher.path": settings.teacher.revision}.get(key)
    if (folder := model_folder(name, key=key, revision=revision, weights=False)) != path:
        return name  # not the hub's commit, which a new README would change
    described = hash_files([*_describing(folder)], cache_folder(data))
    return described if key == "model.tokenizer" else described + origin_of(name).fingerprint


def _describing(folder: Path) -> Iterator[Path]:
    return (file for pattern in ("*config.json", "tokenizer.json", "*.jinja") for file in sorted(folder.glob(pattern)))


def _no_tokenizer() -> None:
    raise InputError("data.path: this source needs a tokenizer in order to be found, so `submit` cannot check it.")


def _checked(verb: str, settings: Settings, resources: Resources) -> StoredModel:
    """Returns the model that the job makes, or else the one that it runs."""
    if verb == "export":
        return as_quantized(open_finished_model(settings.model, settings.seed), settings)
    if verb == "train":
        model, other, *_ = open_models(settings)
        made = model
    elif verb == "quantize":
        (model, made), other = open_to_quantize(settings), None
    else:
        made = model = open_to_run(settings)
        if verb == "generate":
            return open_draft(settings.generate.draft, model) if settings.generate.draft else model
        other = open_reference(settings.eval.reference, model)
    here = settings.cluster.scheduler == "local" and resources.gpus == resources.tasks
    gpu = gpu_at_hand() if here else described_gpu(settings.cluster) if resources.gpus else None
    for ranks in reversed(resources.rank_counts):
        placement = placed(model, other, settings, ranks, resources.tasks, check=not settings.layout.auto)
        if verb == "train" and (gpu or settings.layout.auto):
            planner = planner_of(model, other, settings, placement, gpu or gpu_at_hand())
            (first_choice if settings.layout.auto else require_room)(planner)
    return made
