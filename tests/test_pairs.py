"""Any two features work together, or are refused before the start for a reason that docs/fine-tuning.md gives.

Each row of `TOGETHER` is one run with many features, and the rows have every pair between them.
"""

import gc
import json
import math
import random
import shutil
from functools import cache
from itertools import combinations
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import archspan
from tests.generating import our_logits
from tests.jobs.running import ROOT, refusal
from tests.pictures import save_halves, write_captions
from tests.quantized import CONFIGS, on_text, quantize
from tests.small import column, distance, run_settings, sentence, stored, worst, write_documents

SETTINGS = {
    "lora": {"lora.rank": 4},
    "fp8": {"train.precision": "fp8"},
    "bf16": {"train.precision": "bf16"},
    "muon": {"optimizer.name": "muon"},
    "bf16-state": {"optimizer.state": "bf16"},
    "recompute": {"train.recompute": "full"},
    "selective": {"train.recompute": "selective"},
    "shard": {"layout.shard": "full"},
    "aware": {"quantize.format": "nvfp4", "quantize.method": "rtn", "quantize.samples": 2},
    "frozen-encoder": {"model.freeze": ["vision"]},
    "frozen-language": {"model.freeze": ["language"]},
    "distill": {"train.objective": "distill"},
    "nvfp4-teacher": {"train.objective": "distill"},
    "draft": {"train.objective": "eagle3", "draft": {"unroll": 2, "vocab_size": 48}},
    "offline-draft": {"train.objective": "eagle3", "draft": {"unroll": 2}},
}
# `vision` is a LLaVA's folder, and `joined` makes one. Of a draft, these and `quantized` describe the target.
# With `run`, the model is what an earlier run left: a LoRA run, or a quantization-aware one.
KINDS, IMAGES, DRAFTS = {"experts", "stacked", "hybrid"}, {"vision", "joined"}, {"draft", "offline-draft"}
FROZEN, TEACHERS = {"frozen-encoder", "frozen-language"}, {"distill", "nvfp4-teacher"}
FEATURES = {*SETTINGS, *KINDS, *IMAGES, "quantized", "chat", "blend", "fork", "run"}
ALTERNATIVES = [KINDS, IMAGES, FROZEN, TEACHERS | DRAFTS, {"fp8", "bf16"}, {"recompute", "selective"}]

# Any of the first with any of the second, and the words of both the message and the docs.
REFUSED = [
    ({"lora"}, {"quantized", "aware"}, "merging would round the adapter away"),
    ({"fp8"}, {"quantized", "aware"}, "would round a quantized model twice"),
    ({"lora"}, {"frozen-language"}, "LoRA freezes its weights by itself"),
    ({"aware"}, {"frozen-language"}, "`archspan quantize`"),
    ({"joined"}, {"quantized"}, "Join and train first, then quantize"),
    (DRAFTS, {"lora", "aware", "joined"}, "draft learns in full"),
    (DRAFTS, {"vision", *FROZEN}, "drafts are trained for language models only"),
]
TOGETHER = """
    aware bf16 bf16-state blend chat fork frozen-encoder recompute muon quantized nvfp4-teacher run shard stacked vision
    bf16-state blend chat distill fork fp8 frozen-encoder hybrid joined lora muon run selective shard
    bf16 bf16-state blend chat distill experts fork frozen-language muon quantized run selective shard vision
    bf16-state blend chat experts fork fp8 recompute muon offline-draft quantized run shard
    bf16 bf16-state blend chat draft fork recompute hybrid muon quantized run shard
    fp8 frozen-language joined nvfp4-teacher selective stacked
    bf16 experts frozen-encoder recompute joined lora nvfp4-teacher
    fp8 frozen-language recompute hybrid nvfp4-teacher vision
    distill recompute lora stacked vision
    aware distill hybrid joined selective
    draft fp8 selective stacked
    bf16 offline-draft selective stacked
    hybrid offline-draft
    draft experts
    aware experts
"""
ROWS = [line.strip() for line in TOGETHER.strip().splitlines()]
PAIRS = [{*own} for own in combinations(sorted(FEATURES), 2) if not any({*own} <= kind for kind in ALTERNATIVES)]
TOKENS = list(b"the quick brown fox")


def reason_against(features):
    if features & DRAFTS:  # its target only runs forward
        features = features - {"quantized"}
    return next((words for first, second, words in REFUSED if features & first and features & second), None)


@pytest.fixture(scope="module")
def settings_for(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("pairs"), random.Random(0)
    data = {"text": write_documents(folder / "text.jsonl", 20), "captions": write_captions(folder, count=12)}
    data |= {"more": write_documents(folder / "more.jsonl", 20, seed=1), "chat": folder / "chat.jsonl"}
    rows = ({"prompt": sentence(draw, 2), "completion": sentence(draw, 2)} for _ in range(20))
    data["chat"].write_text("".join(json.dumps(row) + "\n" for row in rows))

    @cache
    def halves(kind):
        config = CONFIGS[kind] | {"num_hidden_layers": 4, "num_attention_heads": 4}
        return save_halves(folder / kind, config)

    @cache
    def model(kind, images, quantized, trained=False):
        if trained:
            out, how = folder / f"{kind}-{images}-{quantized}-run", {} if quantized else {"lora__rank": 2}
            options = {"model__path": model(kind, images, quantized), "model__tokenizer": None, "train__steps": 1}
            archspan.train(None, run_settings(out, data["text"], {}, train__global_batch=2, **options, **how))
            return out
        if quantized:
            out = folder / f"{kind}-{images}-quantized"
            options = {"quantize__method": "rtn", "quantize__kv_cache": True, "data__seq_len": 64}
            return quantize(model(kind, images, False), data["captions" if images else "text"], out, **options)
        if images:
            joining = {"model.path": model(kind, False, False), "model.vision": halves(kind)["model__vision"]}
            return archspan.export(None, joining | {"out": folder / f"{kind}-llava"})
        return Path(halves(kind)["model__path"])

    def settings_for(features, out):
        kind, images = min(features & KINDS, default="dense"), bool(features & (IMAGES | FROZEN))
        path = model(kind, images and "joined" not in features, "quantized" in features, "run" in features)
        sources = [data["captions"]] * images + [data["chat"]] * ("chat" in features) or [data["text"]]
        blend = dict.fromkeys(map(str, sources + [data["more"]] * ("blend" in features)), 1)
        run = run_settings(out, None, {}, model__tokenizer=None, data__seq_len=64, optimizer__lr=0.01)
        run |= {"data.path": blend, "data.validation": str(sources[0])}
        # A fork begins a new round of the blend, and two steps of three samples end one.
        run |= {"train.global_batch": 3, "train.micro_batch": 2, "train.validate_every": 2, "checkpoint.every": 2}
        run["teacher.path" if features & DRAFTS else "model.path"] = path
        if "joined" in features:
            run["model.vision"] = halves(kind)["model__vision"]
        if features & TEACHERS:
            run["teacher.path"] = model("experts" if kind != "experts" else "dense", images, "distill" not in features)
        if "offline-draft" in features:
            run["teacher.states"] = out.with_name("states")
        for feature in sorted(features & SETTINGS.keys()):
            run |= SETTINGS[feature]
        return run

    return settings_for


def measured(run, path, features):
    """What `eval` makes of a model, in the unit of `val_loss`."""
    task = {"task": "perplexity", "reference": run.get("teacher.path")}
    options = {"eval": task, "data__seq_len": 64, "train__precision": run["train.precision"].replace("fp8", "bf16")}
    result = archspan.eval(None, on_text(path, run["data.validation"], **options))
    return result["kl"] if features & TEACHERS else math.log(result["score"])


def completion(model, **options):
    options |= {"prompt": "the quick", "max_tokens": 6}
    return archspan.generate(None, {"model.path": model, "train.precision": "fp32", "generate": options})


def assert_works(features, run, folder):
    """It learns, resumes bit for bit, and its export is the model that was trained, in transformers too."""
    whole, parts = Path(run["out"]), folder / "parts"
    archspan.train(None, run)
    halfway, last = column(whole, "val_loss")
    assert last < halfway
    assert not column(whole, "skipped")

    if "fork" in features:
        run = run | {"train.fork": whole / "checkpoints/step-2"}
        archspan.train(None, run | {"out": parts, "train.stop_at": 3})
    else:
        shutil.copytree(whole, parts, ignore=shutil.ignore_patterns("step-4"))
    archspan.train(None, run | {"out": parts})
    assert column(parts, "loss")[-2:] == column(whole, "loss")[-2:]
    assert worst(stored(parts), stored(whole)) == 0

    exported = archspan.export(None, {"model.path": parts, "out": folder / "exported", "export.dtype": "fp32"})
    if features & DRAFTS:
        target = run["teacher.path"]
        assert completion(target, draft=exported) == completion(target, draft=parts) == completion(target)
        return
    gap = abs(measured(run, exported, features) / last - 1)
    logits = our_logits(exported, TOKENS)
    assert gap < (1e-2 if "fp8" in features else 5e-3 if "bf16" in features else 1e-5)  # `eval` is never in FP8 here
    assert distance(logits, our_logits(parts, TOKENS)) < 1e-5
    assert completion(exported) == completion(parts)
    if not features & {"quantized", "aware"}:
        loader = AutoModelForImageTextToText if features & (IMAGES | FROZEN) else AutoModelForCausalLM
        assert distance(logits, loader.from_pretrained(exported)(input_ids=torch.tensor([TOKENS])).logits[0]) < 1e-4


def test_the_rows_have_every_pair_that_is_not_refused():
    rows = [{*row.split()} for row in ROWS]
    assert [pair for pair in PAIRS if not reason_against(pair) and not any(pair <= row for row in rows)] == []
    assert all(row <= FEATURES and all(len(row & kind) < 2 for kind in ALTERNATIVES) for row in rows)


@pytest.mark.parametrize("row", ROWS)
def test_features_work_together(row, settings_for, tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # which each verb ends with, and would be half of the time
    assert_works(features := {*row.split()}, settings_for(features, tmp_path / "run"), tmp_path)


@pytest.mark.parametrize("pair", [*filter(reason_against, PAIRS)], ids=lambda pair: " ".join(sorted(pair)))
def test_a_pair_that_cannot_work_is_refused_as_the_docs_say(pair, settings_for, tmp_path):
    assert reason_against(pair) in refusal(archspan.train, None, settings_for(pair, tmp_path / "run"))
    assert reason_against(pair) in (ROOT / "docs/fine-tuning.md").read_text()
    assert not list(tmp_path.iterdir())
