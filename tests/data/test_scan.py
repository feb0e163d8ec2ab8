import os
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from archspan import InputError
from archspan.data import indexed, scan
from archspan.data.tokenizer import load_tokenizer
from tests.data.reading import opened, write_jsonl, write_pair


def write_zeros(prefix, count, dtype="<u2"):
    """A pair of one document, with a sparse .bin."""
    code = {"<u2": 8, "<i4": 4}[dtype]
    prefix.with_suffix(".idx").write_bytes(b"MMIDIDX\0\0" + struct.pack("<QBQQiqqq", 1, code, 1, 2, count, 0, 0, 1))
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(count * np.dtype(dtype).itemsize)
    return prefix


def put(prefix, place, token, dtype="<u2"):
    with prefix.with_suffix(".bin").open("r+b") as file:
        file.seek(place * np.dtype(dtype).itemsize)
        file.write(np.array(token, dtype).tobytes())


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """Of 9,500 ones, which are ten parts."""
    monkeypatch.setattr(scan, "PART", 1000)
    monkeypatch.setattr(scan, "BLOCK", 300)
    return write_pair(tmp_path / "a", [np.ones(9500, int)])


@pytest.fixture
def reads(monkeypatch):
    """The bytes of each read of tokens."""
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, offset: sizes.append(size) or pread(file, size, offset))
    return sizes


def test_an_id_beyond_the_vocabulary_is_refused_at_the_start_or_when_read_if_it_came_later(tmp_path, monkeypatch):
    prefix = write_pair(tmp_path / "a", [np.ones(100_000, int)])
    monkeypatch.setattr(indexed, "HASH_WHOLE", 1000)  # so that the edit falls between the fingerprint's excerpts
    source = opened(prefix, vocab_size=300).sources[0]
    put(prefix, 7000, 300)
    with pytest.raises(InputError, match=r"a\.bin: has the token id 300.* 300 tokens"):
        opened(prefix, vocab_size=300)
    with pytest.raises(InputError, match="token id 300"):
        list(source)


@pytest.mark.parametrize(("dtype", "token"), [("<u2", 300), ("<i4", 70_000), ("<i4", -1)])
def test_one_bad_id_among_two_billion_is_refused_at_the_start(tmp_path, dtype, token):
    prefix = write_zeros(tmp_path / "a", 2 * 10**9, dtype)
    put(prefix, 1_234_567_891, token, dtype)
    with pytest.raises(InputError, match=f"token id {token:,},"):
        opened({prefix: 1, "mock": 1}, vocab_size=300)


@pytest.mark.parametrize("place", [0, 299, 300, 999, 1000, 9499])
def test_no_id_falls_between_blocks_or_parts(pair, place):
    put(pair, place, 300)
    with pytest.raises(InputError, match="token id 300"):
        opened("mock", validation=str(pair), vocab_size=300)


def test_a_pair_is_read_once_for_all_vocabularies(pair, reads):
    put(pair, 5000, 299)
    opened(pair, vocab_size=300)
    opened(pair, vocab_size=400)
    with pytest.raises(InputError, match="token id 299"):
        opened(pair, vocab_size=299)
    assert sum(reads) == 2 * 9500


def test_an_edit_that_keeps_size_and_date_is_read(pair):
    opened(pair, vocab_size=300)
    before = pair.with_suffix(".bin").stat()
    time.sleep(0.02)  # a tick of the file system's clock
    put(pair, 5000, 300)
    os.utime(pair.with_suffix(".bin"), ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(InputError, match="token id 300"):
        opened(pair, vocab_size=300)


def test_a_type_that_holds_no_bad_id_is_not_read(pair, reads):
    put(pair, 5000, 65535)
    opened(pair, vocab_size=65536)
    assert not reads
    with pytest.raises(InputError, match="token id 65,535"):
        opened(pair, vocab_size=65535)


def test_what_a_limit_leaves_out_is_read_only_once_it_is_wanted(pair, reads):
    put(pair, 2500, 300)
    opened(pair, vocab_size=300, max_tokens=2500, seq_len=8)
    assert sum(reads) == 2 * 2500
    with pytest.raises(InputError, match="token id 300"):
        opened(pair, vocab_size=300, max_tokens=2501, seq_len=8)


def test_two_callers_share_the_reading_and_both_refuse(pair, reads, monkeypatch):
    put(pair, 9499, 300)
    in_step, extremes = threading.Barrier(2, timeout=30), scan._extremes
    monkeypatch.setattr(scan, "_extremes", lambda *given: (in_step.wait(), extremes(*given))[1])
    with ThreadPoolExecutor(2) as pool:
        callers = [pool.submit(opened, pair, vocab_size=300) for _ in range(2)]
    assert ["token id 300" in str(caller.exception()) for caller in callers] == [True, True]
    assert sum(reads) == 2 * 9500


def test_without_a_cache_ids_are_checked_all_the_same(pair, tmp_path, caplog):
    put(pair, 5000, 300)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="token id 300"):
        opened(pair, vocab_size=300, cache=str(tmp_path / "file/cache"))
    assert "read at every start" in caplog.text


def test_a_conversation_is_refused_for_an_id_that_is_not_learned(tmp_path):
    tokenizer = load_tokenizer("bytes")
    tokenizer.add_tokens(["question"])
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    opened(path, tokenizer, vocab_size=257)
    with pytest.raises(InputError, match="token id 257"):
        opened(write_jsonl(path, [{"prompt": "question", "completion": "b"}]), tokenizer, vocab_size=257)
