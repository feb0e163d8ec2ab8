"""Writes a Hugging Face folder and verifies it. Each rank reads the tensors of one output file at a time."""

import json
import logging
import math
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from archspan.checkpoint.manifest import Origin
from archspan.checkpoint.model import StoredModel, base_of, find_checkpoint, origin_of, settings_of
from archspan.checkpoint.quantized import Packed
from archspan.checkpoint.saver import write_tensors
from archspan.checkpoint.tensors import Given, Overlaid, Tensors, whole_tensors
from archspan.config.schema import Settings
from archspan.disk import as_json, set_aside
from archspan.engine.engine import DTYPES
from archspan.engine.memory import peak_bytes
from archspan.errors import InputError, RunError
from archspan.jobs.scratch import scratch
from archspan.jobs.sidecars import config_files, tokenizer_files
from archspan.models.config import with_dtype
from archspan.models.eagle3 import Draft
from archspan.models.quantized import readers_of
from archspan.parallel.boxes import Box
from archspan.parallel.world import World

log = logging.getLogger(__name__)

RECORD, SCRATCH = "export.json", ".partial-export"
STAGING = f"{SCRATCH}/files"


@dataclass(frozen=True)
class Plan:
    source: Tensors
    dtypes: dict[str, torch.dtype]  # of each tensor to write
    shards: dict[str, list[str]]  # each file's tensors
    prefix: str  # of their names in the files
    files: dict[str, bytes]

    @property
    def names(self) -> list[str]:
        return [*self.shards, *self.files]

    def tensor(self, name: str) -> Tensor:
        shape = self.source.shapes[name]
        return self.source.read(Box.all_of(name, shape)).to(self.dtypes[name]).view(shape)


def plan_of(model: StoredModel, weights: Tensors, packed: Tensors | None, settings: Settings, ranks: int) -> Plan:
    """`packed` has a quantized model's matrices and scales, and `weights` has the rest."""
    asked, origin = settings.export.dtype and DTYPES[settings.export.dtype], model.origin
    quantized = {box.name for box in model.decoder.quantized_matrices.values()}
    names = [name for name in model.random.shapes if name not in quantized and ":" not in name]
    if asked is None and origin.path and not origin.vision and not find_checkpoint(origin.path, "model.path"):
        dtypes = {name: _stored_dtype(weights, name) for name in names}  # an untrained model stays exactly as it is
    else:
        dtypes = dict.fromkeys(names, asked or model.decoder.config.dtype or torch.float32)
        dtypes |= {name: torch.float32 for name in names if name in model.random.in_fp32}
    if packed is not None:
        own = packed.dtypes if isinstance(packed, Packed) else {n: _stored_dtype(packed, n) for n in packed.shapes}
        dtypes |= sorted(item for item in own.items() if item[0] not in dtypes)
    if isinstance(model.decoder, Draft) and model.decoder.is_reduced:
        offsets = weights.read(Box.all_of("d2t", weights.shapes["d2t"]))[:, 0].long()
        mask = torch.zeros(model.decoder.sizes.vocabulary, dtype=torch.bool)
        mask[offsets + torch.arange(len(offsets))] = True
        weights, dtypes = Overlaid(Given({"t2d": mask}), weights), dtypes | {"d2t": torch.int64, "t2d": torch.bool}
    source = weights if packed is None else Overlaid(packed, weights)
    sizes = {name: math.prod(source.shapes[name]) * dtype.itemsize for name, dtype in dtypes.items()}
    shards = _shards(sizes, min(settings.export.shard_gib * 2**30, sum(sizes.values()) / ranks))

    files = tokenizer_files(model, settings.data.chat_template)
    if len(shards) > 1:
        places = {name: file for file, own in shards.items() for name in own}
        files["model.safetensors.index.json"] = as_json(
            {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
        )
    fields = with_dtype(model.fields, str(dtypes[names[0]]).removeprefix("torch."))
    fields["architectures"] = fields.get("architectures") or [model.decoder.architecture]
    return Plan(source, dtypes, shards, "", files | config_files(model) | {"config.json": as_json(fields)})


@contextmanager
def claimed(out: Path, origin: Origin, plan: Plan) -> Iterator[None]:
    """Refuses a folder in which anything would be lost, and gives it a staging folder meanwhile."""
    for folder in _sources(origin):
        if folder.is_relative_to(out):
            raise InputError(f"out: {out} holds the model that is being read. Choose another folder.")
    earlier = exported_files(out)
    if not earlier:
        _refuse_foreign(out, [path.name for path in out.glob("*") if path.name != SCRATCH])
    # What was added beside an earlier export stays, so it must be neither overwritten nor loaded in this one's place.
    names = [*plan.names, "model.safetensors"]
    _refuse_foreign(out, [name for name in names if name not in earlier and (out / name).exists()])
    with scratch(out, SCRATCH):
        shutil.rmtree(out / STAGING, ignore_errors=True)
        (out / STAGING).mkdir()
        try:
            yield
        finally:
            shutil.rmtree(out / STAGING, ignore_errors=True)


def write_folder(out: Path, model: StoredModel, plan: Plan, world: World, **more: object) -> None:
    """Every rank calls this. `more` goes into the folder's record."""
    for file, names in list(plan.shards.items())[world.rank :: world.size]:
        world.doing, path = ("writing", file), out / STAGING / file
        write_tensors({plan.prefix + name: plan.tensor(name) for name in names}, path)
        written = whole_tensors([path])
        for name in names:
            again = written.read(Box.all_of(plan.prefix + name, plan.source.shapes[name]))
            if not again.flatten().view(torch.uint8).equal(plan.tensor(name).flatten().view(torch.uint8)):
                raise RunError(f"{name} reads back from {path} with other values. Check the disk, and export again.")
            _check_values(name, again)

    peaks = world.hosts.share(peak_bytes(torch.device("cpu")) / 2**30)
    if world.rank == 0:
        verified = f"{len(plan.dtypes)} tensors were read back, are finite, and equal what was written, bit for bit"
        verified += "; every scale is above zero" if model.decoder.quantization else ""
        record = {"written_by": "archspan", "source": model.origin.path, "verified": verified, "peak_memory_gib": peaks}
        if quantization := model.decoder.quantization:
            more["readers"] = readers = readers_of(model.decoder, quantization)
        _publish(out, plan, record | more | {"files": plan.names})
        log.info("Wrote %s from %s. Its %s.", out, model.origin.path or "random weights", verified)
        if quantization and (others := [own for own in ("vLLM", "transformers") if own not in readers]):
            level = logging.WARNING if "vLLM" in others else logging.INFO
            log.log(level, "It is not for %s, which would refuse or misread this form.", " or ".join(others))


def _check_values(name: str, tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        return
    lowest, highest = map(float, (tensor.bfloat16() if tensor.element_size() == 1 else tensor).aminmax())
    if not (math.isfinite(lowest) and math.isfinite(highest)):
        raise RunError(f"{name} is not finite in {tensor.dtype}. Export an earlier checkpoint, or set export.dtype.")
    if "_scale" in name.rpartition(".")[2] and lowest <= 0:
        raise RunError(f"{name} has a scale of {lowest}. Quantize the original model again.")


def _stored_dtype(source: Tensors, name: str) -> torch.dtype:
    return source.read(Box.all_of(name, source.shapes[name]).with_rows(0, 1)).dtype


def _sources(origin: Origin) -> Iterator[Path]:
    """The folders that the weights are read from. A run that saves only what learns reads its base too."""
    if origin.vision is not None:
        yield from _sources(origin.vision)
    if origin.path is not None and Path(origin.path).is_absolute():
        yield Path(origin.path).resolve()
        if (checkpoint := find_checkpoint(origin.path, "model.path")) and settings_of(checkpoint).saves_in_part:
            yield from _sources(base_of(checkpoint))


def _refuse_foreign(out: Path, names: list[str]) -> None:
    if names:
        raise InputError(f"out: {out} has other files, such as {min(names)}. Choose a new or empty folder.")


def _shards(sizes: dict[str, int], limit: float) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    room = 0.0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{index:05}-of-{len(groups):05}.safetensors": own for index, own in enumerate(groups, 1)}


def _publish(out: Path, plan: Plan, record: dict) -> None:
    """An earlier export's files go, and nothing else. The config comes last, so that half an export never loads."""
    for name, content in (plan.files | {RECORD: as_json(record)}).items():
        (out / STAGING / name).parent.mkdir(exist_ok=True)
        (out / STAGING / name).write_bytes(content)
    for name in reversed(exported_files(out)):
        (out / name).unlink(missing_ok=True)
    for name in (RECORD, *record["files"]):
        (out / name).parent.mkdir(exist_ok=True)
        (out / STAGING / name).replace(out / name)
    _set_aside_other_scores(out)


def _set_aside_other_scores(out: Path) -> None:
    """Those of the weights that were here before."""
    with suppress(OSError, ValueError, KeyError, TypeError, InputError):  # there are none, or they are someone else's
        scored = json.loads((out / "eval.json").read_bytes())
        if out.samefile(scored["model"]) and scored["fingerprint"] != origin_of(str(out)).fingerprint:
            log.info("The scores of the earlier weights are now in %s.", set_aside(out / "eval.json"))
            set_aside(out / "eval.jsonl")


def exported_files(out: Path) -> list[str]:
    try:
        record = json.loads((out / RECORD).read_bytes())
        names = record["files"] if record["written_by"] == "archspan" else []
    except (OSError, ValueError, KeyError, TypeError):  # there is none, or it is someone else's
        return []
    return [name for name in names if (out / name).parent.resolve().is_relative_to(out)]
