import random
from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer, models, normalizers, processors, trainers
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from archspan import InputError
from archspan.data import encoders
from archspan.data.tokenizer import load_tokenizer
from tests.data.reading import END, all_ids, as_bytes, byte_tokenizer, opened, write_jsonl

TEXT = "".join(map(chr, range(128))) + " naïve , 日本語 🙂\n\n  x"


@pytest.fixture(scope="module")
def llama_like():
    """It adds a begin token and a leading space, merges across words, and was saved with truncation on."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(vocab_size=500, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    backend.train_from_iterator(topics["specialnames"].splitlines(keepends=True), trainer)
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    backend.enable_truncation(8)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama", "mistral"])
def test_the_byte_tokenizer_loads_back_beside_any_config(tmp_path, family):
    byte_tokenizer().save_pretrained(tmp_path)
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    loaded = AutoTokenizer.from_pretrained(tmp_path)
    assert (len(loaded), loaded.eos_token_id, loaded.chat_template) == (257, END, byte_tokenizer().chat_template)
    assert loaded.encode(TEXT) == byte_tokenizer().encode(TEXT) == list(TEXT.encode())
    assert loaded.decode(list(TEXT.encode())) == TEXT


def test_a_folder_with_only_a_config_has_no_tokenizer(tmp_path):
    AutoConfig.for_model("qwen3").save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"model\.path: .* holds no tokenizer"):
        load_tokenizer(str(tmp_path), key="model.path")
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="doesn't load"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize("name", ["gpt2", "smollm", "llama_like"])
def test_a_text_encoded_in_pieces_has_the_ids_of_the_whole(request, tmp_path, monkeypatch, name):
    monkeypatch.setattr(encoders, "PIECE", 500)
    tokenizer = request.getfixturevalue(name)
    unspaced = "".join(random.Random(0).choices("日本語の文章。、\n🙂", k=5000))
    text = topics["specialnames"] + unspaced + topics["types"]
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert all_ids(tmp_path / "a.txt", tokenizer) == [*tokenizer(text).input_ids, tokenizer.eos_token_id]


def test_text_that_spells_a_special_token_gives_that_token_unless_told_otherwise(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a<|endoftext|>b"])
    assert all_ids(path) == as_bytes("a", "b")
    assert all_ids(path, split_special_tokens=True) == as_bytes("a<|endoftext|>b")
    assert opened(path, seq_len=3, isolate_documents=True).sources[0][0].lengths == (3,)


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="token id 256, but the model's vocabulary has 256"):
        opened(write_jsonl(tmp_path / "a.jsonl", ["abc"]), vocab_size=256, seq_len=2)
