"""The prompts in a data file, for `generate`."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from archspan.config.data import DataSettings
from archspan.data.documents import (
    Columns,
    Message,
    as_list,
    as_message,
    as_text,
    history_turns,
    listed_images,
    tools_of,
    user_turn,
)
from archspan.data.files import Corpus, find_files
from archspan.data.locations import only_location
from archspan.data.marks import image_file, marks_in, place_images
from archspan.data.rows import Row
from archspan.errors import InputError


class Prompt(NamedTuple):
    text: str
    is_turn: bool = False  # of a user, as opposed to the start of a text
    category: str | None = None
    before: tuple[Message, ...] = ()  # the system prompt, and earlier turns
    images: tuple[str, ...] = ()  # the file of each mark in those and in the text
    tools: list[dict[str, Any]] | None = None

    @property
    def messages(self) -> list[Message]:
        return [*self.before, {"role": "user", "content": self.text}]


def read_prompts(data: DataSettings) -> list[Prompt]:
    """A text file's lines; or each row's prompt, text, first of `turns`, or conversation up to the user's last turn."""
    location = only_location(data, "generate")
    if not isinstance(corpus := find_files(location), Corpus):
        raise InputError(f"data.path: {location.path} is tokens, and prompts must be text. Name a text or JSONL file.")
    columns = Columns(data.fields)
    rows = ((row, data.image_root or file.folder) for file in corpus.files for row in file.rows(lambda _: None))
    found = (prompt for row, root in rows for prompt in _prompts(row, columns, Path(root or "").expanduser()))
    if not (prompts := list(itertools.islice(found, data.limit))):
        raise InputError(f"data.path: {location.path} has no prompts. Add some, or set generate.prompt.")
    return prompts


def _prompts(row: Row, columns: Columns, image_root: Path) -> list[Prompt]:
    if isinstance(row.value, Iterator):
        return [Prompt(line) for line in "".join(row.value).split("\n") if line.strip()]
    found, where, of_parts = columns.of(row), row.where, list[str | None]()
    turns = [as_message(turn, where, of_parts) for turn in _turns(found, where)]
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=None)
    if last is None or not turns[last]["content"].strip():
        raise InputError(f"{where}: this row has no prompt. Remove it, or name its column with data.fields.prompt.")
    listed = [image_file(each, where) for each in listed_images(found, where)]
    files = place_images(turns, of_parts, listed, where) if listed or of_parts else []
    del turns[last + 1 :]
    images = tuple(str((image_root / file).absolute()) for file in files[: len(marks_in(turns))])
    category = row.value.get("category") if isinstance(row.value, dict) else None
    is_turn = any(found.get(column) for column in ("prompt", "messages", "turns"))
    named = category if isinstance(category, str) else None
    return [Prompt(turns[-1]["content"], is_turn, named, tuple(turns[:-1]), images, tools_of(found, where))]


def _turns(found: dict[str, Any], where: str) -> list[Any]:
    before: list[Any] = []
    if system := found.get("system"):
        before.append({"role": "system", "content": as_text(system, "the system prompt", where)})
    if "prompt" in found:
        before += history_turns(found, where)
    if "prompt" in found and not isinstance(found["prompt"], list):
        text = user_turn(found, where)
    elif turns := found.get("prompt") or found.get("messages"):
        return before + as_list(turns, "the conversation", where)
    elif turns := as_list(found.get("turns") or [], "turns", where):
        text = as_text(turns[0], "the first turn", where)
    else:
        text = as_text(found.get("text", found.get("input", "")), "the text", where)
    return [*before, {"role": "user", "content": text}]
