import json
import math
import tomllib

import pytest
from transformers import AutoConfig

import archspan
from archspan import hub
from archspan.checkpoint.model import open_model
from archspan.config.load import load_settings, read_table
from archspan.jobs.inputs import open_inputs, resolved_course
from archspan.recipes import recipe_files
from tests.small import column

# The published config, and the parameters in the published weights.
PUBLISHED = {
    "qwen3-0.6b": ("Qwen3-0.6B", 596_049_920),
    "qwen3-8b": ("Qwen3-8B", 8_190_735_360),
    "llama3-8b": ("Llama-3.1-8B", 8_030_261_248),
    "qwen3-30b-a3b": ("Qwen3-30B-A3B", 30_532_122_624),
    "nemotron-3-nano": ("NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 31_577_940_288),
}


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr(hub, "Repository", lambda name, *_, **__: pytest.fail(f"{name} was looked for on the hub"))


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_recipe_has_the_published_config(recipe, assets):
    published = json.loads((assets / f"data/configs/{PUBLISHED[recipe][0]}.json").read_text())
    ours, theirs = (AutoConfig.for_model(**f).to_dict() for f in (load_settings(recipe).model.config, published))
    idle = dict.fromkeys(("architectures", "max_window_layers"))  # export adds the first; no recipe has a window
    if ours["model_type"] == "nemotron_h":  # which its code in transformers never reads
        idle |= dict.fromkeys(("auto_map", "norm_eps", "partial_rotary_factor", "rope_theta"))
    assert ours | idle == theirs | idle


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_recipe_has_the_published_number_of_parameters(recipe):
    shapes = open_model(load_settings(recipe).model, 0).random.shapes
    assert sum(map(math.prod, shapes.values())) == PUBLISHED[recipe][1]


@pytest.mark.parametrize("recipe", PUBLISHED)
def test_a_recipe_runs_on_mock_data_with_no_download(recipe, tmp_path):
    inputs = open_inputs(load_settings(recipe, {"out": tmp_path}), ranks=16, per_node=8)
    assert len(next(resolved_course(inputs).batches(0, 0))) == inputs.settings.train.global_batch
    narrow = {"model.config": {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64}, "data.seq_len": 16}
    narrow["layout"] = {"pp": 1, "ep": 1}
    end = archspan.train(recipe, narrow | {"out": tmp_path, "train.global_batch": 1, "train.stop_at": 1, "ranks": 1})
    assert end["loss"] == pytest.approx(math.log(inputs.model.fields["vocab_size"]), rel=0.02)


@pytest.mark.parametrize("recipe", ["qwen3-30b-a3b", "nemotron-3-nano"])
def test_a_recipe_for_16_h100s_fits_them_by_the_estimate(recipe):
    for precision in ("fp8", "bf16"):
        assert archspan.plan(recipe, {"train.precision": precision, "cluster.gpu": "h100", "ranks": 16})["given"][
            "fits"
        ]


def test_tiny_learns(tmp_path):
    archspan.train("tiny", {"out": tmp_path, "train.stop_at": 8, "train.global_batch": 4, "ranks": 1})
    assert column(tmp_path, "loss")[-1] < column(tmp_path, "loss")[0] - 0.5


@pytest.mark.parametrize("recipe", recipe_files())
def test_a_recipe_names_no_place_outside_the_working_folder(recipe):
    text = recipe_files()[recipe].read_text()
    assert read_table(recipe)["out"] == tomllib.loads(text)["out"] == f"runs/{recipe}"
    assert not any(start in text for start in ('"/', '"~', "$"))
