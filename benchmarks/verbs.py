"""Every verb's seconds and peak memory on an input and on one ten times its size, from the shell and from Python.

    python benchmarks/verbs.py [GROUP...] [--sizes 1 10] [--ways shell python]

From the shell, a figure is the whole command. From Python it is the call, in a process that has imported the verb. The
inputs are made here, from seeds. A group's commands run in order, and each may use what those before it wrote.
"""

import argparse
import csv
import json
import os
import random
import shlex
import shutil
import string
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import archspan
from archspan.config.load import parse_overrides

SHORT = "ranks=1 data.path=mock data.validation= data.seq_len=32 train.global_batch=1 optimizer.schedule=constant"
SHORT += " optimizer.warmup_steps=0"
NARROW = "hidden_size=32 intermediate_size=64 num_hidden_layers=1 num_attention_heads=2 num_key_value_heads=1"
SMALLEST = "tiny ranks=1 " + " ".join(f"model.config.{word}" for word in NARROW.split())


def sentences():
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))) for _ in range(20_000)]
    return lambda count: " ".join(draw.choices(words, k=count))


def write_rows(name, rows):
    with Path(name).open("w") as file:  # line by line, since a command's peak starts from that of this process
        file.writelines(json.dumps(row) + "\n" for row in rows)


def a_models_life(what, fields):
    model = " ".join(f"model.config.{word}" for word in fields.split())
    data = "data.path=mock data.seq_len=32 ranks=1"
    yield f"train a step and save, {what}", f"train tiny {SHORT} {model} train.steps=2 train.stop_at=1 out=run"
    yield "resume for a step", "train run/config.toml checkpoint.save=false"
    yield "export", "export model.path=run export.dtype=bf16 out=model"
    yield "load and evaluate a sample", f"eval model.path=model {data} eval.task=perplexity eval.limit=1"
    yield "quantize by rounding", f"quantize model.path=model {data} quantize.samples=1 quantize.method=rtn out=nvfp4"
    yield "load that and generate", "generate model.path=nvfp4 generate.prompt=a generate.max_tokens=2"


def weights(size):
    fields = f"hidden_size=1024 intermediate_size=3072 head_dim=128 num_hidden_layers={4 * size}"
    yield from a_models_life("50M parameters", fields)


def tensors(size):
    fields = "model_type=qwen3_moe num_experts=128 num_experts_per_tok=8 moe_intermediate_size=16"
    yield from a_models_life("1,536 experts' matrices", f"{fields} num_hidden_layers={4 * size}")


def steps(size):
    yield "train, 300 steps", f"train {SMALLEST} {SHORT} train.steps={300 * size} out=steps"
    passes = f"train.steps=1 train.global_batch={200 * size} train.micro_batch=1"
    yield "train, a step of 200 passes", f"train {SMALLEST} {SHORT} {passes} out=passes"


def texts(size):
    say = sentences()
    write_rows("web.jsonl", ({"text": say(615)} for _ in range(1250 * size)))
    yield "tokenize, 5 MB", "tokenize data.path=web.jsonl model.tokenizer=openai-community/gpt2 out=web"
    turns = ([{"role": role, "content": say(40)} for role in ("user", "assistant")] for _ in range(5000 * size))
    write_rows("chats.jsonl", ({"messages": own} for own in turns))
    chats = "model.tokenizer=HuggingFaceTB/SmolLM2-135M-Instruct model.config.vocab_size=49152 data.path=chats.jsonl"
    first = f"train {SMALLEST} {SHORT} {chats} data.seq_len=1024 train.steps=1"
    yield "train's first step, 5,000 conversations", f"{first} out=first"
    yield "the same from the cache", f"{first} out=again"


def passes(size):
    run_in_shell(f"train {SMALLEST} {SHORT} train.steps=1 out=smallest")
    run_in_shell(f"train tiny {SHORT} train.steps=1 model.config.num_hidden_layers={4 * size} out=deep")
    say, small = sentences(), "model.path=smallest ranks=1 data.seq_len=128"
    for split, count in (("dev", 5), ("test", 28 * size)):
        Path("mmlu", split).mkdir(parents=True)
        for subject in range(10):
            with Path("mmlu", split, f"subject_{subject}_{split}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([say(8), *(say(1) for _ in "ABCD"), "ABCD"[n % 4]] for n in range(count))
    yield "eval, 280 questions", f"eval {small} data.path=mmlu"
    yield "eval, 500 samples", f"eval {small} data.path=mock eval.task=perplexity eval.limit={500 * size}"
    write_rows("prompts.jsonl", ({"prompt": say(8)} for _ in range(500 * size)))
    yield "generate, 500 prompts", f"generate {small} data.path=prompts.jsonl generate.max_tokens=32 out=out"
    yield "quantize by GPTQ, 500 samples", f"quantize {small} data.path=mock quantize.samples={500 * size} out=samples"
    few = "ranks=1 data.path=mock data.seq_len=128 quantize.samples=16"
    yield "quantize by GPTQ, 4 layers", f"quantize model.path=deep {few} out=layers"


def clusters(size):
    yield "plan, 128 GPUs", f"plan qwen3-30b-a3b cluster.gpu=h100 cluster.nodes={16 * size}"
    Path("sweep.toml").write_text(f'base = "tiny"\n[sweep]\nseed = {list(range(20 * size))}\n')
    yield "submit --dry-run, 20 points", "submit sweep.toml data.path=mock data.validation= out=sweep --dry-run"
    yield "status", "status sweep"


def reports(size):
    run_in_shell(f"train {SMALLEST} {SHORT} train.steps=1 checkpoint.save=false out=run")
    line, draw = json.loads(Path("run/metrics.jsonl").read_text()), random.Random(0)
    for name, runs, count in (("long", 1, 100_000 * size), ("many", 20 * size, 1000)):
        for folder in (shutil.copytree("run", Path(name, str(number))) for number in range(runs)):
            write_rows(folder / "metrics.jsonl", (line | {"step": n + 1, "loss": draw.random()} for n in range(count)))
    yield "report, 100,000 steps", "report long/0"
    yield "report, 20 runs", "report " + " ".join(map(str, Path("many").iterdir()))


def starts(_):
    yield "doctor", "doctor ranks=1"
    yield "train a step, the smallest model", f"train {SMALLEST} {SHORT} train.steps=1 out=one"
    yield "the same on 2 ranks", f"train {SMALLEST} {SHORT} train.steps=1 ranks=2 train.global_batch=2 out=two"


GROUPS = {own.__name__: own for own in (starts, weights, tensors, steps, texts, passes, clusters, reports)}


def finished(command):
    """Its seconds and its peak in MiB."""
    start, environment = time.perf_counter(), os.environ | {"ARCHSPAN_CACHE": str(Path("cache").absolute())}
    with Path("output").open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{shlex.join(command)} failed:\n{Path('output').read_text()[-2000:]}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def run_in_shell(words):
    return finished([str(Path(sys.executable).with_name("archspan")), *words.split()])


def run_in_python(words):
    _, peak = finished([sys.executable, os.path.realpath(__file__), "--call", words])
    return float(Path("seconds").read_text()), peak


def call(verb, *words):
    import_module({"status": "archspan.cluster.follow", "report": "archspan.reports.compare"}.get(verb, JOBS))
    settings = [word for word in words if "=" in word]
    named = [word for word in words if word not in (*settings, "--dry-run")]
    arguments = named if verb in ("status", "report") else [*(named or [None]), parse_overrides(settings)]
    start = time.perf_counter()
    getattr(archspan, verb)(*arguments, **({"dry_run": True} if "--dry-run" in words else {}))
    Path("seconds").write_text(str(time.perf_counter() - start))


JOBS = "archspan.jobs.train"  # which imports what the others do
WAYS = {"shell": run_in_shell, "python": run_in_python}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=GROUPS, metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--call", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.call:
        return call(*given.call.split())
    print(f"{'':52}" + "".join(f"{f'{way}, {size}x':>22}" for way in given.ways for size in given.sizes))
    for group in given.groups:
        found = {}
        for way in given.ways:
            for size in given.sizes:
                with tempfile.TemporaryDirectory() as folder:
                    os.chdir(folder)
                    for name, words in GROUPS[group](size):
                        found.setdefault(name, []).append(WAYS[way](words))
        for name, figures in found.items():
            print(f"{name:52}" + "".join(f"{seconds:10.2f} s{peak:6.0f} MiB" for seconds, peak in figures), flush=True)


if __name__ == "__main__":
    main()
