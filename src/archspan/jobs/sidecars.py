"""The small files that travel with weights: config, generation config, tokenizer and chat template."""

import json
import tempfile
from pathlib import Path

from archspan.checkpoint.model import StoredModel
from archspan.data.tokenizer import load_tokenizer
from archspan.hub import model_folder

TOKENIZER_FILES = (
    "tokenizer*.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


def config_files(model: StoredModel) -> dict[str, bytes]:
    files = _read(model.folder, ("generation_config.json",)) if model.folder else {}
    return files | {"config.json": json.dumps(model.fields, indent=2).encode() + b"\n"}


def tokenizer_files(name: str | None) -> dict[str, bytes]:
    """As their authors wrote them. Empty for a folder that has no tokenizer."""
    if name is None:
        return {}
    if name != "bytes":
        return _read(model_folder(name, key="model.tokenizer", weights=False), TOKENIZER_FILES)
    with tempfile.TemporaryDirectory() as folder:
        load_tokenizer(name).save_pretrained(folder)
        return _read(Path(folder), TOKENIZER_FILES)


def _read(folder: Path, patterns: tuple[str, ...]) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for pattern in patterns for path in folder.glob(pattern)}
