"""Whether a lower precision trains as well as bf16 with fp32 state.

    python benchmarks/convergence.py CORPUS RESULTS.json [RUN ...] [--plot FILE]

CORPUS is a folder that `corpus.py --tokens 100000000` wrote. A model of 113M parameters sees 100M tokens. The runs that
are named share the GPU, and their validation curves join those already in RESULTS.json. A run passes if it ends within
1% of `bf16`; `bf16-seed-2` shows how far two seeds differ.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from speed import environment

COMMON = """
    qwen3-0.6b ranks=1 checkpoint.save=false model.tokenizer= model.config.vocab_size=49152 model.config.hidden_size=768
    model.config.intermediate_size=2048 model.config.num_hidden_layers=12 model.config.num_attention_heads=6
    model.config.num_key_value_heads=2 model.config.bos_token_id=1 model.config.eos_token_id=2 data.seq_len=1024
    train.steps= train.tokens=100000000 train.global_batch=64 train.micro_batch=32 train.validate_every=100
    train.validation_samples=512 optimizer.lr=1.5e-3 optimizer.warmup_steps=100
"""
RUNS = {
    "bf16": "train.precision=bf16",
    "bf16-seed-2": "train.precision=bf16 seed=2",
    "fp8": "train.precision=fp8 train.fp8_head=true optimizer.state=bf16",
    "fp8-layers": "train.precision=fp8 train.fp8_head=false optimizer.state=bf16",
}
TOLERANCE = 0.01


def train(corpus, names):
    data = [f"data.path={corpus / 'train'}", f"data.validation={corpus / 'validation'}"]
    command = [sys.executable, "-m", "archspan", "train", *COMMON.split(), *data]
    with tempfile.TemporaryDirectory() as folder:
        started = {name: subprocess.Popen([*command, *RUNS[name].split(), f"out={folder}/{name}"]) for name in names}
        for name, process in started.items():
            if process.wait() == 0:
                lines = map(json.loads, Path(folder, name, "metrics.jsonl").read_text().splitlines())
                curve = {line["tokens"]: round(line["val_loss"], 4) for line in lines if "val_loss" in line}
                yield name, {"settings": RUNS[name], "environment": environment(), "val_loss": curve}


def plot(results, path):
    from matplotlib import pyplot

    figure, (curves, gaps) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    reference = list(results["bf16"]["val_loss"].values())
    for name, result in results.items():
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
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    results |= train(arguments.corpus, arguments.runs)
    arguments.results.write_text(json.dumps(results, indent=2) + "\n")
    finals = {name: [*result["val_loss"].values()][-1] for name, result in results.items()}
    for name, loss in finals.items():
        gap = loss / finals["bf16"] - 1
        print(f"{name:12} {loss:.4f} {gap:+.2%} {'misses' if gap > TOLERANCE else 'passes'}")
    if arguments.plot:
        plot(results, arguments.plot)


if __name__ == "__main__":
    main()
