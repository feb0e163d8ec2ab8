"""`archspan export`: any model or run to a Hugging Face folder. No model is built."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console

from archspan.checkpoint.model import (
    StoredModel,
    base_of,
    find_checkpoint,
    is_gone,
    open_finished_model,
    open_model,
    settings_of,
)
from archspan.checkpoint.quantized import Packed, packing_of
from archspan.checkpoint.tensors import Tensors
from archspan.config.schema import ModelSettings, Settings
from archspan.disk import as_json
from archspan.engine.engine import DTYPES
from archspan.errors import InputError
from archspan.jobs.launch import launch
from archspan.jobs.model_folder import Plan, claimed, plan_of, write_folder
from archspan.jobs.opening import as_quantized
from archspan.jobs.sidecars import tokenizer_files
from archspan.parallel.group import Group
from archspan.parallel.world import World

log = logging.getLogger(__name__)


def export(settings: Settings) -> Path:
    return Path(launch(settings, _prepared, _export_on_rank, ranks=1))


@contextmanager
def _prepared(settings: Settings, ranks: int, per_node: int) -> Iterator[None]:
    out, model = settings.out_folder, open_finished_model(settings.model, settings.seed)
    with claimed(out, model.origin, _plan(model, settings, ranks, None)):
        yield


def _export_on_rank(settings: Settings, world: World, console: Console, prepared: None) -> str:
    out, model = settings.out_folder, open_finished_model(settings.model, settings.seed)
    write_folder(out, as_quantized(model, settings), _plan(model, settings, world.size, world.hosts), world)
    return str(out)


def _plan(model: StoredModel, settings: Settings, ranks: int, hosts: Group | None) -> Plan:
    if settings.export.adapter:
        return _adapter_plan(model, settings, hosts)
    written, weights = as_quantized(model, settings), model.weights(hosts)
    if written.decoder.quantization is None:
        return plan_of(model, weights, None, settings, ranks)
    dtype = settings.export.dtype and DTYPES[settings.export.dtype]
    packing = packing_of(written.decoder, dtype)
    as_it_is = model.packed() if packing == packing_of(model.decoder) else None
    return plan_of(written, weights, as_it_is or Packed(weights, written.decoder, packing), settings, ranks)


def _adapter_plan(model: StoredModel, settings: Settings, hosts: Group | None) -> Plan:
    files = tokenizer_files(model, settings.data.chat_template)
    checkpoint = find_checkpoint(model.origin.path, "model.path") if model.origin.path else None
    if checkpoint is None or (lora := settings_of(checkpoint).lora) is None:
        raise InputError("export.adapter = true, but model.path is not a LoRA run. Unset it to export the model.")
    base = base_of(checkpoint)
    changed = [*settings_of(checkpoint).model.config]
    if changed and base.path and not is_gone(base.path):
        theirs = open_model(ModelSettings(path=base.path, revision=base.revision), 0).fields
        changed = [key for key in changed if model.fields.get(key) != theirs.get(key)]
    if changed and base.path:
        raise InputError(
            f"export.adapter = true, but PEFT would load the base without the run's model.config.{min(changed)}. "
            "Unset it to export the merged model."
        )
    if hosts is None and base.path and find_checkpoint(base.path, "model.path"):
        log.warning("PEFT cannot read the base, %s. Export that too, and give it to PeftModel yourself.", base.path)
    if hosts is not None:
        checkpoint.verify(hosts, moments=False)
    source: Tensors = checkpoint.tensors("weights")
    for name in model.decoder.beyond_peft(list(source.shapes)):
        raise InputError(
            f"export.adapter = true, but PEFT has no place for {name}. Unset it to export the merged model."
        )
    files["adapter_config.json"] = as_json({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.path,
        "revision": base.revision,
        "r": lora.rank,
        "lora_alpha": lora.rank * lora.scale,
        "target_modules": sorted({name.split(".")[-3] for name in source.shapes}),
    })  # fmt: skip
    dtypes = dict.fromkeys(source.shapes, DTYPES[settings.export.dtype or "fp32"])
    return Plan(source, dtypes, {"adapter_model.safetensors": list(dtypes)}, "base_model.model.", files)
