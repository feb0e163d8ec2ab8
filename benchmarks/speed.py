"""Training speed on one GPU, beside the fastest peer.

    python benchmarks/speed.py CORPUS CASE... [--set key=value ...] [--out results.json] [--peer WORD | --no-peer]

CORPUS is a folder that `corpus.py` wrote. Each case runs `archspan train` and then its peer, as processes of their own,
on the same samples. A step is 32,768 tokens, and a figure is the median of the steps after the first two.

The `llava` cases take a folder that `captions.py` wrote, and a step has about as many tokens. Their images per second
are the median tokens per second times the timed steps' images per token, and padding never counts.

The `draft` cases write a target with random weights into CORPUS. Offline its depth makes no difference, so it has 4
layers, and the steps pass over 16 samples again and again.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import NamedTuple

HERE = Path(__file__).parent
COMMON = (
    "ranks=1 train.steps=10 train.global_batch=8 optimizer.state=bf16 optimizer.warmup_steps=4 checkpoint.save=false"
)
WARM_UP = 2


class Case(NamedTuple):
    ours: str
    peers: tuple[str, ...] = ()  # the settings of each, on top of ours
    target: float | None = None  # the ratio to the best of them
    images: str | None = None  # the JSON file of a case that has them
    target_layers: int = 0  # of a draft's target, which has the other sizes of Qwen3-8B


def peers(precision, *micro_batches):
    return tuple(f"train.precision={precision} train.micro_batch={size}" for size in micro_batches)


FP8, BF16 = "train.precision=fp8 train.fp8_head=true", "train.precision=bf16 train.fp8_head=false"
BIG, SMALL = "qwen3-8b optimizer.lr=3e-5", "qwen3-0.6b"
MIDDLE = f"{SMALL} model.config.hidden_size=2048 model.config.intermediate_size=6144"  # Qwen3-1.7B
PACKED = "data.seq_len=2048 train.global_batch=16 data.isolate_documents=true"
CUT = "layout.pp=1 layout.ep=1 train.recompute=none optimizer.lr=3e-5 model.config.num_hidden_layers"
LLAVA = "model.vision= model.init=random train.precision=fp8"
DRAFT = "eagle3-online data.max_tokens=65537"
CASES = {
    "8b-fp8": Case(f"{BIG} {FP8}", peers("fp8", 2, 4), 1.32),
    "8b-bf16": Case(f"{BIG} {BF16}", peers("bf16", 2), 1.04),
    "8b-lora": Case(f"{BIG} {FP8} lora.rank=16", peers("bf16", 4), 1.67),
    "8b-80gb": Case(f"{BIG} {FP8} train.recompute=selective"),
    "0.6b": Case(f"{SMALL} {FP8}", peers("bf16", 8), 1.26),
    "0.6b-muon": Case(f"{SMALL} {FP8} optimizer.name=muon"),
    "0.6b-packed": Case(f"{SMALL} {FP8} {PACKED}"),
    "1.7b-packed": Case(f"{MIDDLE} {FP8} {PACKED}", peers("fp8", 16), 1.2),
    "llama-8k": Case(f"llama3-8b {FP8} optimizer.lr=3e-5 train.global_batch=4", peers("fp8", 2), 1.2),
    "30b-a3b": Case(f"qwen3-30b-a3b {FP8} {CUT}=8", peers("bf16", 4, 8), 1.66),
    "nemotron": Case(f"nemotron-3-nano {FP8} {CUT}=9", peers("bf16", 4, 8), 1.5),
    "draft": Case(f"{DRAFT} {FP8}", peers("bf16", 2), 1.5, target_layers=4),
    "draft-bf16": Case(f"{DRAFT} {BF16}", target_layers=4),
    "draft-online": Case(f"{DRAFT} {FP8}", target_layers=36),
    "llava-projector": Case(  # six captions with their images fill a sample
        f"llava-7b-projector {LLAVA} data.seq_len=3712 train.global_batch=9",
        peers("bf16", 5) + peers("fp8", 5),
        1.6,
        images="captions.json",
    ),
    "llava-finetune": Case(
        f"llava-7b-finetune {LLAVA}", peers("bf16", 3) + peers("fp8", 3), images="conversations.json"
    ),
}


def random_target(corpus, layers):
    if not (folder := corpus / f"target-{layers}").exists():
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        from archspan.config.load import load_settings

        config = AutoConfig.for_model(**load_settings("qwen3-8b").model.config | {"num_hidden_layers": layers})
        with torch.device("cuda"):
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        torch.cuda.empty_cache()
    return folder


def peer_of(case):
    return HERE / ("draft_speed_peer.py" if case.target_layers else "peer.py")


def words_of(case, corpus):
    recipe, *own = case.ours.split()
    model = [f"model.path={corpus / 'model'}"] if case.images else []
    model += [f"teacher.path={random_target(corpus, case.target_layers)}"] if case.target_layers else []
    model += [f"teacher.states={corpus / 'states'}"] if case.target_layers == 4 else []
    return [recipe, *COMMON.split(), f"data.path={corpus / (case.images or 'train')}", *model, *own]


def images_of_steps(words):
    from archspan.config.load import load_settings, parse_overrides
    from archspan.jobs.inputs import open_inputs, resolved_course

    inputs = open_inputs(load_settings(words[0], parse_overrides([*words[1:], "out="])))
    stream, steps = inputs.data.stream(), resolved_course(inputs).batches(0, 0)
    return [sum(len(stream[number].images) for number in numbers) for numbers in steps]


def image_figures(lines, images):
    """The peer says how many `images` each of its steps has, since it regroups them."""
    timed, waits = lines[WARM_UP:], [line.get("data_wait") for line in lines[WARM_UP:]]
    images = [line.get("images", count) for line, count in zip(lines, images, strict=True)]
    count, tokens = sum(images[WARM_UP:]), lines[-1]["tokens"] - lines[WARM_UP - 1]["tokens"]
    seconds = sum(line["step_time"] for line in timed)
    return {
        "images_per_s": median(line["tokens_per_s"] for line in timed) * count / tokens,
        "mean_images_per_s": count / seconds,
        "data_wait_share": None if None in waits else sum(waits) / seconds,
        "padding": [line["padding"] for line in lines if "padding" in line],
        "images": images,
    }


def measure(program, words, images=None):
    with tempfile.TemporaryDirectory() as out:
        started, first, metrics = time.time(), None, Path(out, "metrics.jsonl")
        process = subprocess.Popen([sys.executable, *program, *words, f"out={out}"], stdout=subprocess.DEVNULL)
        while process.poll() is None:
            if first is None and metrics.exists() and metrics.stat().st_size:
                first = time.time() - started
            time.sleep(0.1)
        if process.returncode:
            return None
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    return {
        "tokens_per_s": median(line["tokens_per_s"] for line in lines[WARM_UP:]),
        "tflops": median(line.get("tflops_per_gpu", 0) for line in lines[WARM_UP:]),
        "peak_memory_gib": lines[-1]["peak_memory_gib"],
        "first_step_s": first,
        "expert_load_max": [line["expert_load_max"] for line in lines if "expert_load_max" in line],
        "losses": [line["loss"] for line in lines],
        "step_times": [line["step_time"] for line in lines],
        "settings": words,
    } | (image_figures(lines, images.result()) if images else {})


def environment():
    def output(*command):
        if shutil.which(command[0]):
            return subprocess.run(command, capture_output=True, text=True, cwd=HERE).stdout.strip()

    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "commit": os.environ.get("COMMIT") or output("git", "describe", "--always", "--dirty"),
        "gpu": output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"),
        **{name: installed.get(name) for name in ("torch", "triton", "transformers", "torchao", "peft", "speculators")},
    }


def describe(result):
    if result is None:
        return "failed"
    first, *_, last = (float("nan") if loss is None else loss for loss in result["losses"])
    images = ""
    if "images" in result:
        wait = "unknown" if result["data_wait_share"] is None else f"{result['data_wait_share']:.2%}"
        images = f"{result['images_per_s']:.2f} images/s (mean {result['mean_images_per_s']:.2f}), data wait {wait}, "
    return (
        f"{images}{result['tokens_per_s']:,.0f} tokens/s, {result['peak_memory_gib']:.1f} GiB, "
        f"first step after {result['first_step_s'] or 0:.0f} s, loss {first:.3f} to {last:.3f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--set", nargs="+", default=[], help="settings on top of each case's")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--peer", default="", help="only the peers whose settings have this word, such as bf16")
    parser.add_argument("--no-peer", action="store_true")
    arguments = parser.parse_args()
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # ours has it, so the peer does
    results = {"environment": environment()}
    print(results["environment"])
    for name in arguments.cases:
        case = CASES[name]
        words = [*words_of(case, arguments.corpus), *arguments.set]
        images = case.images and ThreadPoolExecutor(1).submit(images_of_steps, words)  # while ours starts
        ours = results[name] = measure(["-m", "archspan", "train"], words, images)
        print(f"{name}: {describe(ours)}", flush=True)
        for settings in () if arguments.no_peer else (own for own in case.peers if arguments.peer in own):
            peer = measure([peer_of(case)], [*words, *settings.split()], images=images)
            results[f"{name} peer, {settings}"] = peer
            target = f", target {case.target}x" if case.target else ""
            ratio = f"; {ours['tokens_per_s'] / peer['tokens_per_s']:.3f}x{target}" if ours and peer else ""
            print(f"{name} peer, {settings}: {describe(peer)}{ratio}", flush=True)
        if arguments.out:
            arguments.out.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
