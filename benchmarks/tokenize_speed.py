"""The speed of `archspan tokenize` beside the tokenizers library's own, and its memory at each size of input.

    python benchmarks/tokenize_speed.py TEXT_FILE --megabytes 100 1000

The corpus is JSONL: the text's lines, drawn at random into documents of about 4,000 characters. The library's figure is
its batch call alone, on documents that are already in memory and with the result thrown away. Ours is the whole verb:
loading the tokenizer, hashing, reading, parsing, encoding and writing. Each is run in a fresh process, in turns.
Python's imports are outside both.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import archspan
from archspan.data.rows import read_rows
from archspan.data.tokenizer import load_tokenizer


def write_corpus(text: Path, corpus: Path, megabytes: int) -> None:
    lines = [line for row in read_rows(text, text.name) for line in "".join(row.value).splitlines(keepends=True)]
    count = max(1, 4000 * len(lines) // sum(map(len, lines)))
    chooser = random.Random(0)
    with corpus.open("wb") as file:
        while file.tell() < megabytes * 10**6:
            file.write(json.dumps({"text": "".join(chooser.choices(lines, k=count))}).encode() + b"\n")


def library(corpus: Path, tokenizer: str, call: str) -> None:
    encode = getattr(load_tokenizer(tokenizer).backend_tokenizer, call)
    with corpus.open() as file:
        documents = [json.loads(line)["text"] for line in file]
    with Clock(call, corpus):
        for start in range(0, len(documents), 1000):
            encode(documents[start : start + 1000])


def ours(corpus: Path, tokenizer: str) -> None:
    importlib.import_module("archspan.jobs.tokenize")
    load_tokenizer(tokenizer)  # for its imports
    with Clock("archspan tokenize", corpus), tempfile.TemporaryDirectory() as out:
        settings = {"data.path": corpus, "data.cache": out, "model.tokenizer": tokenizer, "out": f"{out}/corpus"}
        archspan.tokenize(None, settings)


class Clock:
    def __init__(self, name: str, corpus: Path) -> None:
        self.name, self.megabytes = name, corpus.stat().st_size / 1e6

    def __enter__(self) -> None:
        self.wall, self.cpu = time.perf_counter(), time.process_time()

    def __exit__(self, *_: object) -> None:
        wall, cpu = time.perf_counter() - self.wall, time.process_time() - self.cpu
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        speed = self.megabytes / wall
        print(f"{self.name:18} {self.megabytes:5.0f} MB {speed:6.2f} MB/s {cpu:7.1f} CPU s {peak:6.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100], help="the library runs on the first only")
    parser.add_argument("--repeats", type=int, default=3, help="of the first size")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores")
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus.jsonl")
        write_corpus(arguments.text, corpus, arguments.megabytes[0])
        for _ in range(arguments.repeats):
            for call in ("encode_batch", "encode_batch_fast"):
                fresh.submit(library, corpus, arguments.tokenizer, call).result()
            fresh.submit(ours, corpus, arguments.tokenizer).result()
        for megabytes in arguments.megabytes[1:]:
            write_corpus(arguments.text, corpus, megabytes)
            fresh.submit(ours, corpus, arguments.tokenizer).result()


if __name__ == "__main__":
    main()
