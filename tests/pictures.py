"""A small language model and encoder to join, and conversations about small pictures."""

import json
import random

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModel

from archspan.data.tokenizer import load_tokenizer
from tests.reference import save_reference
from tests.small import ENCODER, TEMPLATE, sentence


def save_halves(folder, language, kind="clip"):
    """The settings that join them."""
    save_reference(folder / "language", language)
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder / "language")

    torch.manual_seed(1)
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
    encoder = AutoModel.from_config(AutoConfig.for_model(kind, vision_config=dict(ENCODER), text_config=text))
    with torch.no_grad():
        for parameter in encoder.parameters():
            parameter += (0.2 if parameter.ndim == 1 else 0.02) * torch.randn_like(parameter)
    encoder.save_pretrained(folder / "encoder")
    sizes = {"size": 16, "crop_size": 16} if kind == "clip" else {"size": {"height": 16, "width": 16}}
    (folder / "encoder/preprocessor_config.json").write_text(json.dumps(sizes))
    return {"model__path": str(folder / "language"), "model__vision": str(folder / "encoder"), "model__tokenizer": None}


def write_captions(folder, share=0.6, count=150):
    """LLaVA's JSON. Some rows have no picture, and some have two."""
    draw, rows = random.Random(0), []
    for index in range(12):
        pixels = np.random.default_rng(index).integers(256, size=(14 + index, 20, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    for _ in range(count):
        images = [f"{draw.randrange(12)}.png" for _ in range(draw.choice((1, 1, 2)) * (draw.random() < share))]
        turns = [("human", "<image>" * len(images) + sentence(draw, 1)), ("gpt", sentence(draw, 2))]
        rows.append(
            {"conversations": [{"from": who, "value": text} for who, text in turns]}
            | ({"image": images} if images else {})
        )
    (folder / "captions.json").write_text(json.dumps(rows))
    return folder / "captions.json"
