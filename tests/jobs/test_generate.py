import json

import pytest
import torch

import archspan
from archspan.jobs.generations import Generations
from tests.jobs.running import refusal, train
from tests.reference import save_reference
from tests.small import QWEN3


@pytest.fixture
def model(tmp_path):
    """One that says only ASCII: each other token scores 0, and of each opposed pair one scores more."""
    model = save_reference(tmp_path / "model", QWEN3 | {"tie_word_embeddings": False})
    head = model.lm_head.weight.data
    head[64:128], head[128:] = -head[:64], 0
    model.save_pretrained(tmp_path / "model")
    return model


@pytest.fixture
def generate(model, tmp_path):
    def generate(**more):
        settings = {"model.path": tmp_path / "model", "generate.max_tokens": 6, "train.precision": "fp32"}
        return archspan.generate(None, settings | {key.replace("__", "."): value for key, value in more.items()})

    return generate


def greedy(model, prompt):
    tokens = torch.tensor([[256 if byte == 0 else byte for byte in prompt.encode()]])  # NUL stands for the end token
    return bytes(model.generate(tokens, max_new_tokens=6, do_sample=False)[0, tokens.shape[1] :].tolist()).decode()


def rows(out):
    return [json.loads(line) for line in (out / "generations.jsonl").read_bytes().splitlines()]


def test_the_files_hold_each_completion_and_train_reads_them_as_chat(model, generate, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo é\n")
    texts = generate(data__path=tmp_path / "prompts.txt", out=tmp_path / "out")
    assert texts == [greedy(model, "one"), greedy(model, "two é")]
    for row, prompt, text in zip(rows(tmp_path / "out"), ("one", "two é"), texts, strict=True):
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": text}]
        assert row == {"prompt": prompt, "text": text, "finish_reason": "length", "messages": messages}
    summary = json.loads((tmp_path / "out/generate.json").read_text())
    assert (summary["tokens"], summary["tokens_per_s"] > 0) == (12, True)
    end = train(tmp_path / "run", tmp_path / "out/generations.jsonl", train__epochs=1, data__seq_len=80)
    assert end["tokens"] >= sum(len(f"user: {row['prompt']}assistant: {row['text']}") for row in rows(tmp_path / "out"))


def test_an_end_token_of_the_generation_config_stops_it(model, generate, tmp_path):
    text = greedy(model, "one")
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": [256, ord(text[3])]}))
    assert generate(generate__prompt="one", out=tmp_path / "out") == [text[: text.index(text[3])]]
    assert rows(tmp_path / "out")[0]["finish_reason"] == "stop"


def test_chat_puts_the_prompt_under_the_template(model, generate, tmp_path):
    assert generate(generate__prompt="hi", generate__chat=True) == [greedy(model, "user: hi\0assistant: ")]
    (tmp_path / "own.jinja").write_text("Q {{ messages[0].content }} A")
    own = generate(generate__prompt="hi", generate__chat=True, data__chat_template=tmp_path / "own.jinja")
    assert own == [greedy(model, "Q hi A")]


def test_a_conversation_is_asked_with_all_that_comes_before_its_last_question(model, generate, tmp_path):
    turns = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user", "assistant")]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns}))
    (text,) = generate(data__path=tmp_path / "chats.jsonl", out=tmp_path / "out")
    assert text == greedy(model, "system: s\0user: u\0assistant: a\0user: u\0assistant: ")
    assert rows(tmp_path / "out")[0]["messages"] == [*turns[:4], {"role": "assistant", "content": text}]


def test_sampling_follows_the_seed(generate):
    first, again, other = (generate(generate__prompt="a", generate__temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_bad_input_is_refused_by_its_key(generate, tmp_path):
    assert "generate.prompt" in refusal(generate)
    assert "generate.prompt is empty" in refusal(generate, generate__prompt="")
    assert "out: cannot write" in refusal(generate, generate__prompt="a", out=tmp_path / "model/config.json")
    (tmp_path / "model/chat_template.jinja").unlink()
    assert "generate.chat" in refusal(generate, generate__prompt="a", generate__chat=True)


def test_neither_the_batch_nor_the_ranks_nor_a_stop_changes_sampled_answers(generate, pool, tmp_path, monkeypatch):
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"turns": ["ab" * n]}) + "\n" for n in range(1, 8)))
    run = {"data.path": tmp_path / "prompts.jsonl", "generate.temperature": 1, "ranks": 1}
    expected = generate(**run, generate__chat=True, generate__batch=1)

    add, added = Generations.add, []

    def add_three(self, index, answer):
        if len(added) == 3:
            raise KeyboardInterrupt
        added.append(add(self, index, answer._replace(text="kept")) or index)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Generations, "add", add_three)
        generate(**run, generate__batch=2, out=tmp_path / "out")
    run |= {
        "model.path": tmp_path / "model",
        "generate.max_tokens": 6,
        "train.precision": "fp32",
        "out": tmp_path / "out",
    }
    texts = pool.run(3, archspan.generate, None, run)[0]
    assert texts == ["kept" if index in added else text for index, text in enumerate(expected)]
    assert [row["text"] for row in rows(tmp_path / "out")] == texts
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["generate.json", "generations.jsonl"]


def test_one_prompt_is_shown_as_it_grows(generate, monkeypatch):
    pieces = []
    monkeypatch.setattr("builtins.print", lambda text, **_: pieces.append(text))
    (text,) = generate(generate__prompt="one")
    assert "".join(pieces) == f"one{text}"
    assert len(pieces) == 6


def test_other_answers_in_out_are_neither_lost_nor_disturbed(generate, tmp_path, monkeypatch):
    out, add = tmp_path / "out", Generations.add
    generate(generate__prompt="first", out=out)
    first = (out / "generations.jsonl").read_bytes()

    def add_beside_another_job(*arguments):
        assert "is in use by process" in refusal(generate, generate__prompt="third", out=out)
        add(*arguments)

    monkeypatch.setattr(Generations, "add", add_beside_another_job)
    generate(generate__prompt="second", out=out)
    assert [row["prompt"] for row in rows(out)] == ["second"]
    assert (out / "generations.jsonl.earlier-1").read_bytes() == first
