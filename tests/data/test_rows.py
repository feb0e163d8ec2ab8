import csv
import gzip
import io
import json
import os

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from archspan import InputError
from archspan.config.data import DataSettings
from archspan.data import rows
from archspan.data.prompts import Prompt, read_prompts
from tests.data.reading import all_ids, as_bytes, opened, write_jsonl

TEXTS = ["plain", 'a "quote", a comma; and\na second line', "naïve 日本語 🙂\u2028"]
ROWS = [{"id": n, "text": text} for n, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter, header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return out.getvalue()


def parquet(texts=TEXTS):
    out = io.BytesIO()
    times = pa.array(range(len(texts)), pa.timestamp("ns"))
    pyarrow.parquet.write_table(pa.table({"time": times, "text": texts}), out, row_group_size=2)
    return out.getvalue()


FILES = {
    "a.jsonl": JSONL,
    "blank-lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n").rstrip(),
    "strings.jsonl": "\n".join(map(json.dumps, TEXTS)),
    "empty-text.jsonl": JSONL + '{"text": ""}\n',
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "a.csv": table(","),
    "semicolons.csv": "\n" + table(";", ("ID", " Text")) + ";\n",
    "spaces.csv": table(",").replace("id,", "id, ").replace("0,", "0, ").replace("1,", "1, "),
    "a.tsv": table("\t"),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("suffix", "saved"),
    [
        ("", str.encode),
        ("", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        (".gz", lambda text: gzip.compress(text[:9].encode()) + gzip.compress(text[9:].encode())),
        (".zst", lambda text: pa.compress(text.encode(), "zstd", asbytes=True)),
    ],
)
def test_every_way_of_saving_gives_the_same_tokens(tmp_path, name, suffix, saved):
    path = tmp_path / (name + suffix).upper()
    path.write_bytes(saved(FILES[name]))
    assert all_ids(path) == as_bytes(*TEXTS)


def test_parquet_gives_the_same_tokens(tmp_path):
    (tmp_path / "a.parquet").write_bytes(parquet())
    assert all_ids(tmp_path / "a.parquet") == as_bytes(*TEXTS)


def test_a_text_file_is_one_document_and_a_folder_is_read_in_order_without_its_clutter(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    for name, text in {"b/2.txt": "two", "a.txt": "\ufeffone\r\n\r\nmore", "README.md": "no", ".x.txt": "no"}.items():
        (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "c.jsonl.xz").touch()
    assert all_ids(tmp_path) == all_ids(tmp_path / "*") == as_bytes("one\n\nmore", "two")
    assert "c.jsonl.xz" in caplog.text


def test_a_folder_with_training_and_test_files_needs_a_choice(tmp_path):
    write_jsonl(tmp_path / "train-0.jsonl", ["abc"])
    write_jsonl(tmp_path / "test.jsonl", ["defgh"])
    with pytest.raises(InputError, match=r"splits train, test.*data\.split"):
        opened(tmp_path, seq_len=3)
    data = opened(tmp_path, seq_len=3, split="train", validation=str(tmp_path), validation_split="test")
    assert [bytes(source[0].tokens.tolist()) for source in (data.sources[0], data.validation)] == [b"abc", b"def"]


def test_a_split_refuses_a_file_that_is_named_for_another_too(tmp_path):
    (tmp_path / "training").mkdir()
    for split in ("train", "test"):
        write_jsonl(tmp_path / f"training/{split}.jsonl", [split])
    with pytest.raises(InputError, match=r"training/test\.jsonl .* train and test"):
        opened(tmp_path, seq_len=2, split="train")


def test_what_cannot_be_reached_is_refused_and_not_passed_over(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "a.jsonl", ["text"])
    (tmp_path / "b.jsonl").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match=r"b\.jsonl is not readable"):
        opened(tmp_path / "*.jsonl", seq_len=2)
    with pytest.raises(InputError, match="name too long"):
        opened("a" * 300)

    def scandir(path, scandir=os.scandir):
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    (tmp_path / "b.jsonl").unlink()
    (tmp_path / "locked").mkdir()
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"Permission denied.*locked"):
        patch.setattr(os, "scandir", scandir)
        opened(tmp_path, seq_len=2)


values = st.recursive(
    st.text() | st.booleans() | st.integers(), lambda inner: st.lists(inner, max_size=3), max_leaves=4
)


@given(st.lists(st.dictionaries(st.text(max_size=3), values, max_size=3), max_size=5), st.integers(1, 9), st.booleans())
def test_a_json_array_is_streamed_whatever_the_blocks_cut(tmp_path_factory, items, block, indent):
    path = tmp_path_factory.getbasetemp() / "streamed.json"
    path.write_text(json.dumps(items, indent=1 if indent else None))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "BLOCK", block)
        assert [row.value for row in rows.read_rows(path, path.name)] == items


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', r"a\.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}\n', r"line 2: found neither .*\['txt'\].*data\.fields"),
        ("a.jsonl", b'{"text": "a"}\n{"text": null}\n', "line 2: found neither"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ["b"]}\n', "line 2: the text must be a string"),
        ("a.jsonl", b'{"text": "a"}\n[1]\n', "line 2: a row must be an object"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "\\ud83d"}\n', "line 2: this is not valid Unicode"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": "b", "completion": "c"}\n', "line 2: .* mixes"),
        ("a.jsonl", b"[" * 100_000, "line 1: not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n{"text":\n oops}\n]', "line 4: not valid JSON"),
        ("a.json", b'[\n{"text": "a"}\n{"text": "b"}]', "line 3: not valid JSON"),
        ("a.json", b'[\n{"text": "a"},\n', "line 3: not valid JSON"),
        ("a.csv", b'text\n"a\nb"\nc,d\n', "line 4: 2 cells under a header of 1"),
        ("a.csv", b'text\na\n"b\nc\n', "line 3: not valid CSV"),
        ("a.txt", b"a\nb\ncaf\xe9\n", "line 3: .*Save the file as UTF-8"),
        ("a.txt", "a".encode("utf-16"), "line 1: .*Save the file as UTF-8"),
        ("a.txt.gz", gzip.compress(bytes(range(32, 127)) * 9999, mtime=0)[:-99], r"a\.txt\.gz: cannot be read"),
        ("a.jsonl.zst", b"not zstd", r"a\.jsonl\.zst: cannot be read"),
        ("a.parquet", parquet()[:-9], r"a\.parquet: cannot be read"),
        ("a.parquet", parquet(pa.array([b"caf\xe9"]).view(pa.string())), r"a\.parquet: cannot be read"),
        ("a.csv", b"text,content\na,b\n", r"line 2: any of \['text', 'content'\].*data\.fields\.text"),
        ("a.pdf", b"%PDF", "known format"),
        ("a.jsonl", b"\n", "is empty"),
        ("a.txt", b"", "is empty"),
        ("a.csv", b"text\n", "is empty"),
        ("a.txt", b"short", r"too little .* data\.seq_len = 2,048"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_by_file_and_line(tmp_path, name, contents, message):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(InputError, match=message):
        opened(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_row_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(rows, "MAX_ROW", 100_000)
    write_jsonl(tmp_path / name, ["text", "x" * 200_000])
    with pytest.raises(InputError, match="line 2: this row has more than 100,000 characters"):
        opened(tmp_path / name)


def test_fields_name_other_columns(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"title": "a", "body": "b", "text": "c"}])
    assert all_ids(path, fields={"text": "body"}) == as_bytes("b")
    assert all_ids(path, fields={"text": ["title", "body"]}) == as_bytes("a\nb")
    with pytest.raises(InputError, match=r"line 1: data\.fields\.text is 'bdy', but the columns are"):
        opened(path, fields={"text": "bdy"})


def test_prompts_come_from_lines_or_rows(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"one\r\n\r\ntwo\r\nthree")
    assert read_prompts(DataSettings(path=str(tmp_path / "a.txt"), limit=2)) == [Prompt("one"), Prompt("two")]
    chat = [{"role": "system", "content": "no"}, {"role": "user", "content": "d"}]
    found = [
        {"prompt": "a"},
        {"text": "b"},
        {"turns": ["c", "no"]},
        {"messages": chat},
        {"question": "e", "answer": "no"},
    ]
    prompts = read_prompts(DataSettings(path=str(write_jsonl(tmp_path / "a.jsonl", found))))
    assert [prompt.text for prompt in prompts] == list("abcde")
    assert prompts[3].messages == chat
    with pytest.raises(InputError, match="line 1: this row has no prompt"):
        read_prompts(DataSettings(path=str(write_jsonl(tmp_path / "a.jsonl", [{"id": 1}]))))


def test_a_prompt_follows_its_rows_history(tmp_path):
    row = {"system": "s", "history": [["q", "a"]], "instruction": "next", "output": "unused"}
    (prompt,) = read_prompts(DataSettings(path=str(write_jsonl(tmp_path / "a.jsonl", [row]))))
    turns = [(turn["role"], turn["content"]) for turn in prompt.messages]
    assert turns == [("system", "s"), ("user", "q"), ("assistant", "a"), ("user", "next")]


@pytest.mark.parametrize("column", [{"image": "a.png"}, {"images": ["a.png"]}])
def test_a_prompt_has_its_image_from_beside_the_file(tmp_path, column):
    (prompt,) = read_prompts(DataSettings(path=str(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "What?"} | column]))))
    assert (prompt.text, prompt.images) == ("<image>\nWhat?", (str(tmp_path / "a.png"),))
    with pytest.raises(InputError, match="line 1: this row has no prompt"):
        read_prompts(DataSettings(path=str(write_jsonl(tmp_path / "a.jsonl", [{"query": "What?"} | column]))))


def test_a_prompt_has_its_rows_tools_and_no_image_of_a_later_turn(tmp_path):
    turns = [{"role": "user", "content": "<image>a"}, {"role": "assistant", "content": "<image>"}]
    row = {"messages": turns, "images": ["a.png", "b.png"], "tools": [{"name": "look"}]}
    (prompt,) = read_prompts(DataSettings(path=str(write_jsonl(tmp_path / "a.jsonl", [row])), image_root="/pictures"))
    assert prompt.images == ("/pictures/a.png",)
    assert prompt.tools == [{"type": "function", "function": {"name": "look"}}]
