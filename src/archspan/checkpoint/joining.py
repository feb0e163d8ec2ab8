"""`model.vision`: a language model and an image encoder as one LLaVA, with the files that its processor loads from."""

import json
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from archspan.errors import InputError
from archspan.hub import model_folder, model_tokenizer
from archspan.models.config import Fields, decoder_of, read_fields
from archspan.models.vision import Vision

IMAGE_TOKEN = "<image>"
ENCODERS = {"clip": "clip_vision_model", "siglip": "siglip_vision_model"}
ROW_MULTIPLE = 64  # of a vocabulary that has to grow

# A language model's template takes each turn as a string, and a processor gives it lists of parts.
FLATTEN = (
    "{%- set flat = namespace(turns=[], text='') -%}{%- for turn in messages -%}"
    "{%- if turn.content is string or not turn.content -%}{%- set flat.turns = flat.turns + [turn] -%}{%- else -%}"
    "{%- set flat.text = '' -%}{%- for part in turn.content -%}"
    "{%- set flat.text = flat.text + (part.text if part.type == 'text' else '" + IMAGE_TOKEN + "\\n') -%}{%- endfor -%}"
    "{%- set flat.turns = flat.turns + [dict(turn, content=flat.text)] -%}{%- endif -%}{%- endfor -%}"
    "{%- set messages = flat.turns %}"
)


class Joined(NamedTuple):
    fields: Fields
    files: tempfile.TemporaryDirectory[str]  # the tokenizer, the processor and the generation config


def join(text: Fields, folder: Path | None, tokenizer: str | None, encoder: str) -> Joined:
    """`folder` and `tokenizer` are the language model's."""
    if "vision_config" in text:
        raise InputError(f"model.vision = {encoder!r}, but model.path has an encoder already. Unset model.vision.")
    if text.get("quantization_config"):
        raise InputError("model.vision joins an encoder to an unquantized model. Join and train first, then quantize.")
    if tokenizer in (None, "bytes"):
        raise InputError("model.vision needs a tokenizer's files. Name a hub id or a folder in model.tokenizer.")
    files = (path for place in (folder, tokenizer, encoder) if place for path in Path(place).glob("*.j*"))
    return _joined(json.dumps(text), folder, tokenizer, encoder, frozenset(path.lstat().st_ctime_ns for path in files))


def taking_parts(template: str) -> str:
    """A chat template that renders a turn's parts, if this one wants strings."""
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "words"}]}
    try:
        (text,), _ = render_jinja_template([[turn]], chat_template=template, bos_token="", eos_token="")
    except (TemplateError, TypeError):
        return FLATTEN + template
    return template if IMAGE_TOKEN in text and "'type'" not in text else FLATTEN + template


@cache
def _joined(text_json: str, folder: Path | None, tokenizer_name: str, encoder: str, _times: frozenset[int]) -> Joined:
    """Its files last as long as the process. They are made anew once a local config or template has changed."""
    text, source = json.loads(text_json), model_folder(encoder, key="model.vision", weights=False)
    vision, files = _encoder_fields(source), tempfile.TemporaryDirectory(prefix="archspan-joined-")
    tokenizer = model_tokenizer(tokenizer_name, key="model.tokenizer")
    tokenizer.add_tokens([IMAGE_TOKEN], special_tokens=True)
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = taking_parts(tokenizer.chat_template)
    tokenizer.save_pretrained(files.name)

    language, token = decoder_of(text), tokenizer.convert_tokens_to_ids(IMAGE_TOKEN)
    vocabulary, clip = language.sizes.vocabulary, vision["model_type"] == ENCODERS["clip"]
    fields = {
        "model_type": "llava",
        "text_config": text
        | {"vocab_size": vocabulary if token < vocabulary else (token // ROW_MULTIPLE + 1) * ROW_MULTIPLE},
        "vision_config": vision,
        "image_token_index": token,
        "vision_feature_select_strategy": "default" if clip else "full",  # "default" drops CLIP's class token
        "tie_word_embeddings": language.config.tie_word_embeddings,
    }
    joined = cast(Vision, decoder_of(fields).vision)
    processor = {"processor_class": "LlavaProcessor", "image_token": IMAGE_TOKEN} | joined.processor_fields()
    Path(files.name, "processor_config.json").write_text(json.dumps(processor, indent=2))
    Path(files.name, "preprocessor_config.json").write_text(json.dumps(_image_processor(source, clip), indent=2))
    if folder is not None and (folder / "generation_config.json").is_file():
        shutil.copyfile(folder / "generation_config.json", Path(files.name, "generation_config.json"))
    return Joined(fields | {"image_seq_length": joined.tokens_per_tile}, files)


def _encoder_fields(folder: Path) -> Fields:
    fields = read_fields(folder / "config.json", "model.vision")
    if (kind := fields.get("model_type")) in ENCODERS:
        fields = fields.get("vision_config", {}) | {"model_type": ENCODERS[kind]}
    elif kind not in ENCODERS.values():
        raise InputError(f"model.vision is a {kind!r} model. Name a CLIP or a SigLIP, or the vision half of one.")
    return fields | ({"vision_use_head": False} if fields["model_type"] == ENCODERS["siglip"] else {})


def _image_processor(folder: Path, clip: bool) -> Fields:
    """As transformers reads it: the processor's own entry wins over a file that an older save left beside it."""
    paths = folder / "processor_config.json", folder / "preprocessor_config.json"
    processor, alone = (read_fields(path, "model.vision") if path.is_file() else {} for path in paths)
    if not (fields := processor.get("image_processor") or alone):
        raise InputError(f"model.vision: {folder} has no preprocessor_config.json. Save its image processor there.")
    fields.pop("feature_extractor_type", None)
    kind = "CLIPImageProcessor" if clip else "SiglipImageProcessor"
    return fields | {"image_processor_type": kind, "processor_class": "LlavaProcessor"}
