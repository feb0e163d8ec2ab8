"""The examples of README.md and docs/: fenced blocks, and commands and calls that stand in the text."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

CODE = re.compile(r"^```(?P<language>\w*)\n(?P<block>.*?)^```$|`(?P<span>[^`]+)`", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(archspan|torchrun|srun|sbatch|scancel|python3?|pytest|pip|make|docker|vllm) ")
PICTURES = ("text", "mermaid")


class Example(NamedTuple):
    language: str  # of its block; or "name", for one of the package's or a verb's that the text only mentions
    text: str
    line: int


def examples(page):
    """In the page's order, and each command on its own."""
    text = PAGES[page].read_text()
    for found in CODE.finditer(text):
        line, span = text.count("\n", 0, found.start()) + 1, " ".join((found["span"] or "").split())
        if found["language"] == "sh":
            commands = re.split(r"\n| && ", found["block"].replace("\\\n", " "))
            yield from (Example("sh", own.strip(), line) for own in commands if shlex.split(own, comments=True))
        elif found["block"] and found["language"] not in PICTURES:
            yield Example(found["language"], found["block"], line)
        elif re.fullmatch(r"archspan( \w+|(\.\w+)+)", span):
            yield Example("name", span, line)
        elif COMMAND.match(span):
            yield Example("sh", span, line)
        elif re.fullmatch(r"archspan\.\w+\(.*\)", span):
            yield Example("python", span, line)


def spans(text):
    return [found["span"] for found in CODE.finditer(text) if found["span"]]


def prose(page):
    return CODE.sub(lambda found: found[0] if found["span"] else "", PAGES[page].read_text())
