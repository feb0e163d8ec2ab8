import itertools

import numpy as np
import pytest

from archspan import InputError
from archspan.data import indexed
from archspan.data.indexed import Indexed, IndexedWriter
from tests.data.reading import all_ids, opened, write_jsonl, write_pair

PAIRS = {
    "wikitext2_valid_text_document": (60, 60, 258_717),
    "gsm8k_text_document": (500, 500, 78_626),
    "gsm8k_text_sentence": (1142, 200, 30_393),
}


@pytest.mark.parametrize("name", PAIRS)
def test_megatrons_pairs_are_read_and_rewritten_byte_for_byte(assets, tmp_path, name):
    original = assets / "data/megatron_indexed" / name
    pair = Indexed(original)
    assert (len(pair.lengths), pair.documents, len(pair.tokens)) == PAIRS[name]
    with IndexedWriter(tmp_path / name, pair.tokens.dtype, "") as writer:
        for first, last in itertools.pairwise(pair.first_sequences):
            for sequence in range(first, last):
                writer.write(pair.tokens[writer.tokens :][: pair.lengths[sequence]].tolist())
                writer.end_sequence()
            writer.end_document()
        writer.finish()
    for suffix in (".bin", ".idx"):
        assert (tmp_path / name).with_suffix(suffix).read_bytes() == original.with_suffix(suffix).read_bytes()


def test_our_tokens_are_those_in_megatrons_pair(assets, gpt2):
    ours = all_ids(assets / "data/gsm8k/train.jsonl", gpt2, limit=500, fields={"text": ["question", "answer"]})
    assert ours == np.fromfile(assets / "data/megatron_indexed/gsm8k_text_document.bin", "<i4").tolist()


def test_a_document_of_several_sequences_is_isolated_as_one(assets):
    data = opened(assets / "data/megatron_indexed/gsm8k_text_sentence", isolate_documents=True, seq_len=512)
    for sample in data.sources[0]:
        ends = np.flatnonzero(sample.tokens == 50256)
        assert sorted({*(ends + 1), 512}) == np.cumsum(sample.lengths).tolist()
        assert np.flatnonzero(sample.targets < 0).tolist() == ends.tolist()


def test_a_document_too_long_for_one_sequence_becomes_several(tmp_path, monkeypatch):
    monkeypatch.setattr(indexed, "MAX_SEQUENCE", 5)
    with IndexedWriter(tmp_path / "a", np.dtype("<u2"), "") as writer:
        for _ in range(3):
            writer.write([1, 2])
        writer.end_document()
        writer.finish()
    assert (Indexed(tmp_path / "a").lengths.tolist(), Indexed(tmp_path / "a").documents) == ([4, 2], 1)


@pytest.mark.parametrize("suffix", ["", ".bin", ".idx", "*"])
def test_a_pair_goes_by_its_prefix_or_either_file(tmp_path, suffix):
    prefix = write_pair(tmp_path / "a", [[1, 2, 3], [4, 5]])
    assert all_ids(f"{prefix}{suffix}") == [1, 2, 3, 4, 5]


def test_a_folder_of_pairs_is_one_source_under_one_limit(tmp_path):
    write_pair(tmp_path / "a", [[1, 2, 3], [4, 5]])
    write_pair(tmp_path / "b", [[6, 7], [8, 9]])
    assert all_ids(tmp_path, limit=3) == [1, 2, 3, 4, 5, 6, 7]
    assert all_ids(tmp_path, max_tokens=8) == [1, 2, 3, 4, 5, 6, 7, 8]
    write_jsonl(tmp_path / "a.jsonl", ["the same again"])
    with pytest.raises(InputError, match="both indexed data"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".bin", lambda data: data[:-2], r"a\.bin: has 8 bytes where its index says 10"),
        (".bin", lambda data: b"", r"a\.bin: has 0 bytes"),
        (".idx", lambda data: data[:-8], r"a\.idx: has 74 bytes where its header says 82"),
        (".idx", lambda data: b"TNTIDX" + data[6:], "magic number"),
        (".idx", lambda data: b"", "magic number"),
        (".idx", lambda data: data[:17] + b"\x63" + data[18:], "token type 99"),
        (".idx", None, "needs both"),
    ],
)
def test_a_damaged_pair_is_refused(tmp_path, suffix, damage, message):
    path = write_pair(tmp_path / "a", [[1, 2, 3], [4, 5]]).with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(InputError, match=message):
        opened(tmp_path / "a", seq_len=2)


def test_a_writer_carries_on_from_its_last_save_only_for_the_same_input(tmp_path):
    def write_and_die(key):
        with IndexedWriter(tmp_path / "a", np.dtype("<u2"), key) as writer:
            began = writer.tokens, writer.progress
            writer.write([1, 2])
            writer.save("saved")
            writer.write([3])
        return began

    assert [write_and_die(key) for key in "aab"] == [(0, None), (2, "saved"), (0, None)]
    assert not list(tmp_path.glob("a.[bi]*"))
