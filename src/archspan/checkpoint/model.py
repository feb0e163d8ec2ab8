"""`model.path` to a config and weights. It names a hub model, a folder, a config.json, a run or a checkpoint."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

import torch
import xxhash

from archspan.checkpoint.joining import join
from archspan.checkpoint.manifest import MANIFEST, Checkpoint, Origin
from archspan.checkpoint.quantized import Rounded, Unpacked, is_packed, packed_layout, packing_of
from archspan.checkpoint.store import STORES, is_run, run_record
from archspan.checkpoint.tensors import Grown, Merged, Overlaid, Random, Renamed, Tensors, weight_files, whole_tensors
from archspan.config.quantize import QuantizeSettings
from archspan.config.schema import ModelSettings, Settings
from archspan.errors import InputError
from archspan.hub import model_folder
from archspan.models import Decoder
from archspan.models.config import Fields, decoder_of, overridden, read_fields
from archspan.models.eagle3 import Draft
from archspan.models.quantized import quantization_for
from archspan.models.vision import Vision
from archspan.parallel.boxes import Box
from archspan.parallel.group import Group
from archspan.quant.description import FIELD, MODELOPT_FILE, field_of_modelopt_file

ENCODER_TENSORS = re.compile(r"(embeddings\.(?!position_ids)|encoder\.|pre_layrnorm\.|post_layernorm\.)")


@dataclass(frozen=True)
class StoredModel:
    fields: Fields  # of config.json
    origin: Origin
    folder: Path | None  # has the generation config, if there is one
    tokenizer: str | None  # a name that `load_tokenizer` takes

    @cached_property
    def decoder(self) -> Decoder:
        return decoder_of(self.fields)

    @cached_property
    def random(self) -> Random:
        return self._drawn(self.origin)

    def _drawn(self, origin: Origin) -> Random:
        return Random(self.decoder.every_weight(), origin.seed or 0)

    def quantized(self, settings: QuantizeSettings) -> "StoredModel":
        """With the config that it is to have. Its weights are still those of `origin`."""
        quantization = quantization_for(self.decoder, settings)
        same = quantization == self.decoder.quantization
        return self if same else replace(self, fields=self.fields | {FIELD: quantization.as_field()})

    def weights(self, hosts: Group | None = None, as_base: bool = False) -> Tensors:
        """With `hosts`, which must all call this, the files of a checkpoint are verified.

        The base of a quantization-aware run may be unquantized, since the scales are in the run's checkpoints.
        """
        weights = self._usually_named(self._open(self.origin, hosts))
        if self.decoder.quantization and not any(":" in name for name in weights.shapes):
            if not as_base:
                raise InputError(f"model.path has a {FIELD} but no scales. Set model.config.{FIELD}=null.")
            return weights
        _check_names(weights, self)
        return weights

    def packed(self) -> Tensors | None:
        """A quantized folder's matrices and scales, as they are. A run has none."""
        if find_checkpoint(str(self.origin.path), "model.path"):
            return None
        names = packed_layout(self.decoder, packing_of(self.decoder))
        files = self._usually_named(_files(self.origin, "model.path"))
        return Renamed(files, lambda name: name if name in names else None)

    def _usually_named(self, tensors: Tensors) -> Tensors:
        if isinstance(self.decoder, Draft):  # the mask follows from `d2t`, and the embedding is the target's
            unread = {"t2d", "embed_tokens.weight", *(() if self.decoder.is_reduced else ("d2t",))}
            return Renamed(tensors, lambda name: None if name in unread else name)
        return Renamed(tensors, self.decoder.vision.usual_name) if self.decoder.vision else tensors

    def _open(self, origin: Origin, hosts: Group | None, key: str = "model.path") -> Tensors:
        if origin.vision is not None:
            return self._open_joined(origin, origin.vision, hosts)
        if origin.path is None:
            return self._drawn(origin)
        config = self.folder and self.folder.parent.parent / "config.toml"
        cure = f"Put it back, or run `archspan train {config} {key}=NEW` once with its new place."
        if is_gone(origin.path):
            cure += "" if self.decoder.vision else " export.adapter=true works without it."
            raise InputError(f"{key}: the run needs its base model, which was in {origin.path}. {cure}")
        if Path(origin.path).is_absolute() and origin_of(origin.path).fingerprint != origin.fingerprint:
            raise InputError(f"{key}: the weights in {origin.path} are no longer those that the run began with. {cure}")
        if (checkpoint := find_checkpoint(origin.path, key)) is None:
            files = _files(origin, key)
            if not (self.decoder.quantization and is_packed(files)):
                return files
            (unpacked := Unpacked(self._usually_named(files), self.decoder)).check()
            return unpacked
        if hosts is not None:
            checkpoint.verify(hosts, moments=False)
        settings, learned = settings_of(checkpoint), cast(Tensors, checkpoint.tensors("weights"))
        if self.decoder.quantization:
            learned = Rounded(
                learned, self.decoder, torch.float32 if settings.train.precision == "fp32" else torch.bfloat16
            )
        if not settings.saves_in_part:
            return learned
        fields = read_fields(checkpoint.folder / "config.json")  # such as before a joining
        own = replace(self, fields=fields, folder=checkpoint.folder)
        base = own._usually_named(own._open(base_of(checkpoint), hosts))
        whole = Overlaid(Renamed(learned, lambda name: None if ".lora_" in name else name), base)
        return Merged(whole, learned, settings.lora.scale) if settings.lora else whole

    def _open_joined(self, origin: Origin, encoder: Origin, hosts: Group | None) -> Tensors:
        decoder, vision = self.decoder, cast(Vision, self.decoder.vision)

        def in_encoder(name: str) -> str | None:
            own = name.removeprefix("vision_model.")
            return f"{vision.prefix}.{own}" if ENCODER_TENSORS.match(own) else None

        new = Renamed(self._drawn(origin), lambda name: name if name.startswith("multi_modal_projector.") else None)
        language = self._open(origin.model_copy(update={"vision": None}), hosts)
        if origin.path is not None:
            tables = (f"{name}.weight" for name in (decoder.embedding_name, decoder.head_name))
            language = Renamed(Grown(language, tables, decoder.sizes.vocabulary), decoder.stored_name)
        return Overlaid(Renamed(self._open(encoder, hosts, "model.vision"), in_encoder), new, language)


def open_model(settings: ModelSettings, seed: int) -> StoredModel:
    """Reads, and downloads, no weights yet."""
    path, folder, tokenizer = settings.path, None, None
    fields: Fields = {}
    if path is not None and Path(path).expanduser().is_file():
        fields, path = read_fields(Path(path).expanduser()), None
    elif path is not None:
        checkpoint = find_checkpoint(path, "model.path")
        folder = checkpoint.folder if checkpoint else _folder(path, settings.revision)
        fields = read_fields(folder / "config.json")
        if FIELD not in fields and (folder / MODELOPT_FILE).is_file():
            fields[FIELD] = field_of_modelopt_file(read_fields(folder / MODELOPT_FILE))
        tokenizer = (checkpoint and checkpoint.run.tokenizer) or str(folder)
    if path is None and settings.init == "pretrained":
        raise InputError('model.init = "pretrained" needs weights, but model.path names no hub model or folder.')
    if path is None or settings.init == "random":
        origin = Origin(path=None, seed=seed, fingerprint="random")
    else:
        origin = origin_of(path, settings.revision)
    fields, tokenizer = overridden(fields, settings.config), settings.tokenizer or tokenizer
    if settings.vision is None:
        return StoredModel(fields, origin, folder, tokenizer)
    fields, files = join(fields, folder, tokenizer, settings.vision)
    origin = origin.model_copy(update={"seed": seed, "vision": origin_of(settings.vision)})
    return StoredModel(fields, origin, Path(files.name), files.name)


def open_finished_model(settings: ModelSettings, seed: int) -> StoredModel:
    """For using a model rather than training it, where random weights are a mistake unless they were asked for."""
    model = open_model(settings, seed)
    if model.origin.path is None and settings.init != "random":
        raise InputError("model.path names no weights. Name a model or a run, or set model.init=random.")
    return model


def continued_model(checkpoint: Checkpoint, settings: ModelSettings, overrides: Fields) -> StoredModel:
    """The model of a run that carries on from a checkpoint. Its weights are still those that the run began with."""
    overrides = {"text_config": overrides} if overrides and settings.vision else overrides  # as when they were joined
    fields = overridden(read_fields(checkpoint.folder / "config.json"), overrides)
    named = None if checkpoint.run.origin.vision else settings.tokenizer  # which has no token for images
    tokenizer = named or checkpoint.run.tokenizer or str(checkpoint.folder)
    return StoredModel(fields, base_of(checkpoint, settings), checkpoint.folder, tokenizer)


def base_of(checkpoint: Checkpoint, named: ModelSettings | None = None) -> Origin:
    """The weights that its run began with, where they are now, if the checkpoint needs them.

    They may be where `named` says, where the run's last start found them, or have moved along with the run.
    """
    settings, run, named = settings_of(checkpoint), checkpoint.folder.parent.parent, named or ModelSettings()
    if not settings.saves_in_part:
        return checkpoint.run.origin

    def followed(origin: Origin, *places: str | None) -> Origin:
        if origin.path is None or not Path(origin.path).is_absolute():
            return origin
        along = os.path.normpath(run / os.path.relpath(origin.path, settings.out_folder))
        for place in (origin.path, *places, along):
            with suppress(InputError):
                if place and Path(place).is_dir() and (found := origin_of(place)).fingerprint == origin.fingerprint:
                    return origin.model_copy(update={"path": found.path})
        return origin

    origin, last = checkpoint.run.origin, run_record(run).get("origin", {})
    vision = origin.vision and followed(origin.vision, named.vision, last.get("vision", {}).get("path"))
    return followed(origin, named.path, last.get("path")).model_copy(update={"vision": vision})


def is_gone(path: str | None) -> bool:
    return path is not None and Path(path).is_absolute() and not Path(path).exists()


def find_checkpoint(name: str, key: str) -> Checkpoint | None:
    """The checkpoint that a path names, or the newest of the run that it names."""
    path = Path(name).expanduser().absolute()
    if (path / MANIFEST).is_file() or (path.parent.name == "checkpoints" and any(path.glob("weights-*.safetensors"))):
        return Checkpoint.open(path)
    if not is_run(path):
        return None
    store = STORES.find(run_record(path).get("store", "folder"), "checkpoint.store")(path)
    if not (steps := store.steps()):
        raise InputError(f"{key}: the run in {path} has no checkpoint yet.")
    return Checkpoint.open(store.fetch(steps[-1]))


def settings_of(checkpoint: Checkpoint) -> Settings:
    return Settings.model_validate(checkpoint.run.settings)


def origin_of(path: str, revision: str | None = None) -> Origin:
    """Pins a name to the weights that it stands for now."""
    digest = xxhash.xxh3_64()
    if checkpoint := find_checkpoint(path, "model.path"):
        digest.update(json.dumps(checkpoint.manifest.checksums, sort_keys=True).encode())
        return Origin(path=str(checkpoint.folder), fingerprint=digest.hexdigest())
    folder = _folder(path, revision)
    if not Path(path).expanduser().is_dir():
        return Origin(path=path, revision=folder.name, fingerprint=folder.name)  # the hub's commit
    for file in filter(Path.is_file, weight_files(folder)):
        # Samples are enough, since training changes nearly every value.
        with file.open("rb") as stream:
            for offset in range(0, size := file.stat().st_size, max(4096, size // 256)):
                stream.seek(offset)
                digest.update(stream.read(4096))
    return Origin(path=str(folder.absolute()), fingerprint=digest.hexdigest())


def check_shapes(stored: Tensors, wanted: Tensors, key: str) -> None:
    for name, shape in wanted.shapes.items():
        if name not in stored.shapes:
            fused = any(own.endswith(".experts.down_proj") for own in stored.shapes)
            cure = " Its experts are fused. Save it again without save_original_format=False." if fused else ""
            raise InputError(f"{key} has no tensor {name}, which the model's config asks for.{cure}")
        if stored.shapes[name] != shape:
            raise InputError(f"{key} has {name} as {stored.shapes[name]}, but model.config makes it {shape}.")


def _files(origin: Origin, key: str) -> Tensors:
    return whole_tensors(weight_files(model_folder(str(origin.path), key=key, revision=origin.revision)))


def _folder(path: str, revision: str | None) -> Path:
    return model_folder(path, key="model.path", revision=revision, weights=False)


def _check_names(stored: Tensors, model: StoredModel) -> None:
    """Weights that the config has no place for mean that it describes another model."""
    check_shapes(stored, model.random, "model.path")
    decoder = model.decoder
    tables = [decoder.stored_name(f"{name}.weight") for name in (decoder.head_name, decoder.embedding_name)]
    for name in sorted(stored.shapes.keys() - model.random.shapes.keys()):
        in_encoder = decoder.vision is not None and name.startswith(decoder.vision.prefix)
        layers = decoder.vision.own.num_hidden_layers if decoder.vision and in_encoder else decoder.sizes.layers
        layer = re.search(r"\.layers\.(\d+)\.", name)
        if name == tables[0]:
            head, table = (stored.read(Box.all_of(own, stored.shapes[name]).with_rows(0, 64)) for own in tables)
            if not head.equal(table):
                decoder.refuse("tie_word_embeddings", f"the stored {name} is not the embedding; set it to false")
        elif not name.endswith((".inv_freq", ".position_ids")) and not (layer and int(layer[1]) >= layers):
            raise InputError(f"model.path has a tensor {name}, for which the model's config has no place.")
