import archspan
from tests.data.reading import write_jsonl, write_pair


def test_it_marks_the_assistants_tokens_and_writes_no_run(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "[red]2+2?\x1b", "completion": "4"}])
    archspan.preview("tiny", {"data.path": path, "data.validation": None, "out": tmp_path / "run"})
    assert "user: [red]2+2?\\x1b<|endoftext|>assistant: ⟦4<|endoftext|>⟧\n" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()


def test_without_a_tokenizer_it_shows_ids(tmp_path, capsys):
    data = {"path": write_pair(tmp_path / "a", [[5, 6, 7, 8]]), "seq_len": 3, "validation": None}
    archspan.preview("tiny", {"data": data, "model.tokenizer": None, "out": tmp_path / "run"})
    assert "3 tokens, 3 learned\n5⟦6 7 8⟧\n" in capsys.readouterr().out
