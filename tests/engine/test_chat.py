"""A packed batch of conversations has the loss of those conversations, run one by one in transformers."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import archspan
from tests.small import QWEN3, column, metrics, run_settings

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_packed_conversations_give_the_loss_of_each_alone(assets, tmp_path):
    rows = (assets / "data/gsm8k/train.jsonl").read_text().splitlines()[:7]
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(MODEL),
    )
    total, count = 0, 0
    for row in map(json.loads, rows):
        prompt = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["question"]}], add_generation_prompt=True
        )
        answer = tokenizer.encode(row["answer"] + "<|im_end|>")
        with torch.no_grad():
            logits = model(torch.tensor([prompt["input_ids"] + answer])).logits[0, -len(answer) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum").item()
        count += len(answer)

    settings = {"data.path": assets / "data/gsm8k/train.jsonl", "data.limit": len(rows), "data.seq_len": 768}
    settings |= {"train.epochs": 1, "train.precision": "fp32", "checkpoint.save": False, "out": tmp_path}
    archspan.train("lora", settings)  # whose first step is the base model's
    (line,) = metrics(tmp_path)
    assert line["samples"] < len(rows) / 2
    assert line["loss"] == pytest.approx(total / count, rel=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "chat/drone_training.jsonl",
        "chat/dummy_conversation.json",
        "chat/seed_tasks.jsonl",
        "chat/toy_chat_fine_tuning.jsonl",
        "gsm8k/train.jsonl",
        "gsm8k/test.jsonl",
    ],
)
def test_real_chat_files_train(name, assets, tmp_path):
    small = QWEN3 | {"num_hidden_layers": 1, "num_attention_heads": 2}
    settings = run_settings(tmp_path, assets / "data" / name, small, data__seq_len=6144, data__overlong="drop")
    archspan.train(None, settings | {"train.global_batch": 1, "optimizer.lr": 0.01})
    losses = column(tmp_path, "loss")
    assert losses[-1] < losses[0] - 0.5
