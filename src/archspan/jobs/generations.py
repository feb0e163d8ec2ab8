"""The answers to some prompts: kept on disk as they come, so that a rerun carries on, and then written in order."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from archspan.data.marks import MARK, PART, as_parts, as_string
from archspan.data.prompts import Prompt
from archspan.jobs.shortages import writing_to
from archspan.jobs.sidecars import as_json

PARTIAL = ".partial-generate"


class Answer(NamedTuple):
    text: str
    stopped: bool
    tokens: int
    passes: int = 0  # of the model, where those are known
    reasoning: str | None = None  # that a server has taken out of the text


class Generations:
    def __init__(self, out: Path | None, key: str, rank: int = 0) -> None:
        """`key` stands for all that the answers depend on. Without `out`, nothing is kept."""
        self._out, self._own = out, out and out / PARTIAL / key / f"{rank}.jsonl"
        self.earlier: dict[int, Answer] = {}
        if out and self._own:
            with writing_to(out):
                self._own.parent.mkdir(parents=True, exist_ok=True)
            for line in (line for path in self._own.parent.iterdir() for line in path.read_bytes().splitlines()):
                with suppress(ValueError):  # a kill can tear a line
                    index, *answer = json.loads(line)
                    self.earlier[index] = Answer(*answer)

    def add(self, index: int, answer: Answer) -> None:
        if self._own:
            with self._own.open("a") as file:
                file.write("\n" + json.dumps([index, *answer]))

    def finish(self, prompts: Sequence[Prompt], answers: Sequence[Answer], summary: dict[str, Any]) -> None:
        if self._out is None:
            return
        rows = (_row(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True))
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        for name, content in (("generations.jsonl", lines), ("generate.json", as_json(summary))):
            (self._out / PARTIAL / name).write_bytes(content)
            (self._out / PARTIAL / name).replace(self._out / name)
        shutil.rmtree(self._out / PARTIAL)


def _row(prompt: Prompt, answer: Answer) -> dict[str, Any]:
    reasoning = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
    messages = [*map(_as_read, prompt.messages), {"role": "assistant", "content": answer.text} | reasoning]
    reason = "stop" if answer.stopped else "length"
    row = {"prompt": as_string(prompt.text, MARK), "text": answer.text, "finish_reason": reason, "messages": messages}
    more = {"category": prompt.category, "images": prompt.images, "tools": prompt.tools}
    return row | {key: value for key, value in more.items() if value}


def _as_read(turn: dict[str, Any]) -> dict[str, Any]:
    return turn | {"content": as_parts(turn["content"])} if PART in turn["content"] else turn
