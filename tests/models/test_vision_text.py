"""Idefics3 answers questions about pictures as transformers does, through SmolVLM's own processor."""

import json

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

import archspan
from archspan.config.load import load_settings
from archspan.hub import model_folder
from archspan.jobs.inputs import open_inputs
from tests.pictures import write_captions

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def test_greedy_text_agrees_in_a_batch_with_one_picture_none_and_two(tmp_path):
    original = model_folder("HuggingFaceTB/SmolVLM-256M-Instruct", key="model.path", weights=False)
    config = AutoConfig.from_pretrained(original)
    config.text_config.update(SMALL | {"num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.3})
    config.vision_config.update(SMALL)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    processor = AutoProcessor.from_pretrained(original, backend="pil", size={"longest_edge": 512})
    for own in (model, processor):
        own.save_pretrained(tmp_path / "model")

    write_captions(tmp_path)
    rows, expected = [], []
    for names in (["1.png"], [], ["2.png", "3.png"]):
        parts = [
            *({"type": "image", "path": str(tmp_path / name)} for name in names),
            {"type": "text", "text": "What?"},
        ]
        rows.append(turns := [{"role": "user", "content": parts}])
        given = processor.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
        new = model.generate(**given, max_new_tokens=8, do_sample=False)[0, given["input_ids"].shape[1] :]
        expected.append(processor.decode(new, skip_special_tokens=True))
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in rows))
    asked = {"model.path": tmp_path / "model", "data.path": tmp_path / "rows.jsonl", "train.precision": "fp32"}
    batch = {"ranks": 1, "out": tmp_path / "answers", "generate": {"max_tokens": 8, "batch": 3}}
    assert archspan.generate(None, asked | batch) == expected
    assert len(set(expected)) == 3

    written = {"data.path": tmp_path / "answers/generations.jsonl", "data.seq_len": 512}
    (sample,) = open_inputs(load_settings(None, asked | written)).data.sources[0]
    assert (len(sample.lengths), len(sample.images)) == (3, 3)
    assert processor.decode(given["input_ids"][0]) in processor.decode(sample.tokens)
