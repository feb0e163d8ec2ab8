"""5-shot MMLU on one GPU: all questions by `archspan eval`, and every tenth by lm-eval.

    python benchmarks/eval_speed.py MODEL CSV_FOLDER [--every 10] [--batch-size auto]

MODEL is a folder with a config and a tokenizer, and both sides draw random weights in bf16. Ours is timed whole, and
the peer from when its model is loaded.
"""

import argparse
import time
from pathlib import Path

import torch
from eval_peer import lm_eval_scores
from speed import environment
from transformers import AutoConfig, AutoModelForCausalLM

import archspan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=10)
    parser.add_argument("--batch-size", default="auto")
    given, start = parser.parse_args(), time.perf_counter()
    ours = archspan.eval(None, {"model.path": given.model, "model.init": "random", "data.path": given.folder})
    speed = ours["count"] / (seconds := time.perf_counter() - start)
    print(environment(), {key: ours[key] for key in ("count", "tokens", "seconds")})
    print(f"ours: {seconds:.1f} s, {speed:.1f} questions/s", flush=True)

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(given.model), dtype=torch.bfloat16).eval()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it would make a plan for each new length
    options = {"tokenizer": given.model, "batch_size": given.batch_size}
    scores, seconds = lm_eval_scores(model, given.folder, ours["subjects"], slice(None, None, given.every), **options)
    theirs = len(scores) / seconds
    print(f"peer: {len(scores)} in {seconds:.1f} s, {theirs:.1f} questions/s; {speed / theirs:.2f}x, target 3x")


if __name__ == "__main__":
    main()
