"""Tiny models and data under the names that the docs give to big ones, and jobs cut down to match."""

import json
import math
import os
import random
import shlex
import shutil
import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pyarrow
import pytest
import tomli_w
from huggingface_hub import constants
from PIL import Image

import archspan
from archspan.checkpoint.store import STORES
from archspan.config.load import load_settings
from archspan.data.sources import SOURCES
from archspan.data.tokenizer import load_tokenizer
from archspan.engine.objectives import OBJECTIVES
from archspan.jobs.opening import placed
from archspan.jobs.training_models import open_models
from archspan.models import FAMILIES
from tests.examples import ROOT, examples
from tests.pictures import save_halves, write_captions
from tests.pool import free_port
from tests.reference import save_reference
from tests.reports.folders import iteration
from tests.small import GRANITE_MOE, NEMOTRON_H, QWEN3, QWEN3_MOE, TEMPLATE, saved_steps, sentence, write_documents

SHALLOW = {"num_hidden_layers": 2, "max_position_embeddings": 4096}
TINY = {
    "qwen3": QWEN3 | SHALLOW | {"num_hidden_layers": 4},  # as a draft needs
    "llama": QWEN3 | SHALLOW | {"model_type": "llama"},
    "qwen3_moe": QWEN3_MOE | SHALLOW,
    "granitemoe": GRANITE_MOE | SHALLOW,
    "nemotron_h": NEMOTRON_H | SHALLOW | {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4},
}
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "llama",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "joined",
    "Qwen/Qwen2.5-7B-Instruct": "language",
    "Qwen/Qwen3-0.6B": "qwen3",
    "Qwen/Qwen3-8B": "qwen3",
    "Qwen/Qwen3-30B-A3B": "qwen3_moe",
    "google/siglip-so400m-patch14-384": "encoder",
    "ibm-granite/granite-3.1-1b-a400m-instruct": "granitemoe",
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "nemotron_h",
}
COMMIT = 40 * "a"
SEQ_LEN = 96


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_hub(folder):
    """A cache of the hub's, as downloads would have left it."""
    own, tokenizer = folder / "tiny", load_tokenizer("bytes")
    tokenizer.chat_template = TEMPLATE
    for kind, config in TINY.items():
        save_reference(own / kind, config)
        tokenizer.save_pretrained(own / kind)
    halves = save_halves(own, TINY["llama"], "siglip")
    archspan.export(None, {key.replace("__", "."): value for key, value in halves.items()} | {"out": own / "joined"})
    for name, kind in MODELS.items():
        repository = folder / f"models--{name.replace('/', '--')}"
        shutil.copytree(own / kind, repository / "snapshots" / COMMIT)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(COMMIT)

    draw = random.Random(0)
    questions = [{"subject": "anatomy", "question": word, "choices": [*"wxyz"], "answer": 1} for word in "abcde"]
    text = [{"text": sentence(draw, 14)} for _ in range(40)]
    for name, subset, files in (
        ("cais/mmlu", "all", {"all/test.jsonl": questions, "all/dev.jsonl": questions}),
        ("HuggingFaceFW/fineweb-edu", "sample-10BT", {"sample/10BT/0.jsonl": text}),
    ):
        repository = folder / f"datasets--{name.replace('/', '--')}"
        for file, rows in files.items():
            write_rows(repository / "snapshots" / COMMIT / file, rows)
        card = [{"config_name": subset, "data_dir": os.path.dirname(file)}]  # noqa: PTH120
        listing = {"commit": COMMIT, "files": {file: (file, 1) for file in files}, "subsets": card}
        (repository / "archspan-main.json").write_text(json.dumps(listing))
    return folder


def write_files(folder, hub):
    """Those that the docs take their reader to have."""
    draw = random.Random(0)
    for seed, name in enumerate(("corpus/a.jsonl", "web/a.jsonl", "code/a.jsonl", "books/a.jsonl", "held_out.jsonl")):
        (folder / name).parent.mkdir(exist_ok=True)
        write_documents(folder / name, count=60, seed=seed)
    with pyarrow.output_stream(folder / "corpus/a.jsonl.zst") as packed:
        packed.write((folder / "corpus/a.jsonl").read_bytes())
    archspan.tokenize(None, {"data.path": folder / "web", "model.tokenizer": "bytes", "out": folder / "data/corpus"})
    turns = ([{"role": role, "content": sentence(draw, 4)} for role in ("user", "assistant")] for _ in range(40))
    write_rows(folder / "chats.jsonl", ({"messages": own} for own in turns))
    write_rows(folder / "questions.jsonl", ({"prompt": sentence(draw, 4)} for _ in range(4)))
    write_rows(folder / "mt_bench/question.jsonl", ({"category": own, "turns": [own]} for own in ("math", "code")))
    for name in ("llava.json", "conversations.json"):
        shutil.copy(write_captions(folder, count=20), folder / name)
    Image.open(folder / "0.png").save(folder / "cat.jpg")
    shutil.copytree(hub / "tiny/qwen3", folder / "from-megatron")
    (folder / "megatron").mkdir()
    (folder / "megatron/train.log").write_text("".join(iteration(step, 2500) for step in (1, 2)))

    (folder / "site.toml").write_text(next(own.text for own in examples("clusters.md") if own.language == "toml"))
    test = {"model_family_name": "qwen", "model_recipe_name": "qwen3_30b_a3b", "num_gpus": 16, "pp": 2, "ep": 8}
    (folder / "tests").mkdir()
    for name, table in {
        "mine.toml": {"base": "tiny", "out": "runs/mine", "optimizer": {"lr": 1e-4}},
        "job.toml": {"base": "llava-7b-projector", "out": "runs/job", "data": {"path": "captions.json"}},
        "scenario.toml": {"name": "qwen", "Tests": [{"id": "qwen", "test_name": "qwen"}]},
        "system.toml": {"name": "site", "scheduler": "slurm", "output_path": "results", "default_partition": "gpu"},
        "tests/qwen.toml": {"name": "qwen", "test_template_name": "MegatronBridge", "cmd_args": test},
    }.items():
        (folder / name).write_text(tomli_w.dumps(table))
    return folder


@contextmanager
def as_new_process(folder, hub, import_path=()):
    """It starts in the folder, reaches no hub and no Slurm, and leaves none of its modules or plugins behind."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, value in (("HF_HUB_CACHE", str(hub)), ("HF_HUB_OFFLINE", True)):
            patch.setattr(constants, name, value)
            patch.setenv(name, str(value))
        patch.setattr("archspan.cluster.slurm.smallest_node", cache(lambda *_: None))
        patch.setattr("archspan.cluster.slurm.check", lambda *_: None)
        for registry in (FAMILIES, OBJECTIVES, SOURCES, STORES):
            patch.setattr(registry, "parts", dict(registry.parts))
        for path in import_path:
            patch.syspath_prepend(path)
        try:
            yield patch
        finally:
            for file in (file for path in import_path for file in Path(path).glob("*.py")):
                sys.modules.pop(file.stem, None)


def cut_down(verb, config, overrides, launched=None):
    """Checks a job at its own size, and returns the overrides that make it tiny. `launched` is a launcher's count."""
    settings = load_settings(config, overrides)
    model, layout, less = settings.model, settings.layout, {}
    fewest = math.lcm(layout.tp * layout.cp, layout.ep) * layout.pp
    if model.config.get("hidden_size", 0) > 128:  # a recipe that describes a big model
        if verb in ("train", "preview") and not layout.auto:
            placed(*open_models(settings)[:2], settings, launched or settings.ranks or fewest, per_node=8)
        less |= {"model.config": None, "layout.ep": min(layout.ep, 2)}
        less |= {f"model.config.{field}": value for field, value in TINY[model.config["model_type"]].items()}
        fewest = math.lcm(layout.tp * layout.cp, less["layout.ep"]) * layout.pp
    less |= {"ranks": max(2, fewest) if launched else settings.ranks or fewest}
    less |= {"data.seq_len": min(settings.data.seq_len, SEQ_LEN)}
    if verb == "train":
        done = saved_steps(settings.out) or (saved_steps(settings.train.fork) if settings.train.fork else [])
        less |= {"train.global_batch": 2, "train.stop_at": max(done, default=0) + 1}
    if verb == "quantize":
        less |= {"quantize.samples": 4}
    if verb == "generate":
        less |= {"generate.max_tokens": 4}
    if settings.generate.server:
        port, log = free_port(), Path("requests.log")
        log.touch()
        command = shlex.join(map(str, [sys.executable, ROOT / "tests/mock_server.py", port, log]))
        less |= {"generate.server": f"http://127.0.0.1:{port}", "generate.server_command": command}
    return {key: value for key, value in overrides.items() if key not in less} | less  # in this order, ours win
