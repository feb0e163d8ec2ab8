"""The data of a job: sources shuffled and blended into one endless stream, and what is held out."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import TYPE_CHECKING

from archspan.config.data import DataSettings
from archspan.data.cache import cache_folder, fingerprint
from archspan.data.combine import Checked, Joined, split
from archspan.data.files import Corpus, Location
from archspan.data.images import Imaging
from archspan.data.locations import training_locations
from archspan.data.order import Blend, permuted
from archspan.data.sample import Sample, Source
from archspan.data.scan import check_ids
from archspan.data.sources import ENDLESS, Found, Opener
from archspan.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Data:
    sources: Sequence[Checked]
    weights: Sequence[Fraction]  # they sum to 1
    validation: Source | None
    fingerprint: str  # of what is trained on, but for the seed and `seq_len`, which a resume compares by name
    seq_len: int
    seed: int

    @property
    def epoch(self) -> int | None:
        """The samples of all sources together, or `None` if one is endless."""
        total = sum(map(len, self.sources))
        return total if total < ENDLESS else None

    def stream(self, start: int = 0, positions: Mapping[str, int] | None = None) -> "Stream":
        """The stream that begins at sample `start`, with each source carrying on from `positions`, or else from 0."""
        return Stream(self, start, positions or {})


class Stream:
    """A sample is a pure function of the seed and its number, so any rank or thread can read any."""

    def __init__(self, data: Data, start: int, positions: Mapping[str, int]) -> None:
        self._data, self._start, self._positions = data, start, dict(positions)
        self._blend = Blend(data.weights)
        self._taken = [-(-positions.get(source.fingerprint, 0) // data.seq_len) for source in data.sources]

    def __getitem__(self, number: int) -> Sample:
        if number < self._start:
            raise IndexError(f"this stream starts at sample {self._start}, not {number}")
        which, count = self._blend[number - self._start]
        source = self._data.sources[which]
        epoch, index = divmod(self._taken[which] + count, len(source))
        return source[permuted(index, len(source), f"{self._data.seed} {source.fingerprint} {epoch}")]

    def positions(self, number: int) -> dict[str, int]:
        """How far each source has got once the samples below `number` are taken.

        The unit is tokens (samples times `seq_len`), which carries over to another `seq_len`. A source that this run
        leaves out keeps its position, for a later run that takes it up again.
        """
        counts = zip(self._data.sources, self._taken, self._blend.counts(number - self._start), strict=True)
        own = {source.fingerprint: (taken + count) * self._data.seq_len for source, taken, count in counts}
        return self._positions | own


def open_data(
    data: DataSettings,
    *,
    tokenizer: Callable[[], "PreTrainedTokenizerBase"],
    vocab_size: int,
    seed: int,
    imaging: Imaging | None = None,
    whole: bool = False,
) -> Data:
    """Tokenizes what isn't yet in the cache, and refuses bad input. Calls `tokenizer` only if a source needs it.

    Without `imaging`, a conversation with an image is refused. With `whole`, text may end in a short sample.
    """
    opener, training = Opener(data, tokenizer, vocab_size, imaging, whole), training_locations(data)
    held_apart = []
    if isinstance(data.validation, str):
        held_apart.append(Location(data.validation, "data.validation", data.subset, data.validation_split))
    found = {location: opener.find(location) for location in [*training, *held_apart]}
    for location in held_apart:
        _require_unseen(location, found)

    def checked(source: Source, location: Location) -> Checked:
        return Checked(source, location.path, data.seq_len, vocab_size)

    sources: dict[str, Checked] = {}
    weights: dict[str, Fraction] = {}
    held_out: dict[str, Source] = {}
    for location, weight in training.items():
        source = opener.open(found[location], location)
        if isinstance(data.validation, float):
            source, held = split(source, data.validation)
            held_out[source.fingerprint] = checked(held, location)
        if not len(source):
            raise InputError(
                f"data.path: {location.path} has too little to train on for one sample of data.seq_len = "
                f"{data.seq_len:,}. Add data, hold out less, or change data.seq_len."
            )
        # The same contents under two paths are one source, or each sample would come twice in a row.
        sources[source.fingerprint] = checked(source, location)
        weights[source.fingerprint] = weights.get(source.fingerprint, 0) + Fraction(str(weight))
    for location in held_apart:
        source = opener.open(found[location], location)
        held_out[source.fingerprint] = checked(split(source, 1)[1] if len(source) == ENDLESS else source, location)
    validation = Joined([held_out[key] for key in sorted(held_out)]) if held_out else None
    if validation is not None and not len(validation):
        raise InputError(f"data.validation = {data.validation!r} leaves nothing to measure. Hold out more.")
    check_ids(opener.unchecked, vocab_size, cache_folder(data))  # last, since it may take long

    total = sum(weights.values())
    shares = {key: weights[key] / total for key in sorted(weights)}  # the order in the settings doesn't matter
    summary = fingerprint({key: str(share) for key, share in shares.items()}, data.isolate_documents, data.overlong)
    return Data([sources[key] for key in shares], list(shares.values()), validation, summary, data.seq_len, seed)


def _require_unseen(held_out: Location, found: Mapping[Location, Found]) -> None:
    """A folder or glob takes in a validation file unawares. The same path in both settings is taken as meant."""
    files = _files(found[held_out])
    for location in found:
        if location != held_out and (shared := files.keys() & _files(found[location])):
            problem = f"data.validation: {files[min(shared)]} is also trained on, through data.path = {location.path}."
            if location.path != held_out.path:
                raise InputError(f"{problem} Move it, or choose the training files with a glob that leaves it out.")
            log.warning("%s Its loss says nothing of unseen data.", problem)


def _files(found: Found) -> dict[str, str]:
    """Their names, by where links lead."""
    names = [file.name for file in found.files] if isinstance(found, Corpus) else []
    names += map(str, found) if isinstance(found, list) else ()
    return {os.path.realpath(name): name for name in names}
