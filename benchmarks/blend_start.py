"""How long a blend of 1,000 sources and a trillion tokens takes to give its first batch, and a late one.

    python benchmarks/blend_start.py

Each source is a real pair with a billion tokens in a million documents. Its .bin is a sparse file, so this measures
our work and not a disk's. The .idx is written once and linked to.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import numpy as np

from archspan.config.data import DataSettings
from archspan.data.indexed import HEADER, MAGIC
from archspan.data.stream import open_data

DOCUMENTS, LENGTH, SEQ_LEN, BATCH = 10**6, 1000, 4096, 1024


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sources", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        blend = write_sources(Path(folder), arguments.sources)
        settings = DataSettings(path=blend, seq_len=SEQ_LEN, isolate_documents=True)
        started = time.perf_counter()
        data = open_data(settings, tokenizer=lambda: None, vocab_size=50257, seed=0)
        stream, samples = data.stream(), data.epoch or 0
        print(
            f"opened {len(data.sources):,} sources, {samples * SEQ_LEN:,} tokens: {time.perf_counter() - started:.2f} s"
        )
        for first in (0, samples - BATCH):
            started = time.perf_counter()
            tokens = sum(len(stream[number].tokens) for number in range(first, first + BATCH))
            print(f"batch at sample {first:,}, {tokens:,} tokens: {time.perf_counter() - started:.2f} s")


if __name__ == "__main__":
    main()
