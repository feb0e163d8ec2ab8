"""The prompts in a data file, for `generate`."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from archspan.config.data import DataSettings
from archspan.data.documents import (
    Columns,
    Message,
    as_list,
    as_message,
    as_text,
    history_turns,
    listed_images,
    user_turn,
)
from archspan.data.files import Corpus, find_files
from archspan.data.locations import only_location
from archspan.data.rows import Row
from archspan.errors import InputError


class Prompt(NamedTuple):
    text: str
    is_turn: bool = False  # of a user, as opposed to the start of a text
    category: str | None = None
    before: tuple[Message, ...] = ()  # the system prompt, and earlier turns

    @property
    def messages(self) -> list[Message]:
        return [*self.before, {"role": "user", "content": self.text}]


def read_prompts(data: DataSettings) -> list[Prompt]:
    """A text file's lines; or each row's prompt, text, first of `turns`, or conversation up to the user's last turn."""
    location = only_location(data, "generate")
    if not isinstance(corpus := find_files(location), Corpus):
        raise InputError(f"data.path: {location.path} is tokens, and prompts must be text. Name a text or JSONL file.")
    columns = Columns(data.fields)
    found = (prompt for row in corpus.rows() for prompt in _prompts(row, columns))
    if not (prompts := list(itertools.islice(found, data.limit))):
        raise InputError(f"data.path: {location.path} has no prompts. Add some, or set generate.prompt.")
    return prompts


def _prompts(row: Row, columns: Columns) -> list[Prompt]:
    if isinstance(row.value, Iterator):
        return [Prompt(line) for line in "".join(row.value).split("\n") if line.strip()]
    found, where = columns.of(row), row.where
    if listed_images(found, where):
        raise InputError(f"{where}: this row has an image, and a file's prompts are text. Name it in generate.images.")
    before: list[Message] = []
    if system := found.get("system"):
        before.append({"role": "system", "content": as_text(system, "the system prompt", where)})
    if "prompt" in found:
        before += (as_message(turn, where) for turn in history_turns(found, where))
    if "prompt" in found and not isinstance(found["prompt"], list):
        prompt = user_turn(found, where)
    elif turns := found.get("prompt") or found.get("messages"):
        before += (as_message(turn, where) for turn in as_list(turns, "the conversation", where))
        while before and before[-1]["role"] != "user":
            before.pop()
        prompt = before.pop()["content"] if before else ""
    elif turns := as_list(found.get("turns") or [], "turns", where):
        prompt = as_text(turns[0], "the first turn", where)
    else:
        prompt = as_text(found.get("text", found.get("input", "")), "the text", where)
    if not prompt.strip():
        raise InputError(f"{where}: this row has no prompt. Remove it, or name its column with data.fields.prompt.")
    category = row.value.get("category") if isinstance(row.value, dict) else None
    is_turn = any(found.get(column) for column in ("prompt", "messages", "turns"))
    return [Prompt(prompt, is_turn, category if isinstance(category, str) else None, tuple(before))]
