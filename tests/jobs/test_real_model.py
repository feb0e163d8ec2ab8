"""A published model from the hub, through training and export, into transformers."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import archspan
from archspan.hub import model_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def original(assets):
    return model_folder(MODEL, key="model.path")


@pytest.fixture(autouse=True)
def without_leftovers(tmp_path):
    yield
    shutil.rmtree(tmp_path)  # gigabytes


def test_exported_untrained_every_tensor_is_bit_for_bit_the_original(original, tmp_path):
    run = {"model.path": MODEL, "out": tmp_path / "run", "data.path": "mock", "train.steps": 0, "ranks": 1}
    archspan.train(None, run)
    expected = load_file(original / "model.safetensors")
    for source in (MODEL, tmp_path / "run"):
        exported = load_file(
            archspan.export(None, {"model.path": source, "out": tmp_path / "out"}) / "model.safetensors"
        )
        assert exported.keys() == expected.keys()
        assert all(exported[name].view(torch.uint8).equal(expected[name].view(torch.uint8)) for name in expected)


def test_fine_tuned_on_shakespeare_it_loads_in_transformers_and_is_better_on_unseen_lines(original, assets, tmp_path):
    text = (assets / "data/shakespeare/input.txt").read_text()
    (tmp_path / "seen.txt").write_text(text[:200_000])
    run = {"model.path": MODEL, "out": tmp_path / "run", "data.path": tmp_path / "seen.txt", "data.seq_len": 64}
    archspan.train(None, run | {"train.steps": 5, "train.global_batch": 3, "optimizer.lr": 1e-4, "ranks": 1})
    out = archspan.export(None, {"model.path": tmp_path / "run", "out": tmp_path / "out"})

    before, after = (AutoTokenizer.from_pretrained(folder) for folder in (original, out))
    turn = [{"role": "user", "content": "Who art thou?"}]
    assert after.apply_chat_template(turn, tokenize=False) == before.apply_chat_template(turn, tokenize=False)
    unseen = torch.tensor(after.encode(text[-4000:])[:768]).view(6, 128)
    assert unseen.flatten().tolist() == before.encode(text[-4000:])[:768]
    with torch.no_grad():
        models = (AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in (original, out))
        old, new = (model(unseen, labels=unseen).loss.item() for model in models)
    print(f"The loss on unseen lines went from {old:.3f} to {new:.3f}.")
    assert new < old - 0.05
