"""Each format's KL divergence from the original model.

    python benchmarks/quantize_accuracy.py MODEL CALIBRATION.txt TEST.txt OUT [--formats nvfp4 ...] [--distill]

It calibrates on 32 x 1,024 tokens and tests on 16 x 1,024. Those are also saved in OUT, for `quantize_peer.py`. One
sequence can decide so small a test, so a second figure takes 256.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from speed import environment
from transformers import AutoTokenizer

import archspan

LENGTH, SEQUENCES = 1024, {"calibration": 32, "test": 16}
MANY = 256
FORMATS = {
    "nvfp4": {"format": "nvfp4"},
    "nvfp4-weights": {"format": "nvfp4", "activations": False},
    "int4": {"format": "int4"},
    "fp8": {"format": "fp8"},
    "nvfp4-rtn": {"format": "nvfp4", "method": "rtn"},
    "nvfp4-weights-rtn": {"format": "nvfp4", "activations": False, "method": "rtn"},
}
DISTILLING = {
    "train": {"objective": "distill", "steps": 122, "global_batch": 8},
    "optimizer": {"lr": 5e-4, "weight_decay": 0},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in (*SEQUENCES, "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--distill", action="store_true", help="the first format, on all of CALIBRATION.txt")
    given, results = parser.parse_args(), {"environment": environment()}
    given.out.mkdir(parents=True, exist_ok=True)
    for name, count in SEQUENCES.items():
        tokens = AutoTokenizer.from_pretrained(given.model).encode(getattr(given, name).read_text(encoding="utf-8"))
        np.save(given.out / f"{name}.npy", np.reshape(tokens[: count * LENGTH], (count, LENGTH)))

    def run(verb, model, text, name, settings):
        return verb(
            None, {"model.path": model, "data.path": text, "data.seq_len": LENGTH, "out": given.out / name} | settings
        )

    def measure(name):
        task = {"task": "perplexity", "reference": given.model, "limit": MANY}
        run(archspan.eval, given.out / name, given.test, name, {"eval": task})
        each = [json.loads(line)["kl"] for line in (given.out / name / "eval.jsonl").read_text().splitlines()]
        few = each[: SEQUENCES["test"]]
        results[name] = {"kl": np.mean(few), "worst": max(few), f"kl of {len(each)}": np.mean(each)}
        results[name]["lost sequences"] = sum(own > 1 for own in each)
        (given.out / "results.json").write_text(json.dumps(results, indent=2) + "\n")

    for name in given.formats:
        first = {"quantize.samples": SEQUENCES["calibration"], "data.max_tokens": SEQUENCES["calibration"] * LENGTH + 1}
        run(archspan.quantize, given.model, given.calibration, name, {"quantize": FORMATS[name]} | first)
        measure(name)
    if given.distill:
        student = given.out / next(iter(given.formats))
        run(archspan.train, student, given.calibration, "distilled", DISTILLING | {"teacher.path": given.model})
        measure("distilled")
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
