"""Each vision-language family computes what transformers computes."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from archspan import InputError
from archspan.checkpoint.model import open_model
from archspan.config.schema import ModelSettings
from archspan.data.sample import IGNORED, Image, Sample
from archspan.models.config import decoder_of, overridden
from tests.generating import opened, our_logits
from tests.reference import gradients_of, loss_and_gradients, open_engine
from tests.small import ENCODER, GRANITE_MOE, LLAMA, QWEN3, distance, worst

TOKEN = 260
CLIP, SIGLIP = (ENCODER | {"model_type": f"{kind}_vision_model"} for kind in ("clip", "siglip"))
LLAVA = {"model_type": "llava", "image_token_index": TOKEN, "text_config": LLAMA}
MODELS = {
    "llava-clip": LLAVA | {"vision_config": CLIP},
    "llava-clip-whole": LLAVA
    | {"vision_config": CLIP, "vision_feature_layer": 3, "vision_feature_select_strategy": "full"}
    | {"multimodal_projector_bias": False, "projector_hidden_act": "silu"},
    "llava-siglip-tied": LLAVA
    | {"vision_config": SIGLIP | {"image_size": 18}, "text_config": QWEN3, "vision_feature_select_strategy": "full"},
    "idefics3": {"model_type": "idefics3", "image_token_id": TOKEN, "text_config": LLAMA, "vision_config": ENCODER},
}


@pytest.fixture(params=MODELS)
def reference(request, tmp_path):
    torch.manual_seed(0)
    fields = {key: dict(value) if isinstance(value, dict) else value for key, value in MODELS[request.param].items()}
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**fields, pad_token_id=0))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (0.2 if parameter.ndim == 1 else 0.02) * torch.randn_like(parameter)
    model.save_pretrained(tmp_path, save_original_format="whole" not in request.param)
    return model


def sample_with(vision, tiles_of_images, seed):
    draw, side, tokens, images = np.random.default_rng(seed), vision.own.image_size, [], []
    for tiles in tiles_of_images:
        spans = []
        for _ in range(tiles):
            tokens += draw.integers(256, size=draw.integers(1, 4)).tolist()
            spans.append(range(len(tokens), len(tokens) + vision.tokens_per_tile))
            tokens += [TOKEN] * vision.tokens_per_tile
        pixels = draw.normal(size=(tiles, 3, side, side)).astype(np.float32)
        images.append(Image(tuple(spans), pixels.copy))
    tokens = np.array(tokens + draw.integers(256, size=9).tolist())
    targets = np.where(tokens == TOKEN, IGNORED, draw.integers(256, size=len(tokens)))
    return Sample(tokens, targets, (len(tokens),), tuple(images))


def logits_of(model, sample):
    pixels = torch.cat([torch.from_numpy(image.pixels()) for image in sample.images]) if sample.images else None
    pixels = pixels[None] if sample.images and model.config.model_type == "idefics3" else pixels
    return model(input_ids=torch.from_numpy(sample.tokens)[None], pixel_values=pixels).logits[0]


def test_logits_agree_in_one_pass_and_through_the_cache(reference, tmp_path):
    sample = sample_with(opened(tmp_path).decoder.vision, [2, 1], 0)
    assert distance(our_logits(tmp_path, sample.tokens, (1, 2), sample.images), logits_of(reference, sample)) < 1e-4


def test_loss_and_gradients_agree(reference, tmp_path):
    vision, engine = (
        open_model(ModelSettings(path=str(tmp_path)), 0).decoder.vision,
        open_engine({"model.path": tmp_path, "train.micro_batch": 2}),
    )
    samples = [sample_with(vision, tiles, seed) for seed, tiles in enumerate(([1], [3, 1], [], [], [1]))]
    logits, targets = (
        torch.cat([logits_of(reference, s) for s in samples]),
        np.concatenate([s.targets for s in samples]),
    )
    (expected := torch.nn.functional.cross_entropy(logits, torch.from_numpy(targets))).backward()
    loss, gradients = loss_and_gradients(engine, samples)
    assert distance(loss, expected) < 1e-5
    assert worst(gradients, {vision.usual_name(name): own for name, own in gradients_of(reference).items()}) < 1e-4


def test_an_encoder_is_cut_to_its_first_layers(reference, tmp_path):
    cut = {"vision_config": {"num_hidden_layers": 2}} | (
        {"vision_feature_layer": 1} if "llava" in reference.config.model_type else {}
    )
    model = open_model(ModelSettings(path=str(tmp_path), config=cut), 0)
    assert model.random.shapes.keys() < model.weights().shapes.keys()


def test_an_override_changes_only_what_it_names_in_a_half():
    fields = overridden(
        MODELS["llava-clip"], {"text_config": {"num_hidden_layers": 2}, "vision_config": {"patch_size": 8}}
    )
    assert fields["text_config"] == LLAMA | {"num_hidden_layers": 2}
    assert decoder_of(fields).vision.tokens_per_tile == 4
    with pytest.raises(InputError, match=r"vision_config\.patch_sise .* patch_size"):
        overridden(fields, {"vision_config": {"patch_sise": 8}})


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"vision_feature_layer": [-2, -1]}, "vision_feature_layer"),
        ({"vision_config": CLIP | {"attention_dropout": 0.1}}, "attention_dropout"),
        ({"vision_config": {"model_type": "pixtral"}}, "vision_config.model_type"),
        ({"text_config": LLAMA | {"model_type": "gemma"}}, "text_config.model_type"),
        ({"text_config": GRANITE_MOE | {"logits_scaling": 6.0}}, "multipliers"),
        ({"image_token_index": 999}, "image_token_id"),
    ],
)
def test_what_is_not_computed_is_refused_by_its_field(change, field):
    with pytest.raises(InputError, match=field):
        decoder_of(MODELS["llava-clip"] | change)
