"""Whether a lower precision trains as well as bf16 with fp32 state, and how soon each run reaches the peer's loss.

    python benchmarks/convergence.py CORPUS RESULTS.json [RUN ...] [--together] [--set key=value ...] [--plot FILE]

CORPUS is a folder that `corpus.py --tokens 100000000` wrote. A model of 113M parameters sees 100M tokens, and its
validation curve joins those already in RESULTS.json. A run passes if it ends within 1% of `bf16`; `bf16-seed-2` shows
how far two seeds differ. `RUN@LR` tries a learning rate on 20M tokens.
Runs that share the GPU, with `--together`, are not timed.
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

COMMON = """
    qwen3-0.6b ranks=1 checkpoint.save=false model.tokenizer= model.config.vocab_size=49152 model.config.hidden_size=768
    model.config.intermediate_size=2048 model.config.num_hidden_layers=12 model.config.num_attention_heads=6
    model.config.num_key_value_heads=2 model.config.bos_token_id=1 model.config.eos_token_id=2 data.seq_len=1024
    train.steps= train.tokens=100000000 train.global_batch=64 train.micro_batch=32 train.validate_every=100
    train.validation_samples=512 optimizer.lr=1.5e-3 optimizer.warmup_steps=100 train.fp8_head=false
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


def start(name, corpus, more, out):
    run, _, lr = name.partition("@")
    words = [*RUNS[run].split(), *(f"{SHORT} optimizer.lr={lr}".split() if lr else ()), *more]
    data = [f"data.path={corpus / 'train'}", f"data.validation={corpus / 'validation'}", f"out={out}"]
    program = [HERE / "peer.py"] if run == "peer" else ["-m", "archspan", "train"]
    return words, subprocess.Popen([sys.executable, *program, *COMMON.split(), *data, *words])


def train(names, corpus, more):
    """At the same time. Yields each one's results."""
    with tempfile.TemporaryDirectory() as folder:
        started = {name: start(name, corpus, more, Path(folder, name)) for name in names}
        for name, (words, process) in started.items():
            if process.wait() == 0:
                lines = list(map(json.loads, Path(folder, name, "metrics.jsonl").read_text().splitlines()))
                times = accumulate((line["step_time"] for line in lines[1:]), initial=0)  # the first step compiles
                measured = [(line, time) for line, time in zip(lines, times, strict=True) if "val_loss" in line]
                curve = {line["tokens"]: round(line["val_loss"], 4) for line, _ in measured}
                seconds = [round(time, 1) for _, time in measured] if len(names) == 1 else None
                yield (
                    name,
                    {"settings": " ".join(words), "environment": environment(), "val_loss": curve, "seconds": seconds},
                )


def report(results):
    finals = {name: [*result["val_loss"].values()][-1] for name, result in results.items()}
    for name, loss in finals.items():
        losses, seconds, notes = [*results[name]["val_loss"].values()], results[name]["seconds"], []
        if "bf16" in finals and "@" not in name:
            gap = loss / finals["bf16"] - 1
            notes.append(f"{gap:+.2%} {'misses' if gap > TOLERANCE else 'passes'}")
        if "peer" in finals and "@" not in name and seconds and loss <= finals["peer"]:
            notes.append(f"at the peer's loss after {np.interp(finals['peer'], losses[::-1], seconds[::-1]):.0f} s")
        print(f"{name:16} {loss:.4f}", *notes)


def plot(results, path):
    from matplotlib import pyplot

    figure, (curves, gaps) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    reference = list(results["bf16"]["val_loss"].values())
    for name, result in (item for item in results.items() if "@" not in item[0]):
        millions, losses = [int(tokens) / 1e6 for tokens in result["val_loss"]], list(result["val_loss"].values())
        curves.plot(millions, losses, label=name)
        gaps.plot(millions, [100 * (a / b - 1) for a, b in zip(losses, reference, strict=True)])
    curves.set(xlabel="million tokens", ylabel="validation loss")
    gaps.set(xlabel="million tokens", ylabel="% above bf16")
    curves.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("runs", nargs="*", help=f"of {', '.join(RUNS)}")
    parser.add_argument("--together", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], help="settings on top of each run's")
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for names in [arguments.runs] if arguments.together else [[name] for name in arguments.runs]:
        for name, result in train(names, arguments.corpus, arguments.set):
            results[name] = result
            arguments.results.write_text(json.dumps(results, indent=2) + "\n")
    report(results)
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
