"""How long a blend of 1,000 sources and a trillion tokens takes to give its first batch, and a late one.

    python benchmarks/blend_start.py

Each source is a real pair with a billion tokens in a million documents. Its .bin is a sparse file, so this measures
our work and not a disk's. The .idx is written once and linked to.

A first start reads every .bin for its largest id, but not the holes, so here it reads next to nothing. What real tokens
add to a first start is measured apart, on one pair that is written in full and dropped from the page cache.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np

from archspan.config.data import DataSettings
from archspan.data.indexed import HEADER, MAGIC
from archspan.data.stream import Data, open_data

DOCUMENTS, LENGTH, SEQ_LEN, BATCH, VOCABULARY = 10**6, 1000, 4096, 1024, 50257


def write_sources(folder: Path, count: int) -> dict[str, float]:
    index = folder / "index"
    arrays = np.full(DOCUMENTS, LENGTH, "<i4"), np.arange(DOCUMENTS) * LENGTH * 2, np.arange(DOCUMENTS + 1)
    index.write_bytes(HEADER.pack(MAGIC, 1, 8, DOCUMENTS, DOCUMENTS + 1) + b"".join(a.tobytes() for a in arrays))
    chooser = random.Random(0)
    for source in range(count):
        (folder / f"{source}.idx").hardlink_to(index)
        with (folder / f"{source}.bin").open("wb") as file:
            file.write(np.array([source], "<u2").tobytes())  # or they would all be one source
            file.truncate(DOCUMENTS * LENGTH * 2)
    return {str(folder / str(source)): chooser.lognormvariate(0, 1) for source in range(count)}


def fill(path: Path) -> None:
    block = np.random.default_rng(0).integers(VOCABULARY, size=DOCUMENTS, dtype="<u2")
    with path.open("wb") as file:
        file.writelines(block.data for _ in range(LENGTH))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def start(name: str, path: str | dict[str, float], cache: str) -> Data:
    settings = DataSettings(path=path, seq_len=SEQ_LEN, isolate_documents=True, cache=cache)
    started = time.perf_counter()
    data = open_data(settings, tokenizer=lambda: None, vocab_size=VOCABULARY, seed=0)
    data.stream()
    print(f"{name}, {(data.epoch or 0) * SEQ_LEN:,} tokens: opened in {time.perf_counter() - started:.2f} s")
    return data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sources", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        blend, cache = write_sources(Path(folder), arguments.sources), f"{folder}/cache"
        for which in ("first", "later"):
            data = start(f"{which} start of {len(blend):,} sparse sources", blend, cache)
            stream = data.stream()
            for first in (0, (data.epoch or 0) - BATCH):
                started = time.perf_counter()
                tokens = sum(len(stream[number].tokens) for number in range(first, first + BATCH))
                print(f"  batch at sample {first:,}, {tokens:,} tokens: {time.perf_counter() - started:.2f} s")
        del data, stream
        fill(Path(folder, "0.bin"))
        for which in ("first", "later"):
            start(f"{which} start of one full source", f"{folder}/0", cache)


if __name__ == "__main__":
    main()
