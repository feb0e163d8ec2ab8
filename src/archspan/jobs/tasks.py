"""What `eval` measures: the samples that each task asks the model, and what it makes of the sums that come back.

A sum has four columns: its tokens, their log-probabilities, the reference's, and the KL divergences at their rows.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from archspan.checkpoint.model import StoredModel
from archspan.config.rules import Placement
from archspan.config.schema import Settings
from archspan.data.combine import Joined, require_in_vocabulary
from archspan.data.mmlu import LETTERS, read_subjects
from archspan.data.questions import samples_of, trees_of
from archspan.data.sample import IGNORED, Sample
from archspan.errors import InputError
from archspan.jobs.opening import LazyTokenizer, data_for, tokenizer_of

log = logging.getLogger(__name__)

Figures = dict[str, Any]
ONE_LETTER = 0.9  # of the answers, above which a score says more of that letter than of the model


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Sample: ...


class Task(Protocol):
    sums: int
    description: str

    def samples(self, rows: int, placement: Placement) -> tuple[Samples, int]:
        """Also how many of them make a pass of about so many rows."""

    def result(self, sums: np.ndarray, reference: str | None) -> Figures: ...

    def details(self, sums: np.ndarray) -> Iterator[Figures]: ...


class Mmlu:
    def __init__(self, model: StoredModel, settings: Settings) -> None:
        self._subjects, self._shots = read_subjects(settings.data, settings.eval), settings.eval.shots
        self._trees = trees_of(self._subjects, tokenizer_of(model), model.decoder.config.max_position_embeddings)
        self._answers = np.array([question.answer for subject in self._subjects for question in subject.questions])
        self.sums, self.description = 4 * len(self._answers), f"{len(self._answers):,} question(s) of MMLU"
        parts = (own for stem, branches in self._trees for branch in branches for own in (stem, branch.tokens))
        asked = (branch.asked[:, 1] for tree in self._trees for branch in tree.branches)
        highest = max(int(tokens.max(initial=0)) for tokens in (*parts, *asked))
        require_in_vocabulary(0, highest, model.decoder.sizes.vocabulary, "model.tokenizer")

    def samples(self, rows: int, placement: Placement) -> tuple[Samples, int]:
        stems_stay = (placement.of_teacher or placement).dp == placement.dp
        return samples_of(self._trees, rows, placement.dp, stems_stay), 1

    def result(self, sums: np.ndarray, reference: str | None) -> Figures:
        sums = sums.reshape(-1, 4, 4)
        chosen, theirs = sums[:, :, 1:3].argmax(1).T
        right, shares = chosen == self._answers, np.bincount(chosen, minlength=4) / len(chosen)
        if shares.max() > ONE_LETTER and len(chosen) >= 20:
            log.warning(
                "The model answers %s to %.0f%% of the questions.", LETTERS[shares.argmax()], 100 * shares.max()
            )
        result = _accuracy(right) | {"shots": self._shots, "answers": dict(zip(LETTERS, shares.tolist(), strict=True))}
        if reference:
            result |= {"reference": {"model": reference} | _accuracy(theirs == self._answers)}
            result |= _named("recovery", *_ratio(right, theirs == self._answers))
            result |= _named("kl", *_ratio(sums[:, :, 3].sum(1), sums[:, :, 0].sum(1)))
        each = np.split(right, np.cumsum([len(subject.questions) for subject in self._subjects])[:-1])
        return result | {"subjects": {s.name: _accuracy(own) for s, own in zip(self._subjects, each, strict=True)}}

    def details(self, sums: np.ndarray) -> Iterator[Figures]:
        questions = ((own.name, *question) for own in self._subjects for question in enumerate(own.questions))
        for (name, index, question), row in zip(questions, sums[:, 1].reshape(-1, 4).tolist(), strict=True):
            yield {"subject": name, "question": index, "answer": LETTERS[question.answer], "log_likelihoods": row}


class Perplexity:
    """Each sample is a sum. Errors go by samples, since the tokens within one are not independent."""

    def __init__(self, model: StoredModel, settings: Settings) -> None:
        if isinstance(settings.data.path, dict):
            raise InputError("data.path: eval reads one source, not a blend. Name a file, a folder or a glob.")
        whole = settings.data.model_copy(update={"validation": None, "validation_split": None})
        data = data_for(LazyTokenizer(model), settings.model_copy(update={"data": whole}), whole=True)
        if data.epoch is None and settings.eval.limit is None:
            raise InputError("data.path has no end. Set eval.limit to a number of samples.")
        self._source, self._seq_len = Joined(data.sources), data.seq_len
        self.sums = min(len(self._source), settings.eval.limit or len(self._source))
        self.description = f"the perplexity of {self.sums:,} sample(s)"

    def __len__(self) -> int:
        return self.sums

    def __getitem__(self, index: int) -> Sample:
        sample = self._source[index]
        rows = np.flatnonzero(sample.targets != IGNORED)
        return replace(sample, asked=np.stack([rows, sample.targets[rows], np.full_like(rows, index)], 1))

    def samples(self, rows: int, placement: Placement) -> tuple[Samples, int]:
        return self, max(1, rows // self._seq_len)

    def result(self, sums: np.ndarray, reference: str | None) -> Figures:
        tokens, ours, theirs, divergence = sums.T
        result = _perplexity(ours, tokens)
        if reference:
            gap, error = _ratio(ours - theirs, tokens)
            result |= {"reference": {"model": reference} | _perplexity(theirs, tokens)}
            result |= _named("recovery", float(np.exp(gap)), float(np.exp(gap)) * error)
            result |= _named("kl", *_ratio(divergence, tokens))
        return result

    def details(self, sums: np.ndarray) -> Iterator[Figures]:
        compared = sums[:, 3].any()
        for index, (tokens, ours, _, divergence) in enumerate(sums.tolist()):
            line = {"sample": index, "tokens": int(tokens), "log_likelihood": ours}
            yield line | ({"kl": divergence / max(1, tokens)} if compared else {})


TASKS: dict[str, Callable[[StoredModel, Settings], Task]] = {"mmlu": Mmlu, "perplexity": Perplexity}


def _ratio(above: np.ndarray, below: np.ndarray) -> tuple[float, float]:
    """Of two sums over the same draws, with its standard error. Either is NaN where the draws say nothing of it."""
    with np.errstate(all="ignore"):
        ratio, count = above.sum() / (total := np.float64(below.sum())), len(above)
        variance = ((above - ratio * below) ** 2).sum() * count / np.float64(count - 1)
        return float(ratio), float(np.sqrt(variance) / total)


def _accuracy(right: np.ndarray) -> Figures:
    score, error = _ratio(right, np.ones(len(right)))
    return {"score": score, "stderr": _known(error), "count": len(right)}


def _perplexity(log_likelihoods: np.ndarray, tokens: np.ndarray) -> Figures:
    loss, error = _ratio(-log_likelihoods, tokens)
    return {"score": float(np.exp(loss)), "stderr": _known(np.exp(loss) * error), "count": int(tokens.sum())}


def _named(name: str, value: float, error: float) -> Figures:
    return {name: _known(value), f"{name}_stderr": _known(error)}


def _known(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None
