"""Where a conversation's images stand in its turns, and which files they are.

A turn's content stays a string, with a mark for each image, until a chat template is given it.
"""

import re
from typing import Any
from urllib.parse import unquote

from archspan.data.rows import require_unicode
from archspan.errors import InputError

MARK = "<image>"
"""As LLaVA's JSON writes it, set off from the text by a line break."""
PART = "<image 7c41e0b95d2a86f3>"
"""Stands for a part of a turn's content. A line break beside it belongs to the text."""
IMAGE_PARTS = ("image", "image_url")

_ANY = re.compile(f"{MARK}|{PART}")
_WITH_BREAKS = re.compile(f"\n?{MARK}\n?|{PART}")


def image_file(value: Any, where: str) -> str:
    """From a path, or an object that has it as its `path` or `url`."""
    if isinstance(value, dict) and not value.get("bytes"):
        value = value.get("path") or value.get("url")
    cure = "Save the image as a file, and give its path."
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise InputError(f"{where}: an image must be the path of a file, not {value!r:.60}. {cure}")
    if value.startswith("file://"):
        value = unquote(value.removeprefix("file://"))
    elif re.match(r"\w+://|data:image/", value):
        raise InputError(f"{where}: the image {value:.200} is a URL, and only local files are read. {cure}")
    return require_unicode(value, where)


def part_file(part: dict[str, Any], where: str) -> str | None:
    """The file that an image part names, unless it leaves that to the row's column of images."""
    named = next((part[key] for key in ("image", "image_url", "path", "url") if part.get(key)), None)
    return None if named is None else image_file(named, where)


def marks_in(messages: list[dict[str, Any]]) -> list[str]:
    return [mark for message in messages for mark in _ANY.findall(message["content"])]


def place_images(
    messages: list[dict[str, Any]], of_parts: list[str | None], listed: list[str], where: str
) -> list[str]:
    """The file of each mark. Marks that name none take the `listed` ones in order, and are added if there is none."""
    marks = marks_in(messages)
    if listed and not marks and (first := next((turn for turn in messages if turn["role"] == "user"), None)):
        first["content"] = f"{MARK}\n" * len(listed) + first["content"]
        return listed
    parts, rest = iter(of_parts), iter(listed)
    files = [next(parts, None) if mark == PART else None for mark in marks]
    if files.count(None) != len(listed):
        given = [*filter(None, files), *listed]
        raise InputError(
            f"{where}: the text has {len(marks)} marks for images ({MARK} or image parts), but there are "
            f"{len(given)} images{f' ({given!s:.200})' if given else ''}. Give each image one mark."
        )
    return [file or next(rest) for file in files]


def as_string(content: str, image_token: str) -> str:
    return _ANY.sub(lambda _: image_token, content)


def as_parts(content: str) -> list[dict[str, str]]:
    """A template that takes parts sets an image off in its own way, so LLaVA's line breaks are left out."""
    parts = []
    for number, text in enumerate(_WITH_BREAKS.split(content)):
        if number:
            parts.append({"type": "image"})
        if text or not content:
            parts.append({"type": "text", "text": text})
    return parts
