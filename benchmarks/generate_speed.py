"""Batched greedy generation on one GPU, beside transformers' `generate`.

    python benchmarks/generate_speed.py MODEL QUESTIONS.jsonl [--prompts 256] [--tokens 128] [--batches 256]

MODEL is a folder with a config and a tokenizer, and both sides draw random weights in bf16. Reading the prompts is
timed, and loading is not. The peer gets them sorted by length, and each of its batch sizes has a short run first. It
is timed with PyTorch's choice of attention, and without cuDNN's, which makes a plan for each new length.
"""

import argparse
import json
import tempfile
import time
from itertools import product
from pathlib import Path

import torch
from speed import environment
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import archspan


def ours(given, out):
    data = {"data.path": given.questions, "data.limit": given.prompts, "generate.max_tokens": given.tokens}
    archspan.generate(None, {"model.path": given.model, "model.init": "random", "ranks": 1, "out": out, **data})
    rows = Path(out, "generations.jsonl").read_text().splitlines()
    return json.loads(Path(out, "generate.json").read_text()), [json.loads(row)["messages"][:-1] for row in rows]


def peer(given, conversations):
    tokenizer = AutoTokenizer.from_pretrained(given.model, padding_side="left")
    texts = sorted(tokenizer.apply_chat_template(conversations, add_generation_prompt=True, tokenize=False), key=len)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(given.model), dtype=torch.bfloat16).eval()

    def complete(own, count):
        inputs = tokenizer(own, padding=True, add_special_tokens=False, return_tensors="pt").to(model.device)
        tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False, pad_token_id=tokenizer.pad_token_id)
        return tokens[:, inputs.input_ids.shape[1] :].cpu().numel()

    for size, cudnn in product(given.batches, (False, True)):
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        complete(texts[:size], 3)
        start = time.perf_counter()
        tokens = sum(complete(texts[first : first + size], given.tokens) for first in range(0, len(texts), size))
        yield f"at batch {size}, {'with' if cudnn else 'without'} cuDNN", tokens / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("questions")
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--batches", type=int, nargs="*", default=[256])
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as out:
        summary, conversations = ours(given, out)
    print(environment(), summary, flush=True)
    for name, speed in peer(given, conversations) if given.batches else ():
        print(f"peer {name}: {speed:,.0f} tokens/s; {summary['tokens_per_s'] / speed:.2f}x, target 3x")


if __name__ == "__main__":
    main()
