"""Whether a lower precision trains as well as bf16 with fp32 state, and how soon each run reaches the peer's loss.

    python benchmarks/convergence.py CORPUS RESULTS.json [RUN ...] [--experts] [--together] [--plot FILE]

CORPUS is a folder that `corpus.py --tokens 100000000` wrote. A model of 113M parameters, or with `--experts` a MoE of
119M, sees 100M tokens, and its validation curve joins those already in RESULTS.json. A run passes if it ends within 1%
of `bf16`; `bf16-seed-2` shows how far two seeds differ. `RUN@LR` tries a learning rate on 20M tokens, and `RUN@best` is
a full run at the best one tried. Runs that share the GPU, with `--together`, are not timed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from itertools import accumulate
from pathlib import Path

import numpy as np
from speed import HERE, environment

COURSE = """
    ranks=1 checkpoint.save=false model.tokenizer= model.config.vocab_size=49152 model.config.bos_token_id=1
    model.config.eos_token_id=2 model.config.num_key_value_heads=2 data.seq_len=1024 train.steps= train.tokens=100000000
    train.global_batch=64 train.micro_batch=32 train.validate_every=100 train.validation_samples=512
    optimizer.lr=1.5e-3 optimizer.warmup_steps=100 train.fp8_head=false
"""
DENSE = f"""
    qwen3-0.6b {COURSE} model.config.hidden_size=768 model.config.intermediate_size=2048
    model.config.num_hidden_layers=12 model.config.num_attention_heads=6
"""
EXPERTS = f"""
    qwen3-30b-a3b {COURSE} model.config.hidden_size=512 model.config.moe_intermediate_size=512
    model.config.num_hidden_layers=7 model.config.num_attention_heads=4 model.config.num_experts=16
    model.config.num_experts_per_tok=2 model.config.tie_word_embeddings=true train.balance_loss=0.01 layout.pp=1
    layout.ep=1 train.recompute=none train.micro_batch=64
"""
FP8 = "train.precision=fp8 train.fp8_head=true optimizer.state=bf16 train.micro_batch=64"
RUNS = {
    "bf16": "train.precision=bf16",
    "bf16-seed-2": "train.precision=bf16 seed=2",
    "fp8": FP8,
    "fp8-muon": f"{FP8} optimizer.name=muon",
    "peer": "train.precision=bf16 train.micro_batch=64",
}
SHORT = "train.tokens=20000000 optimizer.warmup_steps=60 train.validate_every=1000"
TOLERANCE = 0.01


def final(result):
    return [*result["val_loss"].values()][-1]


def words_of(name, results):
    run, _, lr = name.partition("@")
    if lr == "best":
        tried = {own: final(result) for own, result in results.items() if is_trial(own) and own.startswith(f"{run}@")}
        return f"{RUNS[run]} optimizer.lr={min(tried, key=tried.get).partition('@')[2]}"
    return f"{RUNS[run]} {SHORT} optimizer.lr={lr}" if lr else RUNS[run]


def is_trial(name):
    return "@" in name and not name.endswith("@best")


def start(name, words, corpus, out):
    data = [f"data.path={corpus / 'train'}", f"data.validation={corpus / 'validation'}", f"out={out}"]
    program = [HERE / "peer.py"] if name.startswith("peer") else ["-m", "archspan", "train"]
    return subprocess.Popen([sys.executable, *program, *words.split(), *data])


def train(runs, model, corpus, timed):
    """At the same time. Yields each one's results."""
    with tempfile.TemporaryDirectory() as folder:
        started = {name: start(name, f"{model} {words}", corpus, Path(folder, name)) for name, words in runs.items()}
        for name in (name for name, process in started.items() if process.wait() == 0):
            lines = list(map(json.loads, Path(folder, name, "metrics.jsonl").read_text().splitlines()))
            times = accumulate((line["step_time"] for line in lines[1:]), initial=0)  # the first step compiles
            measured = [(line, time) for line, time in zip(lines, times, strict=True) if "val_loss" in line]
            curve = {line["tokens"]: round(line["val_loss"], 4) for line, _ in measured}
            seconds = [round(time, 1) for _, time in measured] if timed else None
            yield name, {"settings": runs[name], "environment": environment(), "val_loss": curve, "seconds": seconds}


def report(results):
    for name, result in results.items():
        losses, note = [*result["val_loss"].values()], ""
        if "bf16" in results and "@" not in name:
            gap = losses[-1] / final(results["bf16"]) - 1
            note = f"{gap:+.2%} {'misses' if gap > TOLERANCE else 'passes'}"
        elif result["seconds"] and "peer@best" in results and losses[-1] <= (goal := final(results["peer@best"])):
            note = f"at the peer's loss after {np.interp(goal, losses[::-1], result['seconds'][::-1]):.0f} s"
        print(f"{name:16} {losses[-1]:.4f} {note}")


def plot(results, path):
    from matplotlib import pyplot

    race = {name: result for name, result in results.items() if name.endswith("@best")}
    figure, axes = pyplot.subplots(1, 2 + bool(race), figsize=(8 + 4 * bool(race), 3.2), layout="constrained")
    reference = np.array([*results["bf16"]["val_loss"].values()])
    for name, result in (item for item in results.items() if "@" not in item[0]):
        millions, losses = np.array([(int(tokens) / 1e6, loss) for tokens, loss in result["val_loss"].items()]).T
        axes[0].plot(millions, losses, label=name)
        axes[1].plot(millions, 100 * (losses / reference - 1), label=name)
    axes[0].set(xlabel="million tokens", ylabel="validation loss")
    axes[1].set(xlabel="million tokens", ylabel="% above bf16")
    for name, result in race.items():
        axes[2].plot(result["seconds"], [*result["val_loss"].values()], label=name.removesuffix("@best"))
    if race:
        axes[2].set(xlabel="seconds", ylabel="validation loss", ylim=(None, 2.4))
    for own in axes:
        own.legend(frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("runs", nargs="*", help=f"of {', '.join(RUNS)}")
    parser.add_argument("--together", action="store_true")
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for names in [arguments.runs] if arguments.together else [[name] for name in arguments.runs]:
        runs, model = {name: words_of(name, results) for name in names}, EXPERTS if arguments.experts else DENSE
        for name, result in train(runs, model, arguments.corpus, timed=not arguments.together):
            results[name] = result
            arguments.results.write_text(json.dumps(results, indent=2) + "\n")
    report(results)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
