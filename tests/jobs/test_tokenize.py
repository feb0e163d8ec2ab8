import random
import signal
import subprocess
import sys

import numpy as np
import pytest
from filelock import FileLock

import archspan
from archspan import InputError
from archspan.data import convert, encoders, scan
from archspan.data.indexed import IndexedWriter
from tests.data.reading import as_bytes, opened, write_jsonl, write_pair

# Tokenizes in small batches, and dies with unsaved tokens in its files.
KILLED = """
import os, signal, sys
import archspan
from archspan.data import convert, indexed
convert.BATCH, convert.SAVE_SECONDS = 1, 0
save, saves = indexed.IndexedWriter.save, iter(range(4))
def save_or_die(writer, progress):
    if next(saves, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    save(writer, progress)
indexed.IndexedWriter.save = save_or_die
archspan.tokenize(None, {"data.path": sys.argv[1], "out": sys.argv[2], "model.tokenizer": "bytes"})
"""


def tokenize(path, out, **settings):
    return archspan.tokenize(None, {"data.path": path, "out": out, "model.tokenizer": "bytes"} | settings)


def letters(count):
    return "".join(random.Random(count).choices("abc \n", k=count))


def test_it_writes_megatrons_format_and_nothing_else(tmp_path):
    texts = ["one", letters(100_000), "three"]
    prefix = tokenize(write_jsonl(tmp_path / "a.jsonl", texts), tmp_path / "out/v1.0")
    expected = write_pair(tmp_path / "expected", [as_bytes(text) for text in texts])
    assert prefix == tmp_path / "out/v1.0"
    written = {path.name: path.read_bytes() for path in prefix.parent.iterdir()}
    assert written == {f"v1.0{suffix}": expected.with_suffix(suffix).read_bytes() for suffix in (".bin", ".idx")}


def test_after_a_kill_the_old_pair_stands_and_the_same_command_carries_on(tmp_path, monkeypatch):
    (corpus := tmp_path / "corpus").mkdir()
    texts = ["one", "two", letters(5 * encoders.PIECE)]
    write_jsonl(corpus / "a.jsonl", texts[:2])
    (corpus / "b.txt").write_text(texts[2])
    out = write_pair(tmp_path / "out", [[1, 2]])
    assert subprocess.run([sys.executable, "-c", KILLED, corpus, out]).returncode == -signal.SIGKILL
    assert np.fromfile(f"{out}.bin", "<u2").tolist() == [1, 2]

    encoded, encode = [], encoders.TextEncoder.encode
    monkeypatch.setattr(
        encoders.TextEncoder, "encode", lambda own, pieces: encoded.extend(pieces) or encode(own, pieces)
    )
    tokenize(corpus, out)
    assert np.fromfile(f"{out}.bin", "<u2").tolist() == as_bytes(*texts)
    assert len(encoded) == 4  # of eight: two short documents, and a long one in six pieces


@pytest.mark.parametrize("saves", range(1, 7))
def test_an_interrupt_at_any_batch_changes_nothing_under_a_limit(tmp_path, monkeypatch, saves):
    (corpus := tmp_path / "corpus").mkdir()
    texts = ["a", "b", letters(40_000), "c", "d", "beyond the limit"]
    for n in range(3):
        write_jsonl(corpus / f"{n}.jsonl", texts[2 * n : 2 * n + 2])
    left, save = list(range(saves)), IndexedWriter.save

    def save_and_stop(writer, progress):
        save(writer, progress)
        if left and left.pop() == 0:
            raise KeyboardInterrupt

    monkeypatch.setattr(convert, "BATCH", 1)
    monkeypatch.setattr(convert, "SAVE_SECONDS", 0)
    monkeypatch.setattr(IndexedWriter, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        tokenize(corpus, tmp_path / "out", **{"data.limit": 5})
    tokenize(corpus, tmp_path / "out", **{"data.limit": 5})
    expected = write_pair(tmp_path / "expected", [as_bytes(text) for text in texts[:5]])
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"out{suffix}").read_bytes() == expected.with_suffix(suffix).read_bytes()


def test_training_need_not_read_what_it_wrote_to_know_the_largest_id(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "BLOCK", 10)
    prefix = tokenize(write_jsonl(tmp_path / "a.jsonl", [letters(100)]), tmp_path / "out")
    monkeypatch.setattr(scan, "_extremes", lambda *_: pytest.fail("the tokens were read"))
    opened(prefix, vocab_size=257, seq_len=8)
    with pytest.raises(InputError, match="token id 256"):
        opened(prefix, vocab_size=256, seq_len=8)


def test_a_broken_row_leaves_no_pair(tmp_path):
    with pytest.raises(InputError, match="line 2"):
        tokenize(write_jsonl(tmp_path / "a.jsonl", ["one", 2]), tmp_path / "out")
    assert not list(tmp_path.glob("out.[bip]*"))


def test_a_folder_is_no_prefix(tmp_path):
    with pytest.raises(InputError, match="out is a folder"):
        tokenize("pydoc", f"{tmp_path}/tokens/")


def test_a_second_job_on_the_same_prefix_is_refused(tmp_path):
    with FileLock(tmp_path / "out.lock"), pytest.raises(InputError, match="another job is writing"):
        tokenize("pydoc", tmp_path / "out")


def test_what_a_pair_cannot_hold_is_refused(tmp_path):
    chat = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}])
    for path, message in [(chat, "holds conversations"), ("mock", "tokens already"), ({"a": 1, "b": 1}, "not a blend")]:
        with pytest.raises(InputError, match=message):
            tokenize(path, tmp_path / "out")
