"""Multiple-choice prompts as samples, in which the tokens that a subject's prompts share come once."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from archspan.data.mmlu import LETTERS, Subject
from archspan.data.sample import IGNORED, Sample, Stem

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)


class Branch(NamedTuple):
    tokens: np.ndarray
    asked: np.ndarray  # as a sample's, with rows counted back from the end


class Tree(NamedTuple):
    stem: np.ndarray
    branches: list[Branch]


def trees_of(subjects: Sequence[Subject], tokenizer: "PreTrainedTokenizerBase", longest: int) -> list[Tree]:
    """Choice c of question q is sum 4 q + c. As in lm-eval, a prompt of more than `longest` tokens loses its start."""
    trees, first, cut = [], 0, 0
    for subject in subjects:
        prompts = subject.prompts()
        contexts = tokenizer(prompts, return_attention_mask=False, verbose=False)["input_ids"]
        # All prompts end alike, so their endings' tokens are those of the first.
        endings = [tokenizer.encode(f"{prompts[0]} {letter}", verbose=False)[len(contexts[0]) :] for letter in LETTERS]
        branches = [own for q, context in enumerate(contexts, first) for own in _branches(context, endings, 4 * q)]
        whole = [branch for branch in branches if len(branch.tokens) <= longest]
        rest = [own._replace(tokens=own.tokens[-longest:]) for own in branches if len(own.tokens) > longest]
        trees += [_tree(own) for own in (whole, rest) if own]
        first, cut = first + len(prompts), cut + len({own.asked[0, 2] // 4 for own in rest})
    if cut:
        log.warning("%d prompts are longer than the model's %d positions, and lose their start.", cut, longest)
    return trees


def samples_of(trees: Sequence[Tree], rows: int, replicas: int, stems_stay: bool) -> list[Sample]:
    """Of about so many `rows`. Sample i is for replica i modulo `replicas`, and each has a run of the questions."""
    passes = [(tree, branches) for tree in trees for branches in _filled(tree.branches, rows - len(tree.stem))]
    dealt = []
    for run in np.array_split(np.arange(len(passes)), replicas):
        kept = [stems_stay and i != run[0] and passes[i][0] is passes[i - 1][0] for i in run]
        dealt.append([_sample(passes[i][0].stem, passes[i][1], own) for i, own in zip(run, kept, strict=True)])
    return [sample for sample in chain(*zip_longest(*dealt)) if sample is not None]


def _branches(context: list[int], endings: list[list[int]], first_sum: int) -> Iterator[Branch]:
    """Endings that differ only in their last token, as they nearly always do, need one between them."""
    asked: dict[tuple[int, ...], list[tuple[int, int, int]]] = defaultdict(list)
    for choice, ending in enumerate(endings):
        asked[tuple(ending[:-1])] += [(i - len(ending), token, first_sum + choice) for i, token in enumerate(ending)]
    return (Branch(np.array([*context, *more], np.int64), np.array(own)) for more, own in asked.items())


def _tree(branches: list[Branch]) -> Tree:
    stem = branches[0].tokens
    for tokens, asked in branches:
        shared = min(len(stem), len(tokens) + asked[:, 0].min())
        stem = stem[: np.append(stem[:shared] != tokens[:shared], True).argmax()]
    return Tree(stem, [branch._replace(tokens=branch.tokens[len(stem) :]) for branch in branches])


def _filled(branches: list[Branch], rows: int) -> Iterator[list[Branch]]:
    """Runs of even size."""
    ends = np.cumsum([len(branch.tokens) for branch in branches])
    count = -(-ends[-1] // max(rows, 256))
    places = (ends - 1) * count // ends[-1]
    return ([branches[i] for i in np.flatnonzero(places == place)] for place in np.unique(places))


def _sample(stem: np.ndarray, branches: list[Branch], kept: bool) -> Sample:
    included = bool(len(stem)) and not kept
    spans = [stem] * included + [branch.tokens for branch in branches]
    ends = np.cumsum([len(span) for span in spans])[int(included) :]
    asked = np.concatenate([own.asked + np.array([end, 0, 0]) for own, end in zip(branches, ends, strict=True)])
    tokens = np.concatenate(spans)
    return Sample(tokens, np.full_like(tokens, IGNORED), tuple(map(len, spans)), (), Stem(len(stem), included), asked)
