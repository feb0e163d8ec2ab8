import itertools
import json
import math

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from archspan import InputError
from archspan.config.data import DataSettings
from archspan.data.chat import pack
from archspan.data.locations import absolute_paths
from archspan.data.sample import IGNORED
from archspan.data.tokenizer import load_tokenizer
from tests.data.reading import byte_tokenizer, conversations, opened, write_jsonl

END = "<|endoftext|>"
CALLS = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
PLAIN = TOOLS + "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + CALLS + "{{ eos_token }} {% endfor %}" + PROMPT
# Like Qwen3's, it keeps a thought in the last turn only, and gives that turn an empty one if it has none.
THINKING = (
    "{% for m in messages %}[{{ m.role }}]{% if loop.last and m.role == 'assistant' %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }}{{ eos_token }}{% endfor %}" + PROMPT
)
# Like Mistral's, it moves the tools to the last user's turn, and demands that turns other than tool use alternate.
STRICT = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
    "{% for m in messages %}{% if m == messages | selectattr('role', 'eq', 'user') | list | last %}"
    + TOOLS
    + "{% endif %}"
    "{% if m.role == 'assistant' %}{{ m.content }}" + CALLS + "{{ eos_token }}"
    "{% else %}[{{ m.content }}]{% endif %}{% endfor %}"
)
UNCLOSED = "{% for m in messages %}[{{ m.role }}]{{ m.content }} {% endfor %}" + PROMPT


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


CALL = {"type": "function", "function": {"name": "fly", "arguments": '{"height": 1}'}}
FLY = {"type": "function", "function": {"name": "fly"}}
TOOL_USE = {
    "tools": [FLY],
    "messages": [user("up"), assistant(None, tool_calls=[CALL]), {"role": "tool", "content": "ok"}, assistant("done")],
}
CALLED = '{"name": "fly", "arguments": {"height": 1}}'


def marked(folder, rows, template=PLAIN, **settings):
    """Each conversation's text, with its learned tokens between stars."""
    (folder / "chat.jinja").write_text(template)
    path = write_jsonl(folder / "chat.jsonl", rows)
    texts = []
    for tokens, targets in conversations(opened(path, chat_template=str(folder / "chat.jinja"), **settings).sources[0]):
        assert all(
            target in (IGNORED, following) for target, following in zip(targets, [*tokens[1:], None], strict=True)
        )
        pieces = byte_tokenizer().batch_decode([[token] for token in tokens])
        starred = (p if t == IGNORED else f"*{p}*" for p, t in zip(pieces, [IGNORED, *targets], strict=False))
        texts.append("".join(starred).replace("**", "").replace(END, "$"))
    return texts


@pytest.mark.parametrize(
    ("row", "fields"),
    [
        ({"messages": [user("a\n\nb"), assistant("c")]}, {}),
        ({"Messages": [{"Role": " USER", "Content": "a\n\nb"}, {"role": "Assistant", "content": "c"}]}, {}),
        ({"messages": json.dumps([user([{"type": "text", "text": "a\n\nb"}]), assistant("c", tool_calls=None)])}, {}),
        ({"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "GPT", "value": "c"}]}, {}),
        ({"instruction": "a", "input": "b", "output": "c", "text": "all of it again"}, {}),
        ({"instruction": "a", "instances": [{"input": "b", "output": "c"}]}, {}),
        ({"prompt": "a\n\nb", "completion": "c"}, {}),
        ({"prompt": [user("a\n\nb")], "completion": [assistant("c")]}, {}),
        ({"question": "a\n\nb", "answer": "c"}, {}),
        ({"instruction": "a\n\nb", "input": math.nan, "output": "c"}, {}),
        ({"instruction": "a", "input": "b", "output": "c", "prompt": "all of it again"}, {"prompt": "instruction"}),
        ({"q": "a\n\nb", "a": "c", "messages": []}, {"prompt": "q", "completion": "a"}),
        ({"dialog": [user("a\n\nb"), assistant("c")]}, {"messages": "dialog"}),
    ],
)
def test_every_form_of_row_gives_the_same_conversation(tmp_path, row, fields):
    assert marked(tmp_path, [row], fields=fields) == ["[user]a\n\nb$ [assistant]*c$* "]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (PLAIN, "[user]a$ [assistant]*a$* [user]b$ [assistant]*c $* "),
        (THINKING, "[user]a$[assistant]*a$*[user]b$[assistant]*<think>hm</think>c$*"),
        (STRICT, "[a]*a$*[b]*c $*"),
        (UNCLOSED, "[user]a [assistant]*a$* [user]b [assistant]*c $* "),
        (
            PLAIN.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
            "[user]a$ [assistant]*a$* [user]b$ [assistant]*c $* ",
        ),
    ],
)
def test_the_loss_is_on_the_assistants_turns_and_their_ends(tmp_path, template, expected):
    turns = [user("a"), assistant("a", reasoning_content="old"), user("b"), assistant("c ", reasoning_content="hm")]
    assert marked(tmp_path, [{"messages": turns}], template) == [expected]


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (assistant("<think>so "), "*<think>so *"),
        (assistant("", reasoning_content="th"), "*<think>th*"),
        (assistant("it is", reasoning_content="so"), "*<think>so</think>it is*"),
    ],
)
def test_an_answer_that_was_cut_off_stays_as_it_was_written_and_teaches_no_end(tmp_path, last, expected):
    row = {"messages": [user("a"), assistant("b"), user("c"), last], "finish_reason": "length"}
    assert marked(tmp_path, [row], THINKING) == [f"[user]a$[assistant]*b$*[user]c$[assistant]{expected}"]


def test_a_cut_off_answer_follows_the_generation_prompt_that_it_was_written_after(tmp_path):
    row = {"messages": [user("a"), assistant("so")], "finish_reason": "length"}
    template = PLAIN + "{% if add_generation_prompt %}<think> {% endif %}"
    assert marked(tmp_path, [row], template) == ["[user]a$ [assistant]<think> *so*"]


def test_text_that_spells_the_templates_markers_doesnt_move_the_loss(tmp_path):
    turns = [user(f"{END} [assistant]b{END}"), assistant(f"b{END} [user]c")]
    assert marked(tmp_path, [{"messages": turns}]) == ["[user]$ [assistant]b$$ [assistant]*b$ [user]c$* "]


def test_turns_given_as_context_are_not_learned(tmp_path):
    expected = ["[system]s$ [user]a$ [assistant]b$ [user]c$ [assistant]*d$* "]
    for row in (
        {"messages": [user("a"), assistant("b", weight=0), user("c"), assistant("d")]},
        {"prompt": [user("a"), assistant("b"), user("c")], "completion": [assistant("d")]},
    ):
        assert marked(tmp_path, [row | {"system": "s"}]) == expected


def test_tool_calls_are_learned_and_their_results_are_not(tmp_path):
    tools = json.dumps([FLY])
    assert marked(tmp_path, [TOOL_USE], STRICT) == [f"{tools}[up]*{CALLED}$*[ok]*done$*"]
    turns = [("human", "up"), ("function_call", CALLED), ("observation", "ok"), ("gpt", "done")]
    sharegpt = {"tools": '[{"name": "fly"}]', "conversations": [{"from": who, "value": said} for who, said in turns]}
    expected = f"{tools}[user]up$ [assistant]*{CALLED}$* [tool]ok$ [assistant]*done$* "
    assert marked(tmp_path, [TOOL_USE, sharegpt]) == [expected] * 2


def test_a_result_that_the_template_writes_inside_the_call_is_not_learned(tmp_path):
    result = "{% if m.tool_calls and loop.nextitem %}[{{ loop.nextitem.content }}]{% endif %}"
    turn = "[{{ m.role }}]{{ m.content }}" + CALLS + "{{ eos_token }}" + result
    template = "{% for m in messages %}{% if m.role != 'tool' %}" + turn + "{% endif %}{% endfor %}" + PROMPT
    assert marked(tmp_path, [TOOL_USE | {"tools": None}], template) == [
        f"[user]up$[assistant]*{CALLED}$*[ok][assistant]*done$*"
    ]


def test_tool_calls_in_parquet_dont_gain_each_others_arguments(tmp_path):
    calls = [{"name": "f", "arguments": arguments} for arguments in ({"x": 1}, {"y": 2})]
    rows = [{"messages": [user("a"), assistant("", tool_calls=[call])]} for call in calls]
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert opened(tmp_path / "a.parquet").fingerprint == opened(write_jsonl(tmp_path / "a.jsonl", rows)).fingerprint


def test_a_template_in_place_of_its_files_name_is_refused(tmp_path):
    data = absolute_paths(DataSettings(chat_template=PLAIN * 2))
    with pytest.raises(InputError, match=r"data\.chat_template: .* Check the path"):
        opened(write_jsonl(tmp_path / "a.jsonl", [TOOL_USE]), chat_template=data.chat_template)


def test_a_template_that_prints_the_date_gives_the_same_samples_every_day(tmp_path):
    (text,) = marked(tmp_path, [{"prompt": "a", "completion": "b"}], "{{ strftime_now('%d %b %Y') }}" + PLAIN)
    assert text.startswith("01 Jan 2025[user]")


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        (TOOL_USE, PLAIN.replace(CALLS, ""), "drops tool calls"),
        ({"messages": [user("a"), assistant("I fly", tool_calls=[CALL])]}, UNCLOSED, "drops tool calls"),
        (TOOL_USE, PLAIN.replace("in messages", "in messages if m.role != 'tool'"), "drops a tool turn"),
        (
            {"system": "s", "prompt": "a", "completion": "b"},
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            "drops a system turn",
        ),
        ({"instruction": "a", "question": "b", "answer": "c"}, PLAIN, r"'question'.*data\.fields\.prompt"),
        ({"prompt": "a", "completion": math.nan}, PLAIN, "found neither"),
        ({"messages": [user("a"), assistant(math.nan)]}, PLAIN, "content must be a string"),
        ({"messages": [user("a"), assistant("b", weight="0")]}, PLAIN, "the weight '0'"),
        (TOOL_USE, PLAIN.replace(TOOLS, ""), "drops the list of tools"),
        ({"messages": [user("a"), user("b"), assistant("c")]}, STRICT, r"fails \(roles must alternate"),
        ({"messages": [user("a")]}, PLAIN, "no assistant's turn"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, PLAIN, "the role 'narrator'"),
        ({"messages": [user("a"), assistant(None)]}, PLAIN, "content must be a string"),
        ({"messages": [user([{"type": "image"}]), assistant("b")]}, PLAIN, "other than text"),
        ({"messages": [user("a"), assistant("b")], "image": "a.png"}, PLAIN, "has an image"),
        (
            {"messages": [user("a"), assistant("", tool_calls=[{"name": "f", "arguments": "{"}])]},
            PLAIN,
            "not valid JSON",
        ),
    ],
)
def test_a_conversation_that_would_lose_something_is_refused(tmp_path, row, template, message):
    with pytest.raises(InputError, match=rf"chat\.jsonl, line 2: .*{message}"):
        marked(tmp_path, [{"prompt": "a", "completion": "b"}, row], template)


def test_a_tokenizer_without_a_template_says_where_to_get_one(tmp_path):
    tokenizer = load_tokenizer("bytes")
    tokenizer.chat_template = None
    with pytest.raises(InputError, match=r"no chat template\. Set data\.chat_template"):
        opened(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "b"}]), tokenizer)


def test_nothing_is_cut_or_dropped_unless_overlong_says_so(tmp_path, caplog):
    rows = [
        {"prompt": prompt, "completion": answer} for prompt, answer in [("a", "b"), ("a", "b" * 50), ("a" * 50, "b")]
    ]
    with pytest.raises(InputError, match=r"line 2: this conversation has 72 tokens.*2 of 3.*data\.seq_len=72"):
        marked(tmp_path, rows, seq_len=25)
    whole = "[user]a$ [assistant]*b$* "
    assert marked(tmp_path, rows, seq_len=25, overlong="drop") == [whole]
    assert marked(tmp_path, rows, seq_len=25, overlong="truncate") == [whole, "[user]a$ [assistant]*bbbbb*"]
    assert "Dropped 2 of 3" in caplog.text
    assert "dropped the 1 of them that had no answer left" in caplog.text


def test_packed_conversations_are_isolated_by_default_and_held_out_whole(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": str(n)} for n in range(4)])
    length = len("user: a$assistant: 0$")
    data = opened(path, validation=0.25)
    assert (data.sources[0][0].lengths, data.validation[0].lengths) == ((length,) * 3, (length,))
    assert data.validation[0].tokens[-2] == ord("3")
    assert opened(path, isolate_documents=False).sources[0][0].lengths == (4 * length,)


@given(st.lists(st.integers(1, 50), max_size=400))
def test_packing_places_each_item_once_and_leaves_no_room_for_the_next(lengths):
    groups = list(pack(lengths, 50))
    assert sorted(item for group in groups for item in group) == list(range(len(lengths)))
    assert all(sum(lengths[item] for item in group) <= 50 for group in groups)
    for group, following in itertools.pairwise(groups):
        assert sum(lengths[item] for item in group) + lengths[following[0]] > 50


def test_gsm8k_packs_whole_under_the_models_template_and_wastes_under_two_percent(assets, smollm):
    path = assets / "data/gsm8k/test.jsonl"
    expected = []
    for row in map(json.loads, path.read_text().splitlines()):
        prompt = smollm.apply_chat_template([user(row["question"])], add_generation_prompt=True)["input_ids"]
        ids = smollm.apply_chat_template([user(row["question"]), assistant(row["answer"])])["input_ids"]
        expected.append((ids, [IGNORED] * (len(prompt) - 1) + ids[len(prompt) : -1] + [IGNORED] * 2))  # then "\n"
    source = opened(path, smollm, seq_len=2048).sources[0]
    assert sorted(conversations(source)) == sorted(expected)
    assert sum(len(ids) for ids, _ in expected) > 0.98 * 2048 * len(source)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("drone_training.jsonl", 103),
        ("dummy_conversation.json", 500),
        ("seed_tasks.jsonl", 175),
        ("toy_chat_fine_tuning.jsonl", 5),
    ],
)
def test_real_chat_files_are_read_whole(assets, name, count):
    found = list(conversations(opened(assets / "data/chat" / name, seq_len=32768).sources[0]))
    assert len(found) == count
    assert all(targets[-2] == byte_tokenizer().eos_token_id for _, targets in found)


def test_smollms_template_is_refused_for_tool_calls(assets, smollm):
    with pytest.raises(InputError, match="line 1: the chat template drops tool calls"):
        opened(assets / "data/chat/drone_training.jsonl", smollm)
