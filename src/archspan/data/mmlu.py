"""MMLU's questions: from the original CSVs, in a folder or an archive, or from rows like those of `cais/mmlu`."""

import csv
import io
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NamedTuple, cast

from archspan.config.data import DataSettings
from archspan.config.eval import EvalSettings
from archspan.data.files import HUB, Corpus, Location, files_under, find_files
from archspan.data.rows import Row, format_of, read_rows, require_unicode
from archspan.errors import InputError

ON_THE_HUB = f"{HUB}datasets/cais/mmlu"
LETTERS = "ABCD"
LARGEST_CSV = 64 << 20  # bytes


class Question(NamedTuple):
    text: str
    choices: tuple[str, ...]
    answer: int


class Subject(NamedTuple):
    name: str
    examples: list[Question]
    questions: list[Question]

    def prompts(self) -> list[str]:
        """As lm-eval's `mmlu` task writes them."""
        stem = f"The following are multiple choice questions (with answers) about {self.name.replace('_', ' ')}.\n\n"
        stem += "".join(f"{_posed(example)} {LETTERS[example.answer]}\n\n" for example in self.examples)
        return [stem + _posed(question) for question in self.questions]


def read_subjects(data: DataSettings, settings: EvalSettings) -> list[Subject]:
    if isinstance(path := data.path or ON_THE_HUB, dict):
        raise InputError("data.path: MMLU is one source, not a blend. Name its folder or its archive.")
    for key in ("limit", "max_tokens", "chat_template", *(() if path.startswith(HUB) else ("subset",))):
        if getattr(data, key):
            raise InputError(f"data.{key} does not apply to MMLU. Unset it; eval.subjects and eval.limit take a part.")
    if (split := data.split or "test") == "dev" and settings.shots:
        raise InputError('data.split = "dev" asks the very questions that are shown solved. Set eval.shots=0.')
    tests = _by_subject(path, data.subset, split)
    if not tests:
        raise InputError(
            f"data.path: {path} has no MMLU questions, such as {split}/anatomy_{split}.csv. "
            "For a model's perplexity on text, set eval.task=perplexity."
        )
    for name in sorted({*(settings.subjects or ())} - tests.keys()):
        raise InputError(f"eval.subjects: {path} has no subject {name!r}. Choose from {', '.join(sorted(tests))}.")
    names, shots = sorted({*(settings.subjects or tests)}), settings.shots
    examples = _by_subject(path, data.subset, "dev") if shots else defaultdict(list)
    if settings.subjects is None and (lacking := sorted(examples.keys() - tests.keys())):
        raise InputError(
            f"data.path: {path} has dev questions for {lacking[0]}, but no {split} questions. "
            "Restore its file, or list the subjects to ask in eval.subjects."
        )
    for name in (name for name in names if len(examples[name]) < shots):
        raise InputError(f"eval.shots = {shots}, but {path} has {len(examples[name])} dev questions for {name}.")
    return [Subject(name, examples[name][:shots], tests[name][: settings.limit]) for name in names]


def _posed(question: Question) -> str:
    choices = "".join(f"{letter}. {choice}\n" for letter, choice in zip(LETTERS, question.choices, strict=True))
    return f"{question.text.strip()}\n{choices}Answer:"


def _by_subject(path: str, subset: str | None, split: str) -> defaultdict[str, list[Question]]:
    subjects, files = defaultdict(list), dict[str, str]()
    try:
        for row in _rows(path, subset, split):
            question = _question(row)
            name, file = row.value["subject"], row.where.rpartition(", ")[0]
            if PurePath(files.setdefault(name, file)).parent != PurePath(file).parent:
                raise InputError(f"data.path: {files[name]} and {file} both have {name}. Name a folder with one copy.")
            subjects[name].append(question)
    except FileNotFoundError:
        raise InputError(f"data.path: {path} does not exist. Check the path.") from None
    except (OSError, EOFError, tarfile.TarError):
        cure = "For a model's perplexity on text, set eval.task=perplexity."
        raise InputError(f"data.path: {path} is not MMLU's folder or archive. {cure}") from None
    return subjects


def _rows(path: str, subset: str | None, split: str) -> Iterator[Row]:
    if path.startswith(HUB):
        yield from cast(Corpus, find_files(Location(path, "data.path", subset or "all", split))).rows()
    elif (root := Path(path).expanduser()).is_dir():
        for name in _named_for(files_under(root), split):
            if name.lower().endswith(".csv"):
                with (root / name).open("rb") as file:
                    yield from _csv_rows(file.read(LARGEST_CSV + 1), str(root / name), split)
            elif format_of(name):
                yield from read_rows(root / name, str(root / name))
    else:
        with tarfile.open(root) as archive:
            wanted = {name for name in _named_for(archive.getnames(), split) if name.lower().endswith(".csv")}
            for member in archive:
                if member.name in wanted and (own := archive.extractfile(member)):
                    yield from _csv_rows(own.read(LARGEST_CSV + 1), f"{root}/{member.name}", split)


def _named_for(names: list[str], split: str) -> list[str]:
    """A copy of the hub's data set has each question twice: under its subject, and under `all`."""
    pattern = re.compile(rf"(^|/)({re.escape(split)}\b[^/]*|[^/.]*_{re.escape(split)}\.\w+)$", re.IGNORECASE)
    names = [name for name in names if pattern.search(name)]
    return [name for name in names if PurePath(name).parent.name == "all"] or names


def _csv_rows(content: bytes, name: str, split: str) -> Iterator[Row]:
    """Those files have no header, and six columns."""
    if len(content) > LARGEST_CSV:
        raise InputError(f"{name}: is larger than {LARGEST_CSV >> 20} MiB, which no subject of MMLU is.")
    subject, line = PurePath(name).stem.lower().removesuffix(f"_{split}"), 1
    text = require_unicode(content.decode("utf-8-sig", "surrogateescape"), name, line)
    delimiter = re.search(r'([,;\t]) *"?[A-Da-d]"?[,;\s]*\Z', text[-1000:])
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter[1] if delimiter else ",", strict=True)
    try:
        for cells in reader:
            where, line = f"{name}, line {line}", reader.line_num + 1
            while cells and not cells[-1].strip():
                cells.pop()
            if cells and cells[-1].strip().lower() != "answer":
                yield Row(
                    where, {"subject": subject, "question": cells[0], "choices": cells[1:-1], "answer": cells[-1]}
                )
    except csv.Error as error:
        raise InputError(f"{name}, line {line}: not valid CSV ({error}). Check the row's quotes.") from None


def _question(row: Row) -> Question:
    own = row.value if isinstance(row.value, dict) else {}
    answer, choices = own.get("answer"), own.get("choices")
    answer = {letter: index for index, letter in enumerate(LETTERS)}.get(str(answer).strip().upper(), answer)
    texts = [own.get("subject"), own.get("question"), *(choices if isinstance(choices, list) else ())]
    if len(texts) != 6 or not all(isinstance(text, str) for text in texts) or answer not in range(4):
        raise InputError(
            f"{row.where}: an MMLU row has a subject, a question, four choices, and an answer from A to D."
        )
    return Question(own["question"], tuple(own["choices"]), int(cast(int, answer)))
