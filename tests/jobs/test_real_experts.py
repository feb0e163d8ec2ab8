"""A published mixture of experts from the hub."""

import gzip
import shutil

import pytest
import torch
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer

import archspan
from archspan.checkpoint.tensors import weight_files
from archspan.data.sample import Sample
from archspan.hub import model_folder
from tests.reference import open_engine

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.fixture(scope="module")
def original(assets):
    return model_folder(MODEL, key="model.path")


def test_its_loss_on_the_first_2048_tokens_of_wikitext_is_that_of_transformers(original, assets):
    text = gzip.decompress((assets / "data/wikitext2/test.txt.gz").read_bytes()).decode()
    tokens = torch.tensor(AutoTokenizer.from_pretrained(original).encode(text[:60_000])[:2048]).view(2, 1024)
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    with torch.no_grad():
        expected = sum(model(row[None], labels=row[None]).loss.item() for row in tokens) / len(tokens)
    del model

    engine = open_engine({"model.path": original, "lora": {"rank": 1, "targets": ["q_proj"]}})  # so no moments
    samples = [Sample(row[:-1].numpy(), row[1:].numpy(), (1023,)) for row in tokens]
    loss = engine.mean_loss(engine.loader.batches(samples.__getitem__, [range(len(samples))]))
    print(f"{loss:.6f} against {expected:.6f}")
    assert loss == pytest.approx(expected, rel=1e-5)


def test_its_export_is_bit_for_bit_the_original(original, tmp_path):
    def opened(folder):
        files = [safe_open(path, "pt") for path in weight_files(folder)]
        return {name: file for file in files for name in file.keys()}  # noqa: SIM118

    ours, theirs = opened(archspan.export(None, {"model.path": MODEL, "out": tmp_path / "out"})), opened(original)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert ours[name].get_tensor(name).view(torch.uint8).equal(theirs[name].get_tensor(name).view(torch.uint8))
    shutil.rmtree(tmp_path)  # gigabytes
