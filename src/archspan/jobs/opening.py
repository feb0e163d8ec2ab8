"""What the verbs share in opening a model: its form, its place on the ranks, its tokenizer and its data."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedTokenizerBase

from archspan.checkpoint.model import StoredModel, open_finished_model
from archspan.config.nearest import check_layout
from archspan.config.quantize import QuantizeSettings
from archspan.config.rules import Placement
from archspan.config.schema import Precision, Settings
from archspan.data.images import Imaging
from archspan.data.stream import Data, open_data
from archspan.data.tokenizer import load_tokenizer
from archspan.errors import InputError
from archspan.hub import model_folder
from archspan.jobs.teacher import require_no_draft


@dataclass
class LazyTokenizer:
    """Mock and indexed data never ask for it, and so need no download."""

    model: StoredModel
    loaded: PreTrainedTokenizerBase | None = None

    def __call__(self) -> PreTrainedTokenizerBase:
        if self.loaded is None:
            self.loaded = tokenizer_of(self.model)
        return self.loaded


def open_to_run(settings: Settings) -> StoredModel:
    """For `eval` and `generate`."""
    model = require_no_draft(open_finished_model(settings.model, settings.seed))
    as_quantized(model, settings)
    return model


def open_to_quantize(settings: Settings) -> tuple[StoredModel, StoredModel]:
    """The original, and what is to become of it."""
    original = open_finished_model(settings.model, settings.seed)
    if original.decoder.quantization:
        raise InputError(
            f"model.path is in {original.decoder.quantization.scheme.format} already. Start from the unquantized "
            "model; `archspan export` with quantize.flavor changes only the files."
        )
    return original, require_no_draft(original).quantized(settings.quantize or QuantizeSettings())


def as_quantized(model: StoredModel, settings: Settings) -> StoredModel:
    """For the verbs that quantize nothing: `[quantize]` may only describe the model, or change its flavor."""
    if settings.quantize and model.decoder.quantization is None:
        raise InputError("[quantize] is set, but model.path is not quantized. `archspan quantize` does that.")
    return model.quantized(settings.quantize) if settings.quantize else model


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


def data_for(tokenizer: LazyTokenizer, settings: Settings, whole: bool = False) -> Data:
    model, seed = tokenizer.model, settings.seed
    words, imaging = model.decoder.sizes.vocabulary, imaging_of(model)
    return open_data(settings.data, tokenizer=tokenizer, vocab_size=words, seed=seed, imaging=imaging, whole=whole)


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


def precision_of(settings: Settings) -> Precision:
    return settings.train.precision or ("bf16" if torch.cuda.is_available() else "fp32")
