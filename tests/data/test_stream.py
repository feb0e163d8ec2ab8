import gzip
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from archspan import InputError
from archspan.config.data import DataSettings
from archspan.data import cache
from archspan.data.convert import Conversion
from archspan.data.locations import absolute_paths
from archspan.data.sample import IGNORED, Sample
from archspan.data.sources import SOURCES, Rows
from archspan.data.stream import open_data
from archspan.data.tokenizer import load_tokenizer
from tests.data.reading import END, all_ids, as_bytes, opened, write_jsonl, write_pair


def counting(folder, first, count):
    """A pair whose tokens count up, so that a sample's first token says which it is."""
    return write_pair(folder / f"from-{first}", np.array_split(np.arange(first, first + count), 10))


def firsts(stream, numbers):
    return [int(stream[number].tokens[0]) for number in numbers]


def test_each_epoch_has_each_sample_once_in_an_order_of_its_own(tmp_path):
    data = opened(counting(tmp_path, 0, 203), seq_len=4)
    assert data.epoch == 50
    epochs = [firsts(data.stream(), range(start, start + 50)) for start in (0, 50, 50 * 10**12)]
    epochs.append(firsts(opened(counting(tmp_path, 0, 203), seq_len=4, seed=1).stream(), range(50)))
    assert all(sorted(epoch) == list(range(0, 200, 4)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 4
    sample = data.stream()[7]
    assert (sample.targets.tolist(), sample.lengths) == ((sample.tokens + 1).tolist(), (4,))


def test_no_target_crosses_the_end_of_an_isolated_document(tmp_path):
    prefix = write_pair(tmp_path / "a", [[1, 2], [3, 4], [5], [6, 7, 8, 9]])
    samples = opened(prefix, seq_len=4, isolate_documents=True).sources[0]
    assert [(sample.targets.tolist(), sample.lengths) for sample in samples] == [
        ([2, IGNORED, 4, IGNORED], (2, 2)),
        ([IGNORED, 7, 8, 9], (1, 3)),
    ]


def test_a_blend_follows_its_weights_whatever_their_order_and_scale(tmp_path):
    a, b = counting(tmp_path, 0, 101), counting(tmp_path, 1000, 101)
    one, other = opened({a: 0.7, b: 0.3}, seq_len=1), opened({b: 3, a: 3.5, f"{a}.bin": 3.5}, seq_len=1)
    seen = firsts(one.stream(), range(100))
    assert Counter(token >= 1000 for token in set(seen)) == {False: 70, True: 30}
    assert (firsts(other.stream(), range(100)), other.fingerprint) == (seen, one.fingerprint)


def test_a_fork_with_other_weights_and_sources_repeats_and_skips_nothing(tmp_path):
    a, b, c = (counting(tmp_path, first, 61) for first in (0, 1000, 2000))
    first = opened({a: 1, b: 1}, seq_len=2).stream()
    second = opened({a: 1, c: 3}, seq_len=2).stream(20, first.positions(20))
    third = opened({a: 1, b: 2}, seq_len=2).stream(60, second.positions(60))
    seen = firsts(first, range(20)) + firsts(second, range(20, 60)) + firsts(third, range(60, 90))
    assert sorted(seen) == [start + n for start in (0, 1000, 2000) for n in range(0, 60, 2)]


def test_positions_count_tokens_so_that_they_hold_for_another_length(tmp_path):
    prefix = counting(tmp_path, 0, 401)
    positions = opened(prefix, seq_len=2).stream().positions(100)
    assert list(positions.values()) == [200]
    longer = opened(prefix, seq_len=8)
    assert firsts(longer.stream(100, positions), range(100, 110)) == firsts(longer.stream(), range(25, 35))


def test_a_fraction_holds_out_the_last_documents_to_their_last_token(tmp_path):
    data = opened(counting(tmp_path, 0, 100), seq_len=8, validation=0.2)
    assert max(sample.targets.max() for sample in data.sources[0]) < 80
    assert [sample.targets.tolist() for sample in data.validation] == [[*range(81, 89)], [*range(89, 97)], [97, 98, 99]]


def test_a_fraction_of_one_long_document_is_its_end(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 900 + "b" * 99)
    data = opened(tmp_path / "a.txt", seq_len=100, validation=0.1)
    assert {token for sample in data.sources[0] for token in sample.targets} == {ord("a")}
    assert [sample.targets.tolist() for sample in data.validation] == [[ord("b")] * 98 + [END]]


@pytest.mark.parametrize("write", [lambda path: write_jsonl(path, ["text"]), lambda path: write_pair(path, [[1] * 5])])
def test_validation_files_among_the_training_files_are_refused(tmp_path, caplog, write):
    write(tmp_path / "corpus.jsonl"), write(tmp_path / "val.jsonl")
    held_out = str(tmp_path / "val.*")
    for path in (tmp_path, tmp_path / "*", {"mock": 1, tmp_path: 1}):
        with pytest.raises(InputError, match=r"data\.validation: .*/val\S* is also trained on"):
            opened(path, seq_len=2, validation=held_out)
    opened(tmp_path / "corpus.*", seq_len=2, validation=held_out)
    assert not caplog.text
    opened(held_out, seq_len=2, validation=held_out)
    assert "says nothing of unseen data" in caplog.text


def test_mock_is_endless_and_needs_no_tokenizer():
    data = open_data(DataSettings(path="mock", validation=0.1), tokenizer=pytest.fail, vocab_size=50, seed=0)
    one, other = data.stream()[10**12], data.stream()[0]
    assert (data.epoch, len(data.validation), set(one.tokens)) == (None, 16, set(range(50)))
    assert one.tokens[1:].tolist() == one.targets[:-1].tolist() != other.targets[:-1].tolist()


def test_limits_count_over_all_files(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", ["one", "two"])
    write_jsonl(tmp_path / "b.jsonl", ["three", "four"])
    assert all_ids(tmp_path, limit=3) == as_bytes("one", "two", "three")
    assert all_ids(tmp_path, max_tokens=11) == as_bytes("one", "two", "th")


def test_the_fingerprint_follows_contents_and_not_paths(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["one", "two", "three"])
    (tmp_path / "b.json.gz").write_bytes(gzip.compress(path.read_bytes()))
    original = opened(path, seq_len=2).fingerprint
    assert opened(tmp_path / "b.json.gz", seq_len=2, seed=1, cache=str(tmp_path / "c")).fingerprint == original
    other_tokenizer = load_tokenizer("bytes")
    other_tokenizer.add_tokens(["two"])
    changes = [{"limit": 2}, {"validation": 0.4}, {"isolate_documents": True}, {"tokenizer": other_tokenizer}]
    assert len({original, *(opened(path, seq_len=2, **change).fingerprint for change in changes)}) == 5


@pytest.mark.parametrize("remember_above", [0, 1 << 20])
def test_an_edit_that_keeps_size_and_date_is_seen(tmp_path, monkeypatch, remember_above):
    monkeypatch.setattr(cache, "REMEMBER_ABOVE", remember_above)
    path = write_jsonl(tmp_path / "a.jsonl", ["one"])
    assert all_ids(path) == as_bytes("one")
    before = path.stat()
    time.sleep(0.02)  # a tick of the file system's clock
    os.utime(write_jsonl(path, ["two"]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert all_ids(path) == as_bytes("two")


def test_of_many_callers_one_builds_the_cache(tmp_path, monkeypatch):
    builds, write = [], Conversion.write
    monkeypatch.setattr(Conversion, "write", lambda *given: (builds.append(1), time.sleep(0.2), write(*given)))
    path = write_jsonl(tmp_path / "a.jsonl", ["one"])
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: all_ids(path, load_tokenizer("bytes"), cache=str(tmp_path / "c")), range(4)))
    assert (found, builds) == ([as_bytes("one")] * 4, [1])


class Constant:
    """Sample n is all n."""

    fingerprint = "constant"

    def __init__(self, request):
        self.count, self.length = map(int, request.argument.split("x"))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return Sample(np.full(self.length, index), np.full(self.length, index), (self.length,))


def test_a_plugin_gives_samples_or_rows(monkeypatch):
    monkeypatch.setitem(SOURCES.parts, "constant", Constant)
    monkeypatch.setitem(SOURCES.parts, "words", lambda request: Rows(request.argument, request.argument.split))
    data = opened("constant:10x4", seq_len=4, validation=0.2)
    assert (sorted(firsts(data.stream(), range(8))), firsts(data.validation, range(2))) == (list(range(8)), [8, 9])
    assert all_ids("words:one two") == as_bytes("one", "two")
    with pytest.raises(InputError, match=r"constant:1x5: sample 0 has 5 tokens"):
        opened("constant:1x5", seq_len=4).stream()[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "no/such/*.jsonl"}, r"data\.path: no file matches no/such/\*\.jsonl"),
        ({"path": "mock", "validation": "missing.txt"}, r"data\.validation: no file matches"),
        ({"path": "s3://bucket/a"}, "there is no data source 's3'"),
        ({"path": "a.jsonl", "subset": "en"}, r"data\.subset applies only"),
        ({"path": "a.jsonl", "split": "test"}, r"data\.split applies only"),
        ({"path": "mock", "limit": 3}, r"data\.limit applies only"),
        ({"path": "pydoc", "cache": "/dev/null/cache"}, r"data\.cache: cannot write"),
    ],
)
def test_a_setting_that_cannot_work_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        opened(**settings)


def test_absolute_paths_work_from_another_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "odd [name]").mkdir()
    write_jsonl(folder / "a.jsonl", ["one"])
    monkeypatch.chdir(folder)
    data = absolute_paths(DataSettings(path={"*.jsonl": 1, "mock": 1, "hf://datasets/a/b": 1}, validation="a.jsonl"))
    monkeypatch.chdir(tmp_path)
    pattern, *others = data.path
    assert all_ids(pattern) == all_ids(data.validation) == as_bytes("one")
    assert others == ["mock", "hf://datasets/a/b"]
    assert absolute_paths(data) == data
