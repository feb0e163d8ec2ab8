"""lm-eval's own `mmlu` tasks on transformers, with the questions from the original CSVs."""

import csv
import time
from pathlib import Path
from unittest.mock import patch

import datasets
import lm_eval
import pyarrow
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager


def lm_eval_scores(model, folder, subjects, chosen, **options):
    """The four log-likelihoods of each subject's `chosen` questions, and the seconds that they took after loading."""

    def table(subject, split, rows):
        with (folder / split / f"{subject}_{split}.csv").open(newline="", encoding="utf-8") as file:
            cells = list(csv.reader(file))[rows]
        questions = [{"question": row[0], "choices": row[1:5], "answer": "ABCD".index(row[5])} for row in cells]
        return datasets.Dataset(pyarrow.Table.from_pylist(questions), fingerprint=subject + split)

    def load(path, name, **_):
        return datasets.DatasetDict(dev=table(name, "dev", slice(None)), test=table(name, "test", chosen))

    tasks = TaskManager(include_path=Path(lm_eval.__file__).parent / "tasks/mmlu/default", include_defaults=False)
    names, loaded = [f"mmlu_{subject}" for subject in subjects], HFLM(model, **options)
    with patch("datasets.load_dataset", load):
        start = time.perf_counter()
        result = lm_eval.simple_evaluate(loaded, tasks=names, num_fewshot=5, task_manager=tasks, bootstrap_iters=0)
    scores = [[own[0] for own in row["filtered_resps"]] for name in names for row in result["samples"][name]]
    return scores, time.perf_counter() - start
