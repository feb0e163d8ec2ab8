"""Faults that training stacks are known for, which give no error and which no feature's own tests would show."""

import sys
import tomllib

import pytest
import tomli_w
import torch
from tokenizers.processors import TemplateProcessing

import archspan
from archspan.checkpoint.model import open_model
from archspan.config.load import load_settings
from archspan.data.sample import IGNORED
from archspan.data.tokenizer import load_tokenizer
from archspan.models.config import decoder_of
from archspan.models.eagle3 import checked_taps
from archspan.nn.block import FROZEN
from archspan.recipes import recipe_files
from archspan.submission import JobFiles
from tests.data.reading import END, all_ids, conversations, opened, write_jsonl
from tests.pictures import save_halves
from tests.quantized import CONFIGS, on_text, write_mmlu
from tests.reference import (
    gradients_of,
    loss_and_gradients,
    open_engine,
    random_samples,
    reference_loss,
    save_reference,
)
from tests.small import QWEN3, TEMPLATE, distance, worst

EXCHANGE = {"prompt": "a", "completion": "b"}


def with_begin_token():
    """Like Llama's, both it and its template add one."""
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.chat_template = "{{ bos_token }}" + TEMPLATE
    return tokenizer


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_a_micro_batch_without_a_target_counts_for_nothing_and_a_step_without_one_is_finite(kind, tmp_path):
    model, samples = save_reference(tmp_path, CONFIGS[kind]), random_samples([(9,), (20,), (5, 6)])
    samples[1].targets[:] = IGNORED
    engine = open_engine({"model.path": tmp_path, "train.micro_batch": 1, "train.balance_loss": 0})
    loss, gradients = loss_and_gradients(engine, samples)
    (expected := reference_loss(model, samples)).backward()
    assert distance(loss, expected) < 1e-5
    assert worst(gradients, gradients_of(model)) < 1e-4

    loss, gradients = loss_and_gradients(engine, samples[1:2])
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients.values())


def test_the_cache_follows_the_tokenizer_and_the_template_under_the_same_names(tmp_path):
    text, chat = write_jsonl(tmp_path / "text.jsonl", ["one"]), write_jsonl(tmp_path / "chat.jsonl", [EXCHANGE])
    (other := load_tokenizer("bytes")).add_tokens(["one"])
    assert [all_ids(text), all_ids(text, other)] == [[*b"one", END], [257, END]]
    for mark in ":=":
        (tmp_path / "own.jinja").write_text(TEMPLATE.replace(":", mark))
        ((tokens, _),) = conversations(opened(chat, chat_template=str(tmp_path / "own.jinja")).sources[0])
        assert tokens[:3] == [*f"u{mark}a".encode()]


def test_a_conversation_has_one_begin_token_in_training_and_in_generation(tmp_path):
    prompt = [257, *b"u:a", END, *b"a:"]
    data = opened(write_jsonl(tmp_path / "chat.jsonl", [EXCHANGE]), with_begin_token())
    ((tokens, _),) = conversations(data.sources[0])
    assert tokens[: len(prompt) + 1] == [*prompt, *b"b"]

    model = save_reference(tmp_path / "model", CONFIGS["llama"])
    with_begin_token().save_pretrained(tmp_path / "model")
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)[0, len(prompt) :]
    asked = {"prompt": "a", "chat": True, "max_tokens": 12}
    (text,) = archspan.generate(None, {"model.path": tmp_path / "model", "train.precision": "fp32", "generate": asked})
    assert text == with_begin_token().decode(expected, skip_special_tokens=True)


def test_a_model_that_always_gives_one_letter_is_called_out(tmp_path, capsys):
    model = save_reference(tmp_path / "model", CONFIGS["llama"])
    model.lm_head.weight.data[:] = 0  # all four letters tie
    model.save_pretrained(tmp_path / "model")
    questions = write_mmlu(tmp_path / "mmlu", [("anatomy", 20)])
    result = archspan.eval(None, on_text(tmp_path / "model", questions, eval__shots=0))
    assert result["answers"] == {"A": 1, "B": 0, "C": 0, "D": 0}
    assert "Warning: The model answers A to 100%" in capsys.readouterr().out


@pytest.mark.parametrize("layers", range(4, 10))
def test_a_drafts_default_layers_are_in_range_for_a_shallow_target(layers):
    low, middle, high = checked_taps([], decoder_of(QWEN3 | {"num_hidden_layers": layers}))
    assert 0 < low < middle < high < layers


def test_no_recipe_names_a_sites_partition_account_or_image():
    for name, path in recipe_files().items():
        table = tomllib.loads(path.read_text())
        for own in (table, *table.get("steps", ())):
            assert not own.get("cluster", {}).keys() & {"partition", "account", "container", "mounts"}, name


def test_a_job_that_starts_later_runs_the_code_that_was_submitted(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (plugin := tmp_path / "code/own_plugin.py").write_text("VERSION = 'submitted'")
    monkeypatch.syspath_prepend(plugin.parent)
    monkeypatch.setenv("PYTHONPATH", str(plugin.parent))
    steps = [
        {"name": "edit", "verb": "run", "command": f"echo \"VERSION = 'edited since'\" > {plugin}"},
        {
            "name": "use",
            "verb": "run",
            "command": [sys.executable, "-c", "import own_plugin as p; print(p.VERSION)"],
        },
    ]
    table = {"out": str(tmp_path / "out"), "plugins": ["own_plugin"], "steps": steps}
    (tmp_path / "job.toml").write_text(tomli_w.dumps(table))
    archspan.submit(tmp_path / "job.toml", wait=True)
    assert "edited since" in plugin.read_text()
    assert JobFiles(tmp_path / "out", "use").log.read_text().split()[-1] == "submitted"


@pytest.mark.parametrize("kind", [*CONFIGS, "vision"])
def test_a_frozen_model_has_no_tensor_but_its_weights_which_could_stay_on_the_cpu(kind, tmp_path):
    if kind == "vision":
        halves = {key.replace("__", "."): value for key, value in save_halves(tmp_path, QWEN3).items()}
        decoder = open_model(load_settings(None, halves).model, 0).decoder
    else:
        decoder = decoder_of(CONFIGS[kind])
    blocks = [*decoder.blocks(FROZEN), *(decoder.vision.blocks(FROZEN) if decoder.vision else ())]
    for module in (module for block in blocks for module in block.modules()):
        assert not [*module.buffers(), *filter(torch.is_tensor, vars(module).values())], module
