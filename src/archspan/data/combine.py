"""Sources made of other sources."""

import bisect
import itertools
from collections.abc import Sequence

from archspan.data.cache import fingerprint
from archspan.data.sample import Sample, Source
from archspan.errors import InputError


def split(source: Source, fraction: float) -> tuple[Source, Source]:
    """The part to train on and the part held out: as the source's own `split` has it, or else its last samples."""
    if hasattr(source, "split"):
        return source.split(fraction)
    cut = len(source) - max(1, round(len(source) * fraction))
    return Part(source, range(cut)), Part(source, range(cut, len(source)))


def spread_over(length: int, most: int) -> list[int]:
    """At most so many of a source's indices, evenly apart."""
    count = min(length, most)
    return [index * length // count for index in range(count)]


def require_in_vocabulary(lowest: int, highest: int, vocab_size: int, name: str) -> None:
    if lowest < 0 or highest >= vocab_size:
        raise InputError(
            f"{name}: has the token id {lowest if lowest < 0 else highest:,}, but the model's vocabulary has "
            f"{vocab_size:,} tokens. Tokenize it with the model's own tokenizer, or raise model.config.vocab_size."
        )


class Part:
    def __init__(self, source: Source, indices: range) -> None:
        self.source, self.indices = source, indices
        self.fingerprint = fingerprint(source.fingerprint, indices.start, indices.stop)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Sample:
        return self.source[self.indices[index]]


class Joined:
    """One source after another."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.starts = [0, *itertools.accumulate(map(len, sources))]
        self.fingerprint = fingerprint([source.fingerprint for source in sources])

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        which = bisect.bisect_right(self.starts, index) - 1
        return self.sources[which][index - self.starts[which]]

    def split(self, fraction: float) -> tuple["Joined", "Joined"]:
        kept, held_out = zip(*(split(source, fraction) for source in self.sources), strict=True)
        return Joined(kept), Joined(held_out)


class Checked:
    """Checks each sample as it is read, for what cannot be checked beforehand: a plugin's code, or a later edit.

    On a GPU, an id beyond the vocabulary would end the job with a device-side assertion that names nothing.
    """

    def __init__(self, source: Source, name: str, seq_len: int, vocab_size: int) -> None:
        self.source, self.name, self.seq_len, self.vocab_size = source, name, seq_len, vocab_size
        self.fingerprint = source.fingerprint

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Sample:
        sample = self.source[index]
        if not 0 < len(sample.tokens) == len(sample.targets) == sum(sample.lengths) <= self.seq_len:
            raise InputError(
                f"{self.name}: sample {index} has {len(sample.tokens)} tokens, {len(sample.targets)} targets and spans "
                f"of {sum(sample.lengths)}. A source must make them equal, and from 1 to data.seq_len."
            )
        highest = max(sample.tokens.max(), sample.targets.max())
        require_in_vocabulary(int(sample.tokens.min()), int(highest), self.vocab_size, self.name)
        return sample
