"""The prompts in a data file, for `generate`."""

import itertools
from collections.abc import Iterator

from archspan.config.data import DataSettings
from archspan.data.documents import Columns, as_list, as_message, as_text, user_turn
from archspan.data.files import Corpus, find_files
from archspan.data.locations import only_location
from archspan.data.rows import Row
from archspan.errors import InputError


def read_prompts(data: DataSettings) -> list[str]:
    """A text file's lines, or each row's prompt, first user's turn or text."""
    location = only_location(data, "generate")
    if not isinstance(corpus := find_files(location), Corpus):
        raise InputError(f"data.path: {location.path} is tokens, and prompts must be text. Name a text or JSONL file.")
    columns = Columns(data.fields)
    found = (prompt for row in corpus.rows() for prompt in _prompts(row, columns))
    if not (prompts := list(itertools.islice(found, data.limit))):
        raise InputError(f"data.path: {location.path} has no prompts. Add some, or set generate.prompt.")
    return prompts


def _prompts(row: Row, columns: Columns) -> list[str]:
    if isinstance(row.value, Iterator):
        return [line for line in "".join(row.value).split("\n") if line.strip()]
    found, where = columns.of(row), row.where
    if found.get("image"):
        raise InputError(f"{where}: this row has an image, and a file's prompts are text. Name it in generate.images.")
    if "prompt" in found and not isinstance(found["prompt"], list):
        prompt = user_turn(found, where)
    elif turns := found.get("prompt") or found.get("messages"):
        messages = (as_message(turn, where) for turn in as_list(turns, "the conversation", where))
        prompt = next((message["content"] for message in messages if message["role"] == "user"), "")
    elif turns := as_list(found.get("turns") or [], "turns", where):
        prompt = as_text(turns[0], "the first turn", where)
    else:
        prompt = as_text(found.get("text", found.get("input", "")), "the text", where)
    if not prompt.strip():
        raise InputError(f"{where}: this row has no prompt. Remove it, or name its column with data.fields.prompt.")
    return [prompt]
