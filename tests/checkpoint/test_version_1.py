"""Runs that archspan 0.1.0 wrote in format version 1 carry on. Never write `version-1/` again: users have such runs.

Both stopped after three of six steps on a blend of text, conversations and a pair from `archspan tokenize`. `adamw` had
tp = 2, and `lora-muon` has to draw its base from the seed again. `unbroken.json` is from runs that did not stop.
"""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import archspan
from tests.generating import our_logits
from tests.jobs.running import record
from tests.small import column, distance

FIXTURE = Path(__file__).parent / "version-1"
UNBROKEN = json.loads((FIXTURE / "unbroken.json").read_text())


def resume(folder, run, layout):
    with chdir(folder):
        archspan.train(f"{run}/config.toml", {"layout": None} | layout)


@pytest.mark.parametrize("run", UNBROKEN)
@pytest.mark.parametrize(("ranks", "layout"), [(1, {}), (2, {"layout.pp": 2}), (3, {"layout.shard": "full"})])
def test_it_resumes_on_any_layout_with_the_losses_of_an_unbroken_run(run, ranks, layout, pool, tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "copy")
    pool.run(ranks, resume, folder, run, layout)
    assert [own["from_step"] for own in record(folder / run)["layouts"]] == [0, 3]
    for key, expected in UNBROKEN[run].items():
        assert column(folder / run, key) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("run", UNBROKEN)
def test_it_exports_without_its_data(run, tmp_path):
    out, tokens = archspan.export(None, {"model.path": FIXTURE / run, "out": tmp_path}), list(b"the quick")
    logits = AutoModelForCausalLM.from_pretrained(out)(torch.tensor([tokens])).logits[0]
    assert distance(our_logits(FIXTURE / run, tokens), logits) < 1e-5
