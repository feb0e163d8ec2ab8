"""Whether LoRA over frozen FP8 weights follows the loss curve of LoRA over bf16.

    python benchmarks/lora_curve.py CORPUS

The model of `convergence.py` is pretrained on 10M tokens, and then adapted to the packages that were held out.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
from convergence import DENSE, FP8, RUNS

import archspan
from archspan.config.load import parse_overrides

ADAPT = """
    ranks=1 checkpoint.save=false lora.rank=16 optimizer.lr=2e-3 data.seq_len=1024 train.steps=100 train.global_batch=16
"""


def main(corpus, folder):
    recipe, *words = f"{DENSE} {FP8} train.tokens=10000000 optimizer.warmup_steps=30 checkpoint.save=true".split()
    archspan.train(recipe, parse_overrides(words) | {"data.path": corpus / "train", "out": folder / "base"})
    curves = {}
    for name in ("bf16", "fp8"):
        paths = {"model.path": folder / "base", "data.path": corpus / "validation", "out": folder / name}
        archspan.train(None, parse_overrides(f"{ADAPT} {RUNS[name]} optimizer.state=fp32".split()) | paths)
        lines = (folder / name / "metrics.jsonl").read_text().splitlines()
        curves[name] = np.array([json.loads(line)["loss"] for line in lines])
        print(f"{name}, mean of each 20 steps:", *curves[name].reshape(-1, 20).mean(1).round(4))
    print(f"largest difference of a step: {np.abs(curves['fp8'] / curves['bf16'] - 1).max():.2%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder))
