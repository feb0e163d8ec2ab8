"""The planner against runs that it was not fitted to, on one H200.

    python benchmarks/plan_check.py CAPTIONS [CASE ...] [--out results.json] [--estimates]

CAPTIONS is a folder that `captions.py` wrote. Each case is `archspan plan --measure`. Memory is to be within 5% and
computation within 10%, and a run that fails must not have been said to fit. `--estimates` needs no GPU.
"""

import argparse
import contextlib
import io
import json
from pathlib import Path

from speed import environment

import archspan
from archspan.config.load import parse_overrides

COMMON = (
    "cluster.gpu=h200 ranks=1 layout.pp=1 layout.ep=1 train.recompute=none train.global_batch=4 train.micro_batch=2"
)
LAYERS, SMALL_STATE = "model.config.num_hidden_layers", "optimizer.state=bf16"
MIDDLE = "qwen3-0.6b model.config.hidden_size=2048 model.config.intermediate_size=6144"  # Qwen3-1.7B
LLAVA = f"model.init=random model.vision= {SMALL_STATE} model.config.text_config.num_hidden_layers"
CASES = {
    "bf16": f"{MIDDLE} train.precision=bf16 data.seq_len=8192 train.recompute=selective",
    "muon": f"{MIDDLE} optimizer.name=muon data.seq_len=1024 train.global_batch=48 train.micro_batch=24",
    "lora": f"qwen3-8b {LAYERS}=20 lora.rank=32 train.global_batch=8 train.micro_batch=4",
    "tp": "llama3-8b ranks=2 layout.tp=2 train.global_batch=2 train.micro_batch=1",
    "pp": "llama3-8b ranks=8 layout.pp=8 train.global_batch=12 train.micro_batch=1",
    "cp-sharded": "llama3-8b ranks=8 layout.cp=4 layout.shard=full data.seq_len=32768 train.micro_batch=1",
    "experts": f"qwen3-30b-a3b {LAYERS}=6 train.global_batch=12 train.micro_batch=6",
    "ep": f"qwen3-30b-a3b {LAYERS}=24 ranks=16 layout.ep=4 train.global_batch=64 train.micro_batch=4",
    "hybrid": f"nemotron-3-nano {LAYERS}=20 ranks=8 layout.ep=8 train.global_batch=48 train.micro_batch=6",
    "vision": f"llava-7b-finetune {LLAVA}=16 data.seq_len=3712 train.global_batch=5 train.micro_batch=5",
    "nearly-full": f"qwen3-8b {LAYERS}=24 data.seq_len=2048 train.global_batch=4 train.micro_batch=4",
    "nearly-full-hybrid": f"nemotron-3-nano {LAYERS}=19 {SMALL_STATE} train.global_batch=8 train.micro_batch=8",
    "too-full": f"llama3-8b {SMALL_STATE} data.seq_len=6912 train.global_batch=3 train.micro_batch=3",
}


def planned(words, measure):
    try:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            archspan.plan(words[0], parse_overrides(words[1:]), measure=measure, as_json=True)
    except archspan.ArchspanError as error:
        print(error)
    return json.loads(printed.getvalue() or "{}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("captions", type=Path)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--estimates", action="store_true")
    given, results = parser.parse_args(), {"environment": environment()}
    for name in given.cases:
        recipe, *own = CASES[name].split()
        images = [f"model.path={given.captions / 'model'}", f"data.path={given.captions / 'captions.json'}"]
        words = [recipe, *COMMON.split(), *own, *(images if name == "vision" else ())]
        estimate = planned(words, measure=False)["given"]
        measured = None if given.estimates else planned(words, measure=True).get("measured")
        memory, seconds = estimate["peak_memory_gib"], estimate["seconds"]["compute"]
        line = f"{name:20} {memory:5.1f} GiB, {seconds:.3f} s, {'fits' if estimate['fits'] else 'does not fit'}"
        if measured:
            line += (
                f"; off by {memory / measured['peak_memory_gib'] - 1:+.1%} and {seconds / measured['compute'] - 1:+.1%}"
            )
        print(line if measured or given.estimates else f"{line}; the run failed", flush=True)
        results[name] = {"estimate": estimate, "measured": measured}
        if given.out:
            given.out.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
