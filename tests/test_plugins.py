"""A module outside the package adds a family, an objective, a data source and a store, and two ranks use them all."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from archspan.data.tokenizer import load_tokenizer
from tests.reference import save_reference
from tests.small import LLAMA, column, run_command, run_settings

SIZES = {key: value for key, value in LLAMA.items() if "bias" not in key} | {"num_hidden_layers": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two steps on two data-parallel ranks, and two more on a pipeline. The learning rate is zero."""
    folder = tmp_path_factory.mktemp("plugins")
    save_reference(folder / "model", SIZES | {"model_type": "mistral", "sliding_window": 5})
    config = json.loads((folder / "model/config.json").read_text())
    (folder / "mistral.json").write_text(json.dumps(config))
    (folder / "model/config.json").write_text(
        json.dumps(config | {"model_type": "local", "sliding_window": None, "local_span": 5})
    )

    settings = run_settings(folder / "run", "tables:4", {}, ranks=2, plugins=["tests.plugin"], optimizer__lr=0.0)
    settings |= {"model.path": str(folder / "model"), "data.seq_len": 24, "train.global_batch": 4}
    settings |= {"train.objective": "with_z_loss", "checkpoint.store": "vault", "checkpoint.keep": 1}
    results = [run_command("train", settings | part) for part in ({"train.stop_at": 2}, {"layout.pp": 2})]
    assert [result.returncode for result in results] == [0, 0], results
    return folder


def test_the_loss_is_the_plugins_objective_of_its_family_on_its_data(run):
    (run / "model/config.json").write_text((run / "mistral.json").read_text())  # which computes the same
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run / "model"), load_tokenizer("bytes")
    rows = (" ".join(f"{a}x{b}={a * b}" for b in range(1, 5)) for a in range(1, 5))
    tokens = torch.tensor([token for row in rows for token in [*tokenizer.encode(row), 256]])
    samples = tokens.unfold(0, 25, 24)
    assert len(samples) == 4, "each step should be one epoch"
    logits = model(samples[:, :-1]).logits
    expected = torch.nn.functional.cross_entropy(logits.mT, samples[:, 1:]) + 0.1 * logits.logsumexp(2).square().mean()
    assert column(run / "run", "loss") == pytest.approx([expected.item()] * 4, rel=1e-5)


def test_checkpoints_live_in_the_plugins_store(run):
    assert [path.name for path in (run / "vault").iterdir()] == ["4.zip"]
    assert not (run / "run/checkpoints").exists()
    assert [layout["from_step"] for layout in json.loads((run / "run/run.json").read_text())["layouts"]] == [0, 2]


def test_without_the_plugin_its_names_are_refused(run):
    result = run_command("export", {"model.path": str(run / "run"), "out": str(run / "export")})
    assert result.returncode == 2
    assert "'vault'" in result.stderr
    assert "plugins" in result.stderr
