"""Against speculators itself, which needs the environment that `make test-peers` builds."""

import subprocess

import numpy as np
import pytest
import torch

import archspan
from archspan.nn.cached import Cache, FillingContext
from archspan.nn.unrolled import UnrolledContext
from archspan.parallel.group import Group
from tests.generating import resident
from tests.jobs.running import ROOT
from tests.quantized import CONFIGS
from tests.reference import save_reference
from tests.small import distance, run_settings

TOKENS, STEPS = np.random.default_rng(0).integers(256, size=33), 4
SCALED = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TARGETS = {
    "qwen3": CONFIGS["deep"] | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
    "llama3": CONFIGS["llama"]
    | {
        "num_hidden_layers": 8,
        "rope_parameters": SCALED | {"rope_theta": 5e5, "original_max_position_embeddings": 16},
    },
}


def by_peer(draft, target, folder):
    np.save(folder / "tokens.npy", TOKENS)
    script = ROOT / ".venv-peers/bin/python", ROOT / "benchmarks/draft_peer.py"
    subprocess.run([*script, draft, target, folder / "tokens.npy", str(STEPS), folder / "theirs"], check=True)
    with np.load(folder / "theirs/drafted.npz") as drafted:
        return drafted["logits"], drafted["words"]


@torch.no_grad()
def by_us(draft, target):
    """The logits of the unrolled pass, and each step's likeliest tokens. Past the end it reads token 0, as they do."""
    model, count = resident(target, draft), len(TOKENS) - 1
    filling = FillingContext(Cache(1, count), [TOKENS[:-1]], [0], model.device)
    starts = torch.tensor([0, count], dtype=torch.int32, device=model.device)
    context = UnrolledContext(filling.tokens, filling.positions, [count], starts, Group())
    context.ahead = torch.from_numpy(np.pad(TOKENS[1:], (0, STEPS - 1))).unfold(0, count, 1).to(model.device)
    steps = [own.contiguous() for own in model.draft(model.run(filling), context)["hidden"].chunk(STEPS, 1)]
    return [[read(own, context) for own in steps] for read in (model.draft_head.logits, model.draft_head.likeliest)]


@pytest.mark.parametrize("kind", TARGETS)
def test_speculators_loads_an_exported_draft_and_gives_our_logits_in_each_step(kind, documents, tmp_path):
    save_reference(target := tmp_path / "target", TARGETS[kind])
    drafting = {"train__objective": "eagle3", "teacher__path": target, "draft": {"unroll": 2, "vocab_size": 40}}
    run = run_settings(tmp_path / "run", documents, {}, model__tokenizer=None, optimizer__lr=0.01, **drafting)
    archspan.train(None, run)
    draft = archspan.export(None, {"model.path": run["out"], "out": tmp_path / "draft", "export.dtype": "fp32"})
    (ours, likeliest), (theirs, words) = by_us(draft, target), by_peer(draft, target, tmp_path)
    assert max(distance(*pair) for pair in zip(ours, theirs, strict=True)) < 1e-5
    assert torch.stack(likeliest).tolist() == words[theirs.argmax(2)].tolist()
