"""Made-up images and conversations with the sizes of LLaVA's, and LLaVA-1.5-7B without weights.

    python benchmarks/captions.py FOLDER [--images N]

Writes FOLDER/images, FOLDER/model, and two files in LLaVA's JSON with a row for each image. A row's answers have a
log-normal number of tokens: in captions.json with a median of 24 and a sigma of 0.5, in conversations.json with 250
and 0.6, and at most 1,200. A question of 10 tokens comes before every 100 or fewer of them. An image has 336 to 500
pixels a side and about 30 to 55 kB. Everything is seeded.
"""

import argparse
import json
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

LENGTHS = {"captions": (24, 0.5), "conversations": (250, 0.6)}  # median and sigma
LONGEST, QUESTION, ANSWER = 1200, 10, 100
MARKS = ["<unk>", "<s>", "</s>", "USER:", "ASSISTANT:"]
WORDS = [f"w{number}" for number in range(32000 - len(MARKS))]  # each is one token

CONFIG = {
    "architectures": ["LlavaForConditionalGeneration"],
    "model_type": "llava",
    "dtype": "bfloat16",
    "image_token_index": 32000,
    "pad_token_id": 32001,
    "projector_hidden_act": "gelu",
    "tie_word_embeddings": False,
    "vision_feature_layer": -2,
    "vision_feature_select_strategy": "default",
    "text_config": {
        "model_type": "llama",
        "vocab_size": 32064,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    "vision_config": {
        "model_type": "clip_vision_model",
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 336,
        "patch_size": 14,
    },
}
FILES = {
    "config.json": CONFIG,
    "preprocessor_config.json": {
        "image_processor_type": "CLIPImageProcessor",
        "size": {"shortest_edge": 336},
        "crop_size": {"height": 336, "width": 336},
    },
    "processor_config.json": {
        "processor_class": "LlavaProcessor",
        "image_token": "<image>",
        "patch_size": 14,
        "num_additional_image_tokens": 1,
        "vision_feature_select_strategy": "default",
    },
    "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>", "pad_token": "<pad>"},
}
TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role | upper }}: "
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ '</s>' if message.role == 'assistant' else ' ' }}{% endfor %}{{ 'ASSISTANT: ' if add_generation_prompt }}"
)


def write_model(folder):
    for name, fields in FILES.items():
        (folder / name).write_text(json.dumps(fields, indent=2))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(MARKS + WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<s>", "</s>", "<image>", "<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def write_image(path):
    """Noise at several scales, which compresses about as well as a photograph."""
    draw = np.random.default_rng(int(path.stem))
    width, height = draw.integers(336, 501, 2).tolist()
    image = Image.new("RGB", (1, 1), "gray")
    for scale, share in ((64, 1), (16, 0.35), (4, 0.25), (1, 0.12)):
        noise = Image.fromarray(draw.integers(256, size=(height // scale, width // scale, 3), dtype=np.uint8))
        image = Image.blend(image.resize(noise.size, Image.Resampling.BILINEAR), noise, share)
    image.save(path, quality=82)


def rows(names, median, sigma):
    draw = np.random.default_rng(0)

    def words(count):
        return " ".join(WORDS[int(len(WORDS) ** power) - 1] for power in draw.random(count))  # by Zipf's law

    for name in names:
        length, turns = int(np.clip(round(median * draw.lognormal(0, sigma)), 1, LONGEST)), []
        for start in range(0, length, ANSWER):
            turns.append({"from": "human", "value": ("" if start else "<image>\n") + words(QUESTION)})
            turns.append({"from": "gpt", "value": words(min(ANSWER, length - start))})
        yield {"image": name, "conversations": turns}


def build(folder, images):
    for name in ("images", "model"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    names = [f"images/{number}.jpg" for number in range(images)]
    with ProcessPoolExecutor() as pool:
        list(pool.map(write_image, (folder / name for name in names), chunksize=16))
    write_model(folder / "model")
    for name, distribution in LENGTHS.items():
        (folder / f"{name}.json").write_text(json.dumps(list(rows(names, *distribution))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=2048)
    build(**vars(parser.parse_args()))
