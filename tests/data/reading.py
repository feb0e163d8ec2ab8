"""Short ways to write data, open it and look at its samples."""

import itertools
import json
import struct
from functools import cache

import numpy as np

from archspan.config.data import DataSettings
from archspan.data.stream import open_data
from archspan.data.tokenizer import load_tokenizer

END = 256


@cache
def byte_tokenizer():
    return load_tokenizer("bytes")


def opened(path, tokenizer=None, vocab_size=60000, seed=0, **settings):
    path = {str(name): weight for name, weight in path.items()} if isinstance(path, dict) else str(path)
    data = DataSettings(path=path, **settings)
    return open_data(data, tokenizer=lambda: tokenizer or byte_tokenizer(), vocab_size=vocab_size, seed=seed)


def all_ids(path, tokenizer=None, **settings):
    """Every token of a source in order. Held-out data is neither shuffled nor cut to whole samples."""
    samples = list(opened("mock", tokenizer, validation=str(path), seq_len=1 << 22, **settings).validation)
    return [token for sample in samples for token in [*sample.tokens.tolist(), int(sample.targets[-1])]]


def as_bytes(*texts):
    return [token for text in texts for token in [*text.encode(), END]]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_pair(prefix, documents):
    """Megatron's format, spelled out apart from our writer."""
    lengths = [len(document) for document in documents]
    offsets = [2 * sum(lengths[:n]) for n in range(len(lengths))]
    count = len(documents)
    index = struct.pack(
        f"<QBQQ{count}i{count}q{count + 1}q", 1, 8, count, count + 1, *lengths, *offsets, *range(count + 1)
    )
    prefix.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + index)
    prefix.with_suffix(".bin").write_bytes(np.concatenate(documents).astype("<u2").tobytes())
    return prefix


def conversations(source):
    """The tokens and targets of each span of each sample."""
    for sample in source:
        for start, end in itertools.pairwise(np.cumsum([0, *sample.lengths])):
            yield sample.tokens[start:end].tolist(), sample.targets[start:end].tolist()
