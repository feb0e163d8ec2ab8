"""The answers to some prompts: kept on disk as they come, so that a rerun carries on, and then written in order."""

import json
import logging
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from archspan.config.schema import Settings
from archspan.data.marks import MARK, PART, as_parts, as_string
from archspan.data.prompts import Prompt
from archspan.disk import as_json, set_aside, write_atomically
from archspan.jobs.scratch import scratch

log = logging.getLogger(__name__)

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
        if self._own:
            self._own.parent.mkdir(exist_ok=True)
            for line in (line for path in self._own.parent.iterdir() for line in path.read_bytes().splitlines()):
                with suppress(ValueError):  # a kill can tear a line
                    index, *answer = json.loads(line)
                    self.earlier[index] = Answer(*answer)

    def add(self, index: int, answer: Answer) -> None:
        if self._own:
            with self._own.open("a") as file:
                file.write("\n" + json.dumps([index, *answer]))

    def finish(self, prompts: Sequence[Prompt], answers: Sequence[Answer], summary: dict[str, Any]) -> None:
        if self._out is None or self._own is None:
            return
        rows = (_row(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True))
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()
        if (path := self._out / "generations.jsonl").exists() and path.read_bytes() != lines:
            log.info("The earlier answers are now in %s.", set_aside(path))
        write_atomically(path, lines)
        write_atomically(self._out / "generate.json", as_json(summary))
        shutil.rmtree(self._own.parent)


def reserved(settings: Settings) -> AbstractContextManager[None]:
    """Keeps other jobs' answers out of `out`."""
    return scratch(settings.out_folder, PARTIAL) if settings.out else nullcontext()


def _row(prompt: Prompt, answer: Answer) -> dict[str, Any]:
    reasoning = {"reasoning_content": answer.reasoning} if answer.reasoning else {}
    messages = [*map(_as_read, prompt.messages), {"role": "assistant", "content": answer.text} | reasoning]
    reason = "stop" if answer.stopped else "length"
    row = {"prompt": as_string(prompt.text, MARK), "text": answer.text, "finish_reason": reason, "messages": messages}
    more = {"category": prompt.category, "images": prompt.images, "tools": prompt.tools}
    return row | {key: value for key, value in more.items() if value}


def _as_read(turn: dict[str, Any]) -> dict[str, Any]:
    return turn | {"content": as_parts(turn["content"])} if PART in turn["content"] else turn
