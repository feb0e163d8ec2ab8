"""Rows to what they hold: plain text, or conversations in the form that chat templates take."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from archspan.config.data import FieldSettings
from archspan.data.marks import IMAGE_PARTS, PART, image_file, part_file, place_images
from archspan.data.rows import MAX_ROW, Row, require_unicode, too_long
from archspan.errors import InputError

Message = dict[str, Any]

USUAL_NAMES = {
    "text": ("text", "content"),
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "question"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "instances": ("instances",),
    "history": ("history",),
    "turns": ("turns",),
    "image": ("image",),
    "images": ("images",),
    "finish_reason": ("finish_reason",),
}
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}


@dataclass(frozen=True)
class Text:
    where: str
    blocks: Iterable[str]


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[Message]
    learned: list[int]  # the assistant's turns that are in the loss
    tools: list[dict[str, Any]] | None
    images: tuple[str, ...] = ()  # the file of each mark in the turns, as the row names it
    cut_off: bool = False  # the last turn is an answer that ran into a limit, and has no end to learn


class Columns:
    """Finds a row's columns by what they are for: under the names in `data.fields`, else under their usual ones."""

    def __init__(self, fields: FieldSettings) -> None:
        self.named = fields.model_dump(exclude_none=True)
        self._header: tuple[str, ...] | None = None
        self._plan: dict[str, list[str]] = {}

    def of(self, row: Row) -> dict[str, Any]:
        if isinstance(row.value, str):
            return {"text": row.value}
        if not isinstance(row.value, dict):
            raise InputError(f'{row.where}: a row must be an object, such as {{"text": "..."}}. Mend or remove it.')
        if (header := tuple(row.value)) != self._header:
            self._plan, self._header = self._find(header, row.where), header
        found = {}
        for purpose, names in self._plan.items():
            if len(names) > 1:
                found[purpose] = "\n".join(as_text(row.value[name], name, row.where) for name in names)
            elif (value := row.value[names[0]]) is not None and value == value:  # pandas writes an empty cell as NaN
                found[purpose] = value
        return found

    def _find(self, header: tuple[str, ...], where: str) -> dict[str, list[str]]:
        def column(name: str) -> str | None:
            return name if name in header else next((c for c in header if c.strip().lower() == name.lower()), None)

        plan = {}
        for purpose, named in self.named.items():
            names = [named] if isinstance(named, str) else named
            if len(found := [c for c in map(column, names) if c is not None]) == len(names):
                plan[purpose] = found
            elif purpose not in ("input", "system", "tools"):  # which only some rows have
                raise InputError(f"{where}: data.fields.{purpose} is {named!r}, but the columns are {list(header)}.")
        if "text" in plan:
            return plan
        taken = {name for names in plan.values() for name in names}
        shadowed = ("text", "messages") if plan.keys() & {"prompt", "completion"} else ()
        guessed = {}
        for purpose, usual in USUAL_NAMES.items():
            found = [c for c in map(column, usual) if c is not None and c not in taken]
            if found and purpose not in self.named and purpose not in shadowed:
                plan[purpose], guessed[purpose] = found[:1], found
        exchange = ("prompt", "input", "completion") if "completion" in plan else ()
        for purpose in ("messages",) if "messages" in plan else exchange or ("text",):
            if len(rivals := guessed.get(purpose, [])) > 1:
                raise InputError(f"{where}: any of {rivals} could be the {purpose}. Choose with data.fields.{purpose}.")
        return plan


def read_documents(row: Row, columns: Columns, images: bool = False) -> list[Text] | list[Conversation]:
    """One document, but for Self-Instruct's rows, which have one for each of their `instances`.

    `images` says whether the model can read them.
    """
    if isinstance(row.value, Iterator):
        return [Text(row.where, row.value)]
    found, where = columns.of(row), row.where
    if "messages" in found:
        return [_conversation([], as_list(found["messages"], "the conversation", where), found, where, images)]
    if "instances" in found and "prompt" in found:
        instances = as_list(found["instances"], "instances", where)
        return [_exchange(found | Columns(FieldSettings()).of(Row(where, each)), where, images) for each in instances]
    if "completion" in found and found.keys() & {"prompt", "input"}:
        return [_exchange(found, where, images)]
    if "text" in found:
        if images and listed_images(found, where):
            raise InputError(
                f"{where}: this row has an image and plain text, and only conversations can have images. "
                "Write it as a conversation, or set data.fields.text to train on the text alone."
            )
        return [Text(where, [as_text(found["text"], "the text", where)])]
    filled = [name for name, value in row.value.items() if value is not None]
    raise InputError(
        f"{where}: found neither text nor a conversation in the columns {filled}. "
        "Name the columns with data.fields.text, data.fields.messages, or data.fields.prompt and .completion."
    )


def as_text(value: Any, what: str, where: str) -> str:
    if isinstance(value, int | float) and not isinstance(value, bool) and value == value:  # which NaN is not
        return str(value)
    if not isinstance(value, str):
        raise InputError(f"{where}: {what} must be a string, not {value!r:.60}. Mend or remove the row.")
    if len(value) > MAX_ROW:
        raise too_long(where)
    return require_unicode(value, where)  # JSON can spell half of a surrogate pair


def as_list(value: Any, what: str, where: str) -> list[Any]:
    if not isinstance(value := _parsed(value, what, where), list):
        raise InputError(f"{where}: {what} must be a list, not {value!r:.60}. Mend or remove the row.")
    return value


def as_message(turn: Any, where: str, files: list[str | None] | None = None) -> Message:
    """From OpenAI's `role` and `content`, or ShareGPT's `from` and `value`.

    Image parts are refused without `files`, which gets what each of them names.
    """
    turn = {key.lower(): value for key, value in _as_object(turn, "a turn", where).items() if value is not None}
    speaker = str(turn.pop("role", None) or turn.pop("from", None)).strip().lower()
    if speaker not in ROLES:
        raise InputError(f"{where}: a turn has the role {speaker!r}. Use system, user, assistant or tool.")
    if turn.get("weight", 1) not in (0, 1):
        raise InputError(f"{where}: a turn has the weight {turn['weight']!r}. Use the number 0 or 1.")
    content = turn.pop("content", turn.pop("value", None))
    calls = turn.pop("tool_calls", None) or turn.pop("function_call", None)
    if speaker == "function_call":
        calls, content = content, None
    if calls:
        calls = _parsed(calls, "a tool call", where)
        turn["tool_calls"] = [_tool_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
        content = content or ""
    if isinstance(content, list):
        content = "".join(_part(part, where, files) for part in content)
    elif isinstance(content, dict) and ROLES[speaker] == "tool":
        content = json.dumps(content, ensure_ascii=False)
    return {"role": ROLES[speaker], "content": as_text(content, "a turn's content", where), **turn}


def user_turn(found: dict[str, Any], where: str) -> str:
    parts = [as_text(found[purpose], f"the {purpose}", where) for purpose in ("prompt", "input") if purpose in found]
    return "\n\n".join(part for part in parts if part.strip())


def history_turns(found: dict[str, Any], where: str) -> list[Message]:
    """Alpaca's pairs of a question and its answer, which come before the prompt."""
    return [
        {"role": role, "content": content}
        for earlier in as_list(found.get("history") or [], "history", where)
        for role, content in zip(("user", "assistant"), as_list(earlier, "each of history", where), strict=False)
    ]


def listed_images(found: dict[str, Any], where: str) -> list[Any]:
    listed = found.get("image") or found.get("images") or []
    if isinstance(listed, str) and re.match(r'\[\s*["{\]]', listed):
        return as_list(listed, "the images", where)
    return listed if isinstance(listed, list) else [listed]


def _part(part: Any, where: str, files: list[str | None] | None) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text":
        return as_text(part.get("text"), "a turn's text", where)
    if files is None:
        raise InputError(f"{where}: a turn has content other than text, which a language model cannot read.")
    if kind not in IMAGE_PARTS:
        raise InputError(f"{where}: a turn has content other than text and images: {part!r:.60}. Remove it.")
    files.append(part_file(part, where))
    return PART


def _exchange(found: dict[str, Any], where: str, images: bool) -> Conversation:
    """A prompt and its completion, each a string or a list of turns."""
    prompt, completion = found.get("prompt"), found.get("completion")
    if not isinstance(prompt, list):
        prompt = [{"role": "user", "content": user_turn(found, where)}]
    if not isinstance(completion, list):
        completion = [{"role": "assistant", "content": as_text(completion, "the completion", where)}]
    return _conversation(history_turns(found, where) + prompt, completion, found, where, images)


def _conversation(given: list[Any], turns: list[Any], found: dict[str, Any], where: str, images: bool) -> Conversation:
    """The assistant's turns among `given` are context only."""
    if (listed := listed_images(found, where)) and not images:
        raise InputError(f"{where}: this conversation has an image, which a language model cannot read.")
    of_parts: list[str | None] = []
    messages = [as_message(turn, where, of_parts if images else None) for turn in given + turns]
    if found.get("system") and not any(message["role"] == "system" for message in messages):
        messages.insert(0, {"role": "system", "content": as_text(found["system"], "the system prompt", where)})
    own = range(len(messages) - len(turns), len(messages))
    learned = [n for n in own if messages[n]["role"] == "assistant" and messages[n].get("weight") != 0]
    if not learned:
        raise InputError(f"{where}: the conversation has no assistant's turn to learn from. Add one or remove the row.")
    files = place_images(messages, of_parts, [image_file(each, where) for each in listed], where) if images else []
    cut_off = found.get("finish_reason") == "length" and learned[-1] == len(messages) - 1
    cut_off &= "tool_calls" not in messages[-1]  # a call that could be read is whole
    return Conversation(where, messages, learned, tools_of(found, where), tuple(files), cut_off)


def tools_of(found: dict[str, Any], where: str) -> list[dict[str, Any]] | None:
    return [_function(tool, "a tool", where) for tool in as_list(found.get("tools") or [], "tools", where)] or None


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    """OpenAI has the arguments as a string of JSON, which a template would quote a second time."""
    call = _function(call, "a tool call", where)
    arguments = _as_object(call["function"].get("arguments") or {}, "a tool call's arguments", where)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _function(value: Any, what: str, where: str) -> dict[str, Any]:
    value = _as_object(value, what, where)
    if "function" not in value:
        value = {"type": "function", "function": value}
    if not isinstance(value["function"], dict) or not isinstance(value["function"].get("name"), str):
        raise InputError(f"{where}: {what} has no function with a name. Mend or remove the row.")
    return value


def _as_object(value: Any, what: str, where: str) -> dict[str, Any]:
    if not isinstance(value := _parsed(value, what, where), dict):
        raise InputError(f"{where}: {what} must be an object, not {value!r:.60}. Mend or remove the row.")
    return value


def _parsed(value: Any, what: str, where: str) -> Any:
    """Tables hold what is nested as a string of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise InputError(f"{where}: {what} is not valid JSON: {value!r:.60}. Mend or remove the row.") from None
