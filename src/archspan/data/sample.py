"""What a data source hands to the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

IGNORED = -100
"""The target of a token that is not learned from."""


@dataclass(frozen=True)
class Image:
    """An image of a sample. The model's processor cuts it into square tiles, and each stands for a run of tokens."""

    spans: tuple[range, ...]  # of the sample's tokens, one for each tile
    pixels: Callable[[], np.ndarray]  # decodes it to [tiles, 3, side, side] float32; safe to call in any thread


class Stem(NamedTuple):
    """Tokens that all the other spans of a sample carry on from."""

    length: int
    included: bool  # as the first span; otherwise it is the last stem that the same replica was given


@dataclass(frozen=True)
class Sample:
    """One sequence of at most `data.seq_len` tokens, with no padding."""

    tokens: np.ndarray  # [length] int64
    targets: np.ndarray  # [length] int64: the token that should follow each one, or IGNORED
    lengths: tuple[int, ...]  # of the spans that attend within themselves; positions start again in each
    images: tuple[Image, ...] = ()  # in the order of their tokens
    stem: Stem | None = None
    asked: np.ndarray | None = None  # [n, 3] in place of targets: a row, a token to score there, and the sum it joins
    states: Any = None  # a target's stored hidden states, as a future, once reading has begun


class Source(Protocol):
    """Samples in a fixed order. Shuffling and blending happen outside."""

    @property
    def fingerprint(self) -> str:
        """Of the contents, wherever they lie and whatever `data.seq_len` cuts them to."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...
