"""Plain text as samples: the documents back to back, cut every `seq_len` tokens."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from archspan.data.cache import fingerprint
from archspan.data.indexed import Indexed
from archspan.data.sample import IGNORED, Sample


@dataclass(frozen=True)
class TextSource:
    indexed: Indexed
    contents: str  # a hash of the whole pair
    start: int  # in tokens
    end: int
    seq_len: int
    isolate: bool
    keep_short: bool  # whether what is left after the last whole sample is a sample too
    watched: bool = False  # a user's pair, whose own fingerprint `contents` is, rather than one in the cache

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.contents, self.start, self.end)

    def __len__(self) -> int:
        whole, left = divmod(max(self.end - self.start - 1, 0), self.seq_len)
        return whole + (self.keep_short and left > 0)

    def __getitem__(self, index: int) -> Sample:
        start = self.start + range(len(self))[index] * self.seq_len
        if self.watched:
            self.indexed.require_unchanged(self.contents)
        window = self.indexed.tokens[start : min(start + self.seq_len + 1, self.end)]
        tokens, targets = window[:-1].astype(np.int64), window[1:].astype(np.int64)
        if not self.isolate:
            return Sample(tokens, targets, (len(tokens),))
        inside = range(self.indexed.documents_before(start + 1), self.indexed.documents_before(start + len(window)))
        starts = [self.indexed.start(document) - start for document in inside]
        targets[[place - 1 for place in starts]] = IGNORED
        return Sample(tokens, targets, tuple(np.diff(sorted({0, *starts, len(tokens)})).tolist()))

    def split(self, fraction: float) -> tuple["TextSource", "TextSource"]:
        """Holds out the last documents or, where they are too few for that, the last tokens."""
        documents = self.indexed.documents_before(self.end)
        if documents * min(fraction, 1 - fraction) >= 1:
            cut = self.indexed.start(documents - round(documents * fraction))
        else:
            cut = self.end - round(self.end * fraction)
        return replace(self, end=cut), replace(self, start=cut, keep_short=True)
