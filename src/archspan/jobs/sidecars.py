"""The small files that travel with weights: configs, tokenizer and chat template."""

import json
import tempfile
from pathlib import Path

from archspan.checkpoint.joining import taking_parts
from archspan.checkpoint.model import StoredModel
from archspan.data.tokenizer import load_chat_template, load_tokenizer
from archspan.disk import as_json
from archspan.hub import VOCABULARY_FILES, model_folder
from archspan.jobs.inputs import Inputs
from archspan.quant.description import MODELOPT_FILE

TOKENIZER_FILES = (
    "tokenizer*.json",
    *VOCABULARY_FILES,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


def checkpoint_files(inputs: Inputs) -> tuple[dict[str, bytes], str | None]:
    """Also the tokenizer's name, where its files are left out because they are not needed or would take a download."""
    name, template = inputs.model.tokenizer, inputs.settings.data.chat_template
    at_hand = name is not None and name != "bytes" and (Path(name).is_dir() or inputs.tokenizer.loaded is not None)
    if at_hand or template:
        return config_files(inputs.model) | tokenizer_files(inputs.model, template), None
    return config_files(inputs.model), name


def config_files(model: StoredModel) -> dict[str, bytes]:
    files = _read(model.folder, ("generation_config.json", "*processor_config.json")) if model.folder else {}
    if model.decoder.vision and "processor_config.json" in files:  # an override may have changed a tile's tokens
        files["processor_config.json"] = as_json(
            json.loads(files["processor_config.json"]) | model.decoder.vision.processor_fields()
        )
    if (quantization := model.decoder.quantization) and quantization.flavor == "modelopt":
        files[MODELOPT_FILE] = as_json(quantization.as_modelopt_file())
    return files | {"config.json": as_json(model.fields)}


def tokenizer_files(model: StoredModel, chat_template: str | None) -> dict[str, bytes]:
    """As their authors wrote them, but for the template that `data.chat_template` names."""
    files = _tokenizer_files(model.tokenizer)
    if chat_template is None:
        return files
    files = {file: content for file, content in files.items() if "chat_template" not in file}
    config = json.loads(files.get("tokenizer_config.json", "{}"))
    if config.pop("chat_template", None) is not None:
        files["tokenizer_config.json"] = as_json(config)
    templates = load_chat_template(chat_template)
    for use, text in (templates if isinstance(templates, dict) else {"default": templates}).items():
        file = "chat_template.jinja" if use == "default" else f"additional_chat_templates/{use}.jinja"
        files[file] = (taking_parts(text) if model.decoder.vision else text).encode()
    return files


def _tokenizer_files(name: str | None) -> dict[str, bytes]:
    """Empty for a folder that has no tokenizer."""
    if name is None:
        return {}
    if name != "bytes":
        return _read(model_folder(name, key="model.tokenizer", weights=False), TOKENIZER_FILES)
    with tempfile.TemporaryDirectory() as folder:
        load_tokenizer(name).save_pretrained(folder)
        return _read(Path(folder), TOKENIZER_FILES)


def _read(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for pattern in patterns for path in folder.glob(pattern)}
