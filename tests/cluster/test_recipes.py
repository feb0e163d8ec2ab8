"""The shipped pipelines and CloudAI's scenarios: checked at full size, and run with a tiny model put in."""

import json
import shutil
from functools import cache

import pytest

import archspan
from archspan.data.tokenizer import load_tokenizer
from archspan.submission import JobFiles
from tests.cluster.conftest import states
from tests.jobs.running import record
from tests.small import QWEN3, QWEN3_MOE, TEMPLATE, column

SCENARIOS = ("megatron_bridge_qwen_30b", "megatron_bridge_r0.3.0_qwen_30b")
SMALL = {"data.seq_len": 40, "train.steps": 2, "train.global_batch": 4, "train.precision": "fp32"}
HERE = {"cluster.scheduler": "local", "ranks": 1}


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def tiny(config):
    return (
        SMALL
        | {"model.config": None, "model.tokenizer": "bytes"}
        | {f"model.config.{key}": config[key] for key in config}
    )


@pytest.fixture
def finished(warm_python):
    def finished(recipe, overrides, **options):
        found = states(archspan.submit(recipe, overrides | {"cluster.python": warm_python}, wait=True, **options))
        return [name for name, state in found.items() if state == "finished"]

    return finished


@pytest.mark.parametrize(
    ("recipe", "config", "steps"),
    [
        ("pretrain-qwen3-8b", None, 3),
        ("sweep-qwen3-30b-a3b", None, 13),
        ("ptq-nemotron-3-nano", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 4),
        ("qad", "Qwen3-8B", 5),
        ("eagle3-flow-online", "Qwen3-0.6B", 4),
        ("eagle3-flow-offline", "Qwen3-0.6B", 4),
    ],
)
def test_a_recipe_passes_a_dry_run_at_full_size(recipe, config, steps, assets, tmp_path, monkeypatch):
    """The hub's name is given to a folder with the published config, so that layouts and memory are checked."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    if config:
        (folder := tmp_path / ("nvidia" if "NVIDIA" in config else "Qwen") / config).mkdir(parents=True)
        shutil.copy(assets / f"data/configs/{config}.json", folder / "config.json")
        (folder / "model.safetensors").touch()
    cluster = {"cluster.gpu": "h100", "cluster.scheduler": "slurm"}
    jobs = archspan.submit(recipe, cluster, dry_run=True)["jobs"]
    assert len(jobs) == steps
    assert all(
        JobFiles(tmp_path / "runs" / recipe, job["name"]).script.exists() != bool(job["refusal"]) for job in jobs
    )
    with pytest.raises(archspan.InputError, match=r"\(rule "):
        archspan.submit(recipe, cluster | {"ranks": 14, "layout.tp": 7, "layout.auto": False}, dry_run=True)


def test_pretraining(finished, documents, tmp_path):
    overrides = tiny(QWEN3) | HERE | {"data.path": documents, "out": tmp_path}
    assert finished("pretrain-qwen3-8b", overrides) == ["tokenize", "train", "report"]
    assert "tokenize/tokens" in (tmp_path / "train/config.toml").read_text()
    assert (
        json.loads((tmp_path / "report.json").read_text())["runs"][1]["loss"] == column(tmp_path / "train", "loss")[-1]
    )


def test_the_sweep(finished, tmp_path):
    overrides = tiny(QWEN3_MOE) | HERE | {"out": tmp_path, "sweep.layout.ep": [1]}
    assert finished("sweep-qwen3-30b-a3b", overrides) == ["train/1", "train/2", "report"]
    assert json.loads((tmp_path / "report.json").read_text())["sweeps"][0]["metric"] == "tflops_per_gpu"


def test_quantizing_a_hybrid(finished, models, documents, mmlu, tmp_path):
    gate = {"data.path": mmlu, "eval.shots": 1, "eval.min_score": 0.01}
    overrides = {"model.path": models / "hybrid", "data.path": documents, "data.seq_len": 40, "out": tmp_path}
    overrides |= {"cluster.scheduler": "local"} | {f"steps.gate.{key}": value for key, value in gate.items()}
    assert finished("ptq-nemotron-3-nano", overrides) == ["quantize", "gate", "export", "generate"]
    assert "quantization_config" in json.loads((tmp_path / "export/config.json").read_text())


def test_distilling_after_a_missed_gate(finished, models, documents, mmlu, tmp_path):
    model = models / "dense"
    overrides = SMALL | HERE | {"model.path": model, "teacher.path": model, "data.path": documents, "out": tmp_path}
    for step, most in (("gate", 0), ("gate-again", 100)):
        gate = {
            "data.path": mmlu,
            "eval.shots": 1,
            "eval.reference": model,
            "eval.min_recovery": None,
            "eval.max_kl": most,
        }
        overrides |= {f"steps.{step}.{key}": value for key, value in gate.items()}
    assert finished("qad", overrides) == ["quantize", "distill", "export", "gate-again"]


@pytest.mark.parametrize("flow", ["online", "offline"])
def test_a_draft(flow, finished, models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer, model = load_tokenizer("bytes"), shutil.copytree(models / "deep", tmp_path / "target")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(model)
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": f"say {n}"}) + "\n" for n in range(8)))
    overrides = SMALL | HERE | {"model.path": model, "teacher.path": model, "data.path": "prompts.jsonl", "out": "out"}
    overrides |= {"generate.max_tokens": 8, "steps.answers.generate.max_tokens": 8}
    overrides |= {"steps.gate.data.path": "prompts.jsonl", "steps.gate.generate.min_acceptance": 1}
    assert finished(f"eagle3-flow-{flow}", overrides) == ["answers", "train", "gate", "export"]
    assert json.loads((tmp_path / "out/export/config.json").read_text())["architectures"] == ["LlamaForCausalLMEagle3"]
    assert (tmp_path / "states").exists() == (flow == "offline")


@pytest.mark.parametrize("gpu", ["b200", "gb200", "gb300", "h100"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_cloudai_scenario_passes_a_dry_run_and_runs_with_a_tiny_model(
    scenario, gpu, finished, assets, tmp_path, monkeypatch
):
    files, fp8 = assets / "data/cloudai", {"train.precision": "fp8"}
    given = {"system": files / "system/example_slurm_cluster.toml", "tests_dir": files / "test" / gpu}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("archspan.cluster.slurm.smallest_node", cache(lambda *_: None))  # its partition is not here
    scenario = files / f"test_scenario/{scenario}.toml"
    out = archspan.submit(scenario, fp8, dry_run=True, **given)["out"]
    script = (tmp_path / out / "jobs/megatron_bridge_qwen_30b/job.sh").read_text()
    assert {"#SBATCH --partition=partition_1", "export NCCL_IB_TIMEOUT=20"} <= {*script.splitlines()}

    overrides = tiny(QWEN3_MOE) | fp8 | HERE | {"out": "tiny"}
    assert finished(scenario, overrides, **given) == ["megatron_bridge_qwen_30b", "report"]
    assert record(tmp_path / "tiny/megatron_bridge_qwen_30b")["state"] == "finished"
